#include "kernels/schedule/fold.h"

namespace shardwright::internal::codegen {

int combine(TermPool& pool, Combiner combiner, int a, int b) {
  return pool.apply(code_of(combiner), {a, b});
}

int fold_array(NestWriter& writer, int memory, int64_t count, Combiner combiner) {
  TermPool& pool = writer.pool();
  const size_t depth = writer.depth();
  for (; count > 1; count = divide_up(count, 2)) {
    const int low = writer.begin_loop(pool.integer(count / 2), true);
    const int a = writer.read(memory, low);
    const int b = writer.read(memory, pool.multiply_add(low, 1, pool.integer(divide_up(count, 2))));
    writer.write(memory, low, combine(pool, combiner, a, b));
    writer.end_to(depth);
  }
  return writer.read(memory, pool.integer(0));
}

void fold_threads(NestWriter& writer, std::vector<Partial>& partials, int thread, int64_t count) {
  TermPool& pool = writer.pool();
  for (int64_t distance = kWarpSize / 2; distance > 0; distance /= 2) {
    for (Partial& partial : partials) {
      const int other = writer.shuffle(partial.value, distance);
      partial.value = combine(pool, partial.combiner, partial.value, other);
    }
  }
  const int64_t warps = count / kWarpSize;
  if (warps == 1 || partials.empty()) return;

  const size_t depth = writer.depth();
  const int warp = pool.apply(Code::kDiv, {thread, pool.integer(kWarpSize)});
  const int lane = pool.apply(Code::kMod, {thread, pool.integer(kWarpSize)});
  std::vector<int> memories;
  writer.begin_if(pool.apply(Code::kEqual, {lane, pool.integer(0)}));
  for (const Partial& partial : partials) {
    memories.push_back(writer.add_memory(Space::kShared, pool[partial.value].type, warps));
    writer.write(memories.back(), warp, partial.value);
  }
  writer.end_to(depth);
  writer.barrier();
  for (size_t k = 0; k < partials.size(); ++k) {
    partials[k].value = writer.read(memories[k], pool.integer(0));
    for (int64_t other = 1; other < warps; ++other) {
      const int value = writer.read(memories[k], pool.integer(other));
      partials[k].value = combine(pool, partials[k].combiner, partials[k].value, value);
    }
  }
  // The next row writes the same shared memory.
  writer.barrier();
}

// One exponential serves whichever of the two is larger. Equal infinities have no difference, so
// equality is tested apart.
int grow_running_sum(TermPool& pool, int sum, int maximum, int x) {
  const int one = pool.real(1, pool[sum].type);
  const int gap = pool.apply(Code::kAbs, {pool.apply(Code::kSub, {x, maximum})});
  const int decay = pool.apply(Code::kExp, {pool.apply(Code::kNeg, {gap})});
  const int ratio = pool.apply(Code::kSelect, {pool.apply(Code::kEqual, {x, maximum}), one, decay});
  const int rescaled = pool.apply(Code::kAdd, {pool.apply(Code::kMul, {sum, ratio}), one});
  return pool.apply(Code::kSelect, {pool.apply(Code::kLess, {maximum, x}), rescaled,
                                    pool.apply(Code::kAdd, {sum, ratio})});
}

int rescale_running_sum(TermPool& pool, int sum, int maximum, int new_maximum) {
  const int ratio = pool.apply(Code::kExp, {pool.apply(Code::kSub, {maximum, new_maximum})});
  return pool.apply(Code::kMul, {sum, ratio});
}

}  // namespace shardwright::internal::codegen
