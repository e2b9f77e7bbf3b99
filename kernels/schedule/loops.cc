#include "kernels/schedule/loops.h"

#include <algorithm>

namespace shardwright::internal::codegen {
namespace {

OpenLoops with_step(OpenLoops place, int loop, int value) {
  place.open |= bit(loop);
  place.values[loop] = value;
  return place;
}

bool has_tail(const LoopSchedule& schedule, const LoopSchedule::Relation& step) {
  return step.is_split &&
         schedule.extent(step.outer) * schedule.extent(step.inner) > schedule.extent(step.whole);
}

}  // namespace

Loops::Loops(const LoopSchedule& schedule, NestWriter& writer)
    : schedule_(schedule),
      writer_(writer),
      pool_(writer.pool()),
      deciding_(schedule.deciding_loops()) {}

Bits Loops::of_indices(Bits indices) const {
  Bits loops = 0;
  for (const int index : members(indices)) loops |= deciding_[index];
  return loops;
}

Bits Loops::of_kind(LoopKind kind) const {
  Bits loops = 0;
  for (int loop = 0; loop < schedule_.loops().size(); ++loop) {
    if (axis(loop).kind == kind) loops |= bit(loop);
  }
  return loops;
}

Bits Loops::factored() const {
  Bits loops = 0;
  for (int loop = 0; loop < schedule_.loops().size(); ++loop) {
    if (axis(loop).factored) loops |= bit(loop);
  }
  return loops;
}

int64_t Loops::steps(Bits loops) const {
  int64_t product = 1;
  for (const int loop : members(loops)) product *= axis(loop).extent;
  return product;
}

void Loops::run(int loop, const OpenLoops& outer,
                const std::function<void(const OpenLoops&)>& inside, bool only_stores) {
  const size_t depth = writer_.depth();
  std::vector<int> guarded = guarded_axes(loop, outer.open | bit(loop));
  const auto step = [&](int value) {
    const OpenLoops place = with_step(outer, loop, value);
    const std::vector<int> values = axis_values(place);
    int fits = pool_.integer(1, DType::kBool);
    for (const int whole : guarded) {
      const int end = pool_.integer(schedule_.extent(whole));
      fits = pool_.apply(Code::kAnd, {fits, pool_.apply(Code::kLess, {values[whole], end})});
    }
    if (pool_.constant(fits) != 0) {
      writer_.begin_if(fits);
      inside(place);
    }
    writer_.end_to(depth);
  };
  const auto repeat = [&](int steps) {
    step(writer_.begin_loop(steps, axis(loop).kind == LoopKind::kVector));
  };

  const int64_t extent = axis(loop).extent;
  if (has(bound(), loop)) {
    step(bound_value(loop));
  } else if (axis(loop).kind == LoopKind::kUnrolled) {
    for (int64_t k = 0; k < extent; ++k) step(pool_.integer(k));
  } else if (only_stores && axis(loop).stores_backwards) {
    step(pool_.multiply_add(writer_.begin_loop(pool_.integer(extent)), -1,
                            pool_.integer(extent - 1)));
  } else if (has_vector_tail(loop)) {
    // With the last step peeled off, both copies of the vector loop have constant lengths.
    if (extent > 1) repeat(pool_.integer(extent - 1));
    step(pool_.integer(extent - 1));
  } else if (const std::optional<int> whole = packed_axis(loop, guarded)) {
    // Wide accesses need a constant count of lanes, so the last pack gets a branch of its own.
    std::erase(guarded, *whole);
    const int start = axis_values(with_step(outer, loop, pool_.integer(0)))[*whole];
    const int64_t rest = schedule_.extent(*whole) % extent;
    const int last = pool_.integer(schedule_.extent(*whole) - rest);
    for (const auto& [code, lanes] : {std::pair(Code::kLess, extent), {Code::kEqual, rest}}) {
      const int applies = pool_.apply(code, {start, last});
      if (pool_.constant(applies) == 0) continue;
      writer_.begin_if(applies);
      repeat(pool_.integer(lanes));
    }
  } else {
    repeat(shorten(loop, outer, guarded));
  }
}

std::vector<int> Loops::axis_values(const OpenLoops& place) {
  std::vector<int> steps(schedule_.loops().size(), -1);
  for (const int loop : members(place.open)) steps[loop] = place.values[loop];
  return schedule_.axis_values(pool_, steps);
}

int Loops::offset(Bits loops, const OpenLoops& place) {
  int sum = pool_.integer(0);
  for (const int loop : members(loops)) {
    sum = pool_.multiply_add(sum, axis(loop).extent, place.values[loop]);
  }
  return sum;
}

int Loops::bound_value(int loop) {
  const LoopKind kind = axis(loop).kind;
  const int whole = pool_.variable(kind == LoopKind::kBlock ? kBlockVariable : kThreadVariable,
                                   {0, steps(of_kind(kind)) - 1});
  const int64_t inner = steps(of_kind(kind) & ~(bit(loop) | (bit(loop) - 1)));
  const int quotient = pool_.apply(Code::kDiv, {whole, pool_.integer(inner)});
  return pool_.apply(Code::kMod, {quotient, pool_.integer(axis(loop).extent)});
}

// The unevenly split axes whose value is known once `loop` opens.
std::vector<int> Loops::guarded_axes(int loop, Bits open) const {
  std::vector<int> guarded;
  for (const LoopSchedule::Relation& step : schedule_.relations()) {
    const Bits deciding = deciding_[step.whole];
    if (has_tail(schedule_, step) && has(deciding, loop) && within(deciding, open)) {
      guarded.push_back(step.whole);
    }
  }
  return guarded;
}

// Whether one step of `loop` adds one to the axis `whole`.
bool Loops::is_innermost_part(int loop, int whole) const {
  for (const LoopSchedule::Relation& step : schedule_.relations()) {
    if (step.is_split && step.whole == whole) whole = step.inner;
  }
  return whole == schedule_.loops()[loop];
}

bool Loops::has_vector_tail(int loop) const {
  const std::vector<LoopSchedule::Relation>& relations = schedule_.relations();
  return std::any_of(relations.begin(), relations.end(), [&](const LoopSchedule::Relation& step) {
    return has_tail(schedule_, step) && step.outer == schedule_.loops()[loop] &&
           schedule_.axis(step.inner).kind == LoopKind::kVector;
  });
}

// On a GPU, the guarded axis that a vector loop was split from, if there is one.
std::optional<int> Loops::packed_axis(int loop, const std::vector<int>& guarded) const {
  if (!writer_.has_wide_accesses() || axis(loop).kind != LoopKind::kVector) return std::nullopt;
  for (const LoopSchedule::Relation& step : schedule_.relations()) {
    if (step.is_split && step.inner == schedule_.loops()[loop] &&
        std::ranges::count(guarded, step.whole) > 0)
      return step.whole;
  }
  return std::nullopt;
}

// The steps of a loop, cut short to stand for those guards that allow it, which are removed.
int Loops::shorten(int loop, const OpenLoops& outer, std::vector<int>& guarded) {
  const std::vector<int> starts = axis_values(with_step(outer, loop, pool_.integer(0)));
  int steps = pool_.integer(axis(loop).extent);
  std::erase_if(guarded, [&](int whole) {
    if (!is_innermost_part(loop, whole)) return false;
    const int left = pool_.multiply_add(starts[whole], -1, pool_.integer(schedule_.extent(whole)));
    steps = pool_.apply(Code::kMin, {steps, left});
    return true;
  });
  return steps;
}

}  // namespace shardwright::internal::codegen
