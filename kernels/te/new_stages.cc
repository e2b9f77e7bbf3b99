// The primitives that add a stage.
#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "kernels/te/stages.h"

namespace shardwright::te {
namespace {

using internal::Code;
using internal::te::Access;
using internal::te::Operation;
using internal::te::StageState;

std::vector<std::string> names_of(const Axes& axes) {
  std::vector<std::string> names;
  for (const Axis& axis : axes) names.push_back(axis.name());
  return names;
}

Exprs elements_of(const Tensors& tensors, const Exprs& at) {
  Exprs elements;
  for (const Tensor& tensor : tensors) elements.push_back(internal::te::load(tensor, at));
  return elements;
}

void check_scope(const std::string& scope) {
  if (scope != "local" && scope != "shared" && scope != "global")
    throw ValueError(fmt::format(R"(a scope is "local", "shared" or "global", not "{}")", scope));
}

void require_no_guests(const internal::te::ScheduleState& schedule, const StageState& stage,
                       std::string_view primitive) {
  for (const auto& [key, other] : schedule.stages) {
    if (other->host == &stage)
      stage.refuse(primitive, fmt::format("\"{}\" is computed at it. Do this before compute_at",
                                          other->op->name));
  }
}

// What a stage folds, where `step` gives each of its loops. Past a tail, that is the identity.
Exprs values_of_loops(const StageState& stage, const std::function<Expr(int64_t)>& step) {
  const internal::codegen::LoopSchedule played = stage.replay(stage.op->extents());
  internal::TermPool pool;
  std::vector<int> steps;
  for (const int loop : played.loops())
    steps.push_back(pool.variable(loop, {0, played.extent(loop) - 1}));
  const std::vector<int> axes = played.axis_values(pool, steps);
  internal::TermList fits;
  for (const auto& relation : played.relations()) {
    if (relation.is_split)
      fits.push_back(pool.apply(
          Code::kLess, {axes[relation.whole], pool.integer(played.extent(relation.whole))}));
  }
  internal::te::Expander expand(pool.terms(), {}, step);
  const internal::TermList indices(axes.begin(), axes.begin() + std::ssize(stage.op->extents()));
  Exprs values = internal::te::values_at(*stage.op, expand(indices));
  const Exprs identities = internal::te::identities_of(stage.op->folding, values);
  for (size_t k = 0; k < values.size(); ++k)
    values[k] = if_then_else(all(expand(fits)), values[k], identities[k]);
  return values;
}

}  // namespace

Tensor Schedule::cache_read(const Tensor& tensor, const std::string& scope,
                            const Tensors& readers) const {
  check_scope(scope);
  const auto is_it = [&](const Tensor& input) {
    return internal::te::key_of(input) == internal::te::key_of(tensor);
  };
  if (readers.empty()) throw ValueError("cache_read needs at least one reader");
  for (const Tensor& reader : readers) {
    const StageState& stage = state_->stage_of(reader);
    if (std::ranges::none_of(stage.op->inputs, is_it))
      stage.refuse("cache_read", fmt::format("it does not read \"{}\"", tensor.name()));
  }
  const Tensor copy = compute(
      tensor.shape(),
      [&](const Axes& at) {
        return internal::te::load(tensor, {at.begin(), at.end()});
      },
      tensor.name() + "." + scope);
  state_->add(Access::op(copy)).is_shared = scope == "shared";
  for (const Tensor& reader : readers) {
    StageState& stage = state_->stage_of(reader);
    Operation changed = *stage.op;
    for (Tensor& input : changed.inputs) {
      if (is_it(input)) input = copy.with_boundary(Access::boundary(input));
    }
    stage.op = std::make_shared<const Operation>(std::move(changed));
  }
  return copy;
}

Tensor Schedule::cache_write(const Tensor& tensor, const std::string& scope) const {
  check_scope(scope);
  StageState& stage = state_->stage_of(tensor);
  if (!stage.is_plain()) stage.refuse("cache_write", "its loops have been changed. Do this first");
  require_no_guests(*state_, stage, "cache_write");
  Operation work = *stage.op;
  work.name += "." + scope;
  for (Axis& axis : work.axes)
    axis = Access::axis(axis.name() + ".c", internal::te::variable_of(axis).range, false);
  const auto cached = std::make_shared<const Operation>(std::move(work));
  const Tensors outputs = internal::te::outputs_of(cached);
  const Axes axes = stage.op->axes;
  stage.reset(Access::op(internal::te::define(
      stage.op->name, axes, elements_of(outputs, {axes.begin(), axes.end()}))[0]));
  state_->add(cached).is_shared = scope == "shared";
  return outputs[Access::output(tensor)];
}

Tensor Schedule::rfactor(const Tensor& tensor, const Axis& loop) const {
  StageState& stage = state_->stage_of(tensor);
  const std::shared_ptr<const Operation> op = stage.op;
  const int factored = stage.number_of(loop, "rfactor");
  if (!stage.reduces(factored))
    stage.refuse("rfactor", fmt::format("\"{}\" is not reduced", loop.name()));
  if (!stage.annotations.empty() ||
      std::ranges::any_of(stage.steps, [&](const auto& step) { return !stage.reduces(step.loop); }))
    stage.refuse(
        "rfactor",
        "only its reduced loops may have been split or fused. Schedule the others afterwards");
  if (element_count(op->extents()) == 0) stage.refuse("rfactor", "it has no steps");
  require_no_guests(*state_, stage, "rfactor");

  const auto extent = [&](int axis) {
    return internal::te::variable_of(stage.axes[axis]).range.size();
  };
  Shape shape = op->shape;
  shape.insert(shape.begin(), extent(factored));
  std::vector<std::string> names = names_of(op->axes);
  names.insert(names.begin(), loop.name());
  const Tensors partials = compute_all(
      shape,
      [&](const Axes& at) {
        std::map<int64_t, Axis> steps = {{factored, at[0]}};
        Axes folded;
        for (const int each : stage.loops) {
          if (each == factored) continue;
          steps.emplace(each, stage.reduces(each) ? folded.emplace_back(reduce_axis(
                                                        extent(each), stage.axes[each].name()))
                                                  : at[1 + each]);
        }
        return internal::te::fold(
            op->folding, values_of_loops(stage, [&](int64_t each) { return steps.at(each); }),
            folded);
      },
      op->name + ".rf", names);

  const Axis part = reduce_axis(shape[0], loop.name() + ".v");
  Exprs at = {part};
  at.insert(at.end(), op->axes.begin(), op->axes.end());
  Exprs totals = internal::te::fold(op->folding, elements_of(partials, at), {part});
  for (size_t k = 0; k < totals.size(); ++k) totals[k] = totals[k].astype(op->dtypes[k]);
  stage.reset(Access::op(internal::te::define(op->name, op->axes, totals)[0]));
  state_->add(Access::op(partials[0]));
  return partials[Access::output(tensor)];
}

}  // namespace shardwright::te
