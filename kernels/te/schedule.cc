// The primitives that reshape one stage's loops.
#include "kernels/te/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/base/error.h"
#include "kernels/te/stages.h"

namespace shardwright::te {
namespace {

using internal::te::Access;
using internal::te::LoopKind;
using internal::te::StageState;

constexpr size_t kMostLoops = 60;
constexpr int64_t kLargestFactor = int64_t{1} << 31;

int unmarked_loop(const StageState& stage, const Axis& loop, std::string_view primitive) {
  const int number = stage.number_of(loop, primitive);
  if (stage.annotations.contains(number))
    stage.refuse(primitive, fmt::format("\"{}\" is already bound, unrolled, vectorized or parallel",
                                        loop.name()));
  return number;
}

// Makes the axes of a step, and puts them in the place of its loop.
Axes take(StageState& stage, StageState::Step step, const std::vector<std::string>& names) {
  stage.steps.push_back(step);
  std::erase(stage.loops, step.other);
  auto place = stage.loops.erase(std::ranges::find(stage.loops, step.loop));
  const auto first = static_cast<int>(stage.axes.size());
  for (int k = 0; k < std::ssize(names); ++k) place = stage.loops.insert(place, first + k) + 1;
  const internal::codegen::LoopSchedule played = stage.replay(stage.op->extents());
  for (const std::string& name : names) {
    const Range range{0, played.extent(static_cast<int>(stage.axes.size()))};
    stage.axes.push_back(Access::axis(name, range, stage.reduces(step.loop)));
  }
  return {stage.axes.begin() + first, stage.axes.end()};
}

std::pair<Axis, Axis> split_loop(StageState& stage, const Axis& loop, int64_t count,
                                 bool counts_parts) {
  const int number = unmarked_loop(stage, loop, "split");
  if (count < 1 || count > kLargestFactor)
    stage.refuse("split", fmt::format("the factor must be from 1 to 2^31, not {}", count));
  if (stage.loops.size() == kMostLoops)
    stage.refuse("split", fmt::format("a stage has at most {} loops", kMostLoops));
  double steps = static_cast<double>(count);
  for (const int each : stage.loops)
    steps *= static_cast<double>(internal::te::variable_of(stage.axes[each]).range.size());
  if (steps / static_cast<double>(loop.range().size()) > 0x1p46)
    stage.refuse("split", "its loops would have more than 2^46 steps");
  const Axes parts = take(stage, {number, -1, count, counts_parts},
                          {loop.name() + ".outer", loop.name() + ".inner"});
  return {parts[0], parts[1]};
}

void annotate(StageState& stage, const Axis& loop, std::string_view primitive,
              internal::te::Annotation annotation) {
  const int number = unmarked_loop(stage, loop, primitive);
  if (stage.reduces(number) &&
      (annotation.kind == LoopKind::kBlock || annotation.kind == LoopKind::kVector)) {
    stage.refuse(
        primitive,
        fmt::format(
            "\"{}\" is reduced, so its steps add to one result. Give each its own with rfactor",
            loop.name()));
  }
  stage.annotations[number] = std::move(annotation);
}

}  // namespace

Tensor Stage::tensor() const { return Access::tensor(state_->op, 0); }

Axes Stage::loops() const {
  Axes loops;
  for (const int number : state_->loops) loops.push_back(state_->axes[number]);
  return loops;
}

std::pair<Axis, Axis> Stage::split(const Axis& loop, int64_t factor) const {
  return split_loop(*state_, loop, factor, false);
}
std::pair<Axis, Axis> Stage::split_into(const Axis& loop, int64_t parts) const {
  return split_loop(*state_, loop, parts, true);
}

Axis Stage::fuse(const Axes& loops) const {
  if (loops.empty()) state_->refuse("fuse", "it needs at least one loop");
  std::vector<int> numbers;
  for (const Axis& loop : loops) numbers.push_back(unmarked_loop(*state_, loop, "fuse"));
  const auto& all = state_->loops;
  if (numbers.empty() ||
      std::search(all.begin(), all.end(), numbers.begin(), numbers.end()) == all.end())
    state_->refuse("fuse",
                   "the loops must be neighbours, given from the outermost. Reorder them first");
  if (std::ranges::any_of(
          numbers, [&](int each) { return state_->reduces(each) != state_->reduces(numbers[0]); }))
    state_->refuse("fuse", "a reduced loop cannot be fused with one that is not");
  Axis whole = loops[0];
  for (size_t k = 1; k < loops.size(); ++k) {
    const std::string name = fmt::format("{:.40}.{:.40}.fused", whole.name(), loops[k].name());
    whole = take(*state_, {state_->number_of(whole, "fuse"), numbers[k]}, {name})[0];
  }
  return whole;
}

void Stage::reorder(const Axes& loops) const {
  std::vector<int> numbers;
  for (const Axis& loop : loops) {
    if (std::ranges::count(numbers, state_->number_of(loop, "reorder")) > 0)
      state_->refuse("reorder", fmt::format("\"{}\" is named twice", loop.name()));
    numbers.push_back(state_->number_of(loop, "reorder"));
  }
  auto next = numbers.begin();
  for (int& loop : state_->loops) {
    if (std::ranges::count(numbers, loop) > 0) loop = *next++;
  }
}

std::array<Axis, 4> Stage::tile(const Axis& x, const Axis& y, int64_t x_factor,
                                int64_t y_factor) const {
  const StageState before = *state_;
  try {
    const auto [x_outer, x_inner] = split(x, x_factor);
    const auto [y_outer, y_inner] = split(y, y_factor);
    reorder({x_outer, y_outer, x_inner, y_inner});
    return {x_outer, y_outer, x_inner, y_inner};
  } catch (const ValueError&) {
    *state_ = before;
    throw;
  }
}

void Stage::compute_at(const Stage& host, const Axis& loop) const {
  host.state_->number_of(loop, "compute_at");
  if (host.schedule_ != schedule_ ||
      std::ranges::count(schedule_->stages_behind(host.state_->op->inputs), state_) == 0)
    state_->refuse("compute_at", fmt::format("\"{}\" does not read it", host.state_->op->name));
  state_->is_inlined = false;
  state_->host = host.state_;
  state_->host_loop = loop;
}

void Stage::compute_inline() const {
  if (!state_->op->reduce_axes.empty())
    state_->refuse("compute_inline", "a reduction needs loops of its own. Use compute_at");
  compute_root();
  state_->is_inlined = true;
}

void Stage::compute_root() const {
  state_->is_inlined = false;
  state_->host = nullptr;
}

void Stage::set_scope(const std::string& scope) const {
  if (scope != "local" && scope != "shared" && scope != "global")
    state_->refuse("set_scope",
                   fmt::format(R"(a scope is "local", "shared" or "global", not "{}")", scope));
  state_->is_shared = scope == "shared";
}

void Stage::bind(const Axis& loop, const std::string& thread_axis) const {
  static const std::set<std::string> kKnown = {"blockIdx.x",  "blockIdx.y",  "blockIdx.z",
                                               "threadIdx.x", "threadIdx.y", "threadIdx.z"};
  if (!kKnown.contains(thread_axis))
    state_->refuse("bind",
                   fmt::format("\"{}\" is none of {}", thread_axis, fmt::join(kKnown, ", ")));
  for (const auto& [other, annotation] : state_->annotations) {
    if (annotation.thread_axis == thread_axis)
      state_->refuse("bind", fmt::format("\"{}\" is already bound to {}",
                                         state_->axes[other].name(), thread_axis));
  }
  annotate(*state_, loop, "bind",
           {thread_axis[0] == 'b' ? LoopKind::kBlock : LoopKind::kThread, thread_axis});
}

void Stage::unroll(const Axis& loop) const {
  annotate(*state_, loop, "unroll", {LoopKind::kUnrolled});
}
void Stage::vectorize(const Axis& loop) const {
  annotate(*state_, loop, "vectorize", {LoopKind::kVector});
}
void Stage::parallel(const Axis& loop) const {
  annotate(*state_, loop, "parallel", {LoopKind::kBlock});
}

Schedule::Schedule(const Tensors& outputs)
    : state_(std::make_shared<internal::te::ScheduleState>()) {
  state_->outputs = outputs;
  for (const auto& op : internal::te::operations_behind(outputs)) {
    if (!op->is_placeholder()) state_->add(op);
  }
  if (state_->stages.empty()) throw ValueError("a schedule needs a computed tensor");
}

Stage Schedule::operator[](const Tensor& tensor) const {
  return {state_, &state_->stage_of(tensor)};
}

}  // namespace shardwright::te
