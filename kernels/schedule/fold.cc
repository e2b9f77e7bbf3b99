#include "kernels/schedule/fold.h"

#include <bit>
#include <limits>

namespace shardwright::internal::codegen {

namespace {

std::vector<int> shared_arrays(NestWriter& writer, const Partial& partial, int64_t size) {
  std::vector<int> memories;
  for (const int value : partial.values)
    memories.push_back(writer.add_memory(Space::kShared, writer.pool()[value].type, size));
  return memories;
}

// A warp shuffle reduction over each run of `count` threads, where `count` is a power of two.
void fold_lanes(NestWriter& writer, std::vector<Partial>& partials, int64_t count) {
  for (int64_t distance = count / 2; distance > 0; distance /= 2) {
    for (Partial& partial : partials) {
      std::vector<int> others;
      for (const int value : partial.values) others.push_back(writer.shuffle(value, distance));
      combine(writer.pool(), partial, others);
    }
  }
}

}  // namespace

void combine(TermPool& pool, Partial& partial, const std::vector<int>& other) {
  std::vector<int>& values = partial.values;
  if (partial.reducer != nullptr) {
    values = partial.reducer->apply(values, other, [&](Term term, const std::vector<int>& args) {
      term.args.assign(args.begin(), args.end());
      return pool.add(std::move(term));
    });
    return;
  }
  for (size_t k = 0; k < values.size(); ++k)
    values[k] = pool.apply(code_of(partial.combiner), {values[k], other[k]});
}

std::vector<int> read_all(NestWriter& writer, const std::vector<int>& memories, int offset) {
  std::vector<int> values;
  for (const int memory : memories) values.push_back(writer.read(memory, offset));
  return values;
}

void write_all(NestWriter& writer, const std::vector<int>& memories, int offset,
               const std::vector<int>& values) {
  for (size_t k = 0; k < memories.size(); ++k) writer.write(memories[k], offset, values[k]);
}

Partial fold_array(NestWriter& writer, const std::vector<int>& memories, int64_t count,
                   const Term& reduction) {
  TermPool& pool = writer.pool();
  const size_t depth = writer.depth();
  Partial partial{{}, reduction.combiner, reduction.reducer};
  for (; count > 1; count = divide_up(count, 2)) {
    const int low = writer.begin_loop(pool.integer(count / 2), true);
    partial.values = read_all(writer, memories, low);
    const int high = pool.multiply_add(low, 1, pool.integer(divide_up(count, 2)));
    combine(pool, partial, read_all(writer, memories, high));
    write_all(writer, memories, low, partial.values);
    writer.end_to(depth);
  }
  partial.values = read_all(writer, memories, pool.integer(0));
  return partial;
}

void fold_threads(NestWriter& writer, std::vector<Partial>& partials, int thread, int64_t count) {
  TermPool& pool = writer.pool();
  fold_lanes(writer, partials, kWarpSize);
  const int64_t warps = count / kWarpSize;
  if (warps == 1 || partials.empty()) return;

  const size_t depth = writer.depth();
  const int warp = pool.apply(Code::kDiv, {thread, pool.integer(kWarpSize)});
  const int lane = pool.apply(Code::kMod, {thread, pool.integer(kWarpSize)});
  std::vector<std::vector<int>> memories;
  writer.begin_if(pool.apply(Code::kEqual, {lane, pool.integer(0)}));
  for (const Partial& partial : partials) {
    memories.push_back(shared_arrays(writer, partial, warps));
    write_all(writer, memories.back(), warp, partial.values);
  }
  writer.end_to(depth);
  writer.barrier();
  // Many warps' results take fewer instructions to shuffle than for every thread to read them all.
  const bool shuffles = warps > 8 && std::has_single_bit(static_cast<uint64_t>(warps));
  const int first = pool.apply(Code::kMod, {thread, pool.integer(shuffles ? warps : 1)});
  for (size_t k = 0; k < partials.size(); ++k) {
    partials[k].values = read_all(writer, memories[k], first);
    for (int64_t other = 1; !shuffles && other < warps; ++other)
      combine(pool, partials[k], read_all(writer, memories[k], pool.integer(other)));
  }
  if (shuffles) fold_lanes(writer, partials, warps);
  // The next row writes the same shared memory.
  writer.barrier();
}

void fold_any_threads(NestWriter& writer, Partial& partial, int64_t count, int64_t stride,
                      int64_t threads) {
  TermPool& pool = writer.pool();
  const int thread = pool.variable(kThreadVariable, {0, threads - 1});
  const int place = pool.apply(
      Code::kMod, {pool.apply(Code::kDiv, {thread, pool.integer(stride)}), pool.integer(count)});
  const std::vector<int> memories = shared_arrays(writer, partial, threads);
  write_all(writer, memories, thread, partial.values);
  writer.barrier();
  const size_t depth = writer.depth();
  for (; count > 1; count = divide_up(count, 2)) {
    writer.begin_if(pool.apply(Code::kLess, {place, pool.integer(count / 2)}));
    partial.values = read_all(writer, memories, thread);
    const int other = pool.multiply_add(pool.integer(divide_up(count, 2)), stride, thread);
    combine(pool, partial, read_all(writer, memories, other));
    write_all(writer, memories, thread, partial.values);
    writer.end_to(depth);
    writer.barrier();
  }
  partial.values = read_all(writer, memories, pool.multiply_add(place, -stride, thread));
  writer.barrier();
}

int running_shift(TermPool& pool, int maximum) {
  const DType type = pool[maximum].type;
  const int lowest = pool.real(-std::numeric_limits<double>::infinity(), type);
  return pool.apply(Code::kSelect,
                    {pool.apply(Code::kEqual, {maximum, lowest}), pool.real(0, type), maximum});
}

int rescale_running_sum(TermPool& pool, int sum, int maximum, int new_maximum) {
  const int ratio = pool.apply(Code::kExp, {pool.apply(Code::kSub, {maximum, new_maximum})});
  return pool.apply(Code::kMul, {sum, ratio});
}

}  // namespace shardwright::internal::codegen
