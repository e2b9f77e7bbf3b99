#include "kernels/te/reduction.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "core/expr/body.h"
#include "core/expr/c/routine.h"
#include "core/expr/te/formula.h"
#include "core/ops/custom.h"
#include "kernels/te/runner.h"

namespace shardwright {
namespace internal::te {
namespace {

// What `work` throws begins with the reduction's name.
template <typename Work>
auto named(const std::string& title, const Work& work) {
  try {
    return work();
  } catch (const ValueError& error) {
    throw ValueError(title + ": " + error.what());
  } catch (const TypeError& error) {
    throw TypeError(title + ": " + error.what());
  }
}

std::vector<bool> reduced_dims(size_t ndim, const ReduceOptions& options) {
  std::vector<bool> reduced(ndim, !options.axes);
  for (const int64_t axis : options.axes.value_or(Shape())) {
    if (reduced[checked_axis(axis, ndim)])
      throw ValueError(fmt::format("axis {} is named twice", axis));
    reduced[checked_axis(axis, ndim)] = true;
  }
  return reduced;
}

}  // namespace

class Reducing {
 public:
  Reducing(std::string name, Parameters parameters)
      : name_(std::move(name)), parameters_(std::move(parameters)) {
    check_user_name(name_);
  }

  const std::string& name() const { return name_; }

  void add(const std::string& types, const RoutineText& text) {
    named(fmt::format("{} for {:.40}", name_, types),
          [&] { routines_.emplace_back(types, text, parameters_); });
    types_.push_back(types);
  }

  const TypedRoutine& routine_for(DType dtype, const ReduceOptions& options) const {
    const auto found = std::ranges::find_if(routines_, [&](const TypedRoutine& routine) {
      return options.dtype ? routine.output() == options.dtype : routine.takes(dtype);
    });
    if (found != routines_.end()) return *found;
    throw TypeError(fmt::format("none of its signatures ({}) {} {}", fmt::join(types_, ", "),
                                options.dtype ? "gives" : "safely takes",
                                to_string(options.dtype.value_or(dtype))));
  }

  Tensor apply(const Tensor& x, const ReduceOptions& options) const {
    return routine_for(x.dtype(), options)
        .apply(x, reduced_dims(x.shape().size(), options), options.keepdims,
               parameters_of(options));
  }

  // One for each type, shape, layout and choice of options. When there are too many, all are
  // forgotten.
  std::shared_ptr<Runner> runner_for(const ArrayView& x, const ReduceOptions& options) {
    constexpr size_t kMostCached = 256;
    Shape key = {static_cast<int64_t>(x.dtype), x.gpu < 0 ? 0 : 1,
                 options.dtype ? static_cast<int64_t>(*options.dtype) : -1,
                 options.keepdims ? 1 : 0};
    const std::vector<bool> reduced = reduced_dims(x.shape.size(), options);
    for (size_t d = 0; d < reduced.size(); ++d)
      key.insert(key.end(), {x.shape[d], x.strides.at(d), reduced[d] ? 1 : 0});
    for (const auto& [name, value] : parameters_of(options))
      key.push_back(std::bit_cast<int64_t>(value));
    const std::lock_guard lock(mutex_);
    if (const auto found = runners_.find(key); found != runners_.end()) return found->second;
    if (std::ranges::any_of(x.strides, [](int64_t stride) { return stride < 0; }))
      throw ValueError("the array has a negative stride");
    if (runners_.size() == kMostCached) runners_.clear();
    const Tensor input = shardwright::te::placeholder(x.shape, x.dtype, "a");
    const Tensor output = apply(input, options);
    std::shared_ptr<Runner> runner =
        make_runner({input, output}, {x.strides, dense_strides(output.shape())},
                    x.gpu < 0 ? DeviceKind::kCpu : DeviceKind::kCuda);
    return runners_[key] = std::move(runner);
  }

 private:
  Parameters parameters_of(const ReduceOptions& options) const {
    Parameters all = parameters_;
    for (const auto& [name, value] : options.parameters) {
      if (!all.contains(name)) throw TypeError(fmt::format("it has no parameter \"{}\"", name));
      all[name] = value;
    }
    return all;
  }

  std::string name_;
  Parameters parameters_;
  std::vector<std::string> types_;
  std::vector<TypedRoutine> routines_;
  std::mutex mutex_;
  std::map<Shape, std::shared_ptr<Runner>> runners_;
};

}  // namespace internal::te

ReductionFunc::ReductionFunc(std::string name, const std::vector<Signature>& signatures,
                             const Routine& routine, const std::optional<std::string>& identity,
                             const std::string& preamble, Parameters parameters)
    : state_(std::make_shared<internal::te::Reducing>(std::move(name), std::move(parameters))) {
  constexpr size_t kMostSignatures = 256;
  if (signatures.empty() || signatures.size() > kMostSignatures)
    throw ValueError(
        fmt::format("{}: it needs from 1 to {} signatures", this->name(), kMostSignatures));
  for (const auto& [types, own] : signatures) {
    const std::optional<std::string> combine = own.combine ? own.combine : routine.combine;
    if (!combine)
      throw ValueError(
          fmt::format("{} for {:.40}: it has no combining expression", this->name(), types));
    state_->add(types,
                {own.map.value_or(routine.map.value_or("in0")), *combine,
                 own.final_map.value_or(routine.final_map.value_or("out0 = a")),
                 own.accumulator ? own.accumulator : routine.accumulator, identity, preamble});
  }
}

const std::string& ReductionFunc::name() const { return state_->name(); }

Primitive ReductionFunc::primitive(const ReduceOptions& options) const {
  return internal::custom_primitive(
      name(), [state = state_, options](const internal::Types& inputs) {
        if (inputs.size() != 1)
          throw TypeError(fmt::format("it takes one tensor, not {}", inputs.size()));
        const te::Tensors given = internal::te::placeholders(inputs);
        return internal::define(given, {state->apply(given[0], options)});
      });
}

std::pair<DType, Shape> ReductionFunc::result_of(DType dtype, const Shape& shape,
                                                 const ReduceOptions& options) const {
  return internal::te::named(name(), [&] {
    return std::pair(
        state_->routine_for(dtype, options).output(),
        internal::te::shape_after(shape, internal::te::reduced_dims(shape.size(), options),
                                  options.keepdims));
  });
}

Array ReductionFunc::operator()(const ArrayView& x, const ReduceOptions& options) const {
  const auto [dtype, shape] = result_of(x.dtype, x.shape, options);
  Array result(dtype, shape);
  (*this)(x, options, result);
  return result;
}

void ReductionFunc::operator()(const ArrayView& x, const ReduceOptions& options,
                               const ArrayView& out) const {
  internal::te::named(name(), [&] { state_->runner_for(x, options)->run({x, out}); });
}

}  // namespace shardwright
