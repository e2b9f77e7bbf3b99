#include "runtime/verify/verify.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/ops/custom.h"
#include "kernels/devices.h"
#include "kernels/host_gpus.h"
#include "parallel/plan/step_outputs.h"
#include "parallel/planned.h"
#include "parallel/recipes/recipe.h"
#include "runtime/exec/plan_for_device.h"
#include "runtime/verify/compare.h"

namespace shardwright {
namespace internal {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// A gradient that is 0 by arithmetic comes out as rounding noise, whose relative error means
// nothing.
constexpr double kNoise = 1e-14;

double difference(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a) && std::isfinite(b) ? std::abs(a - b) : kInfinity;
}

double largest_magnitude(const Arrays& arrays) {
  double largest = 0;
  for (const auto& [name, array] : arrays) {
    for (double value : array.values()) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
  }
  return largest;
}

// Differences count against the largest magnitude in all of `expected`, since one small tensor may
// be nothing but rounding noise.
void compare(const Arrays& expected, const Arrays& actual,
             const std::function<std::string(const std::string&)>& place, Verification& result) {
  const double scale = largest_magnitude(expected);
  for (const auto& [name, array] : expected) {
    const std::vector<double> wanted = array.values();
    const std::vector<double> got = actual.at(name).values();
    double largest = 0;
    for (size_t i = 0; i < wanted.size(); ++i)
      largest = std::max(largest, difference(wanted[i], got[i]));
    const double error = scale < kNoise && largest < kNoise ? 0 : largest / scale;
    if (error > result.error || result.worst.empty()) {
      result.error = error;
      result.worst = place(name);
    }
  }
}

// The same graph with no choice of expansions, which are for another device or type. The reference
// also has no recomputation, so that it shares as little as it can.
std::shared_ptr<const Ir> plain(const Ir& graph, bool is_reference) {
  auto copy = std::make_shared<Ir>(graph);
  for (Node& node : copy->nodes) {
    node.origin.recompute &= !is_reference;
    node.attrs.erase(kExpansionAttr);
    if (node.op->is(kUserDefined)) node.attrs[kCheckingAttr] = is_reference;
  }
  return copy;
}

// Whether planning it again for the comparison would give the same plan.
bool is_comparable_as_it_is(const Planned& planned) {
  const PlanOptions& options = planned.options;
  return options.device == DeviceKind::kCpu && options.precision == Precision::kFp64 &&
         options.expansions.empty() &&
         std::ranges::none_of(planned.graph->nodes, [](const Node& node) {
           return node.attrs.contains(kExpansionAttr) || node.op->is(kUserDefined);
         });
}

}  // namespace

Verification compare_with_one_device(const Plan& plan, const Arrays& feeds, int steps,
                                     const DeviceFactory& make_device,
                                     const std::function<void()>& poll) {
  if (steps < 1) throw ValueError(fmt::format("verify needs at least 1 step, not {}", steps));
  const Planned& planned = PlanAccess::get(plan);
  check_feeds(planned, feeds);
  PlanOptions options = planned.options;
  options.device = DeviceKind::kCpu;
  options.precision = Precision::kFp64;
  options.expansions.clear();
  LocalJob sharded(is_comparable_as_it_is(planned)
                       ? plan
                       : make_plan(plain(*planned.graph, false), planned.outputs, options),
                   make_device, poll);
  options.mode = Mode::kStandAlone;
  options.num_micro_batches = 1;
  LocalJob single(make_plan(plain(*planned.graph, true), planned.outputs, options), make_device,
                  poll);

  Verification result;
  for (int step = 1; step <= steps; ++step) {
    sharded.run(feeds);
    single.run(feeds);
    const auto check = [&](const Arrays& expected, const Arrays& actual, std::string_view what) {
      compare(
          expected, actual,
          [&](const std::string& name) {
            return name.starts_with('$') ? fmt::format("{} at step {}", name.substr(1), step)
                                         : fmt::format("{} \"{}\" at step {}", what, name, step);
          },
          result);
    };
    Arrays outputs = single.read(PortKind::kOutput);
    const Arrays sharded_outputs = sharded.read(PortKind::kOutput);
    for (std::string_view name : {kGradNormOutput, kLearningRateOutput, kUpdatedOutput}) {
      Arrays alone;
      alone.insert(outputs.extract(std::string(name)));
      check(alone, sharded_outputs, "");
    }
    check(outputs, sharded_outputs, "");
    check(single.read(PortKind::kGradient), sharded.read(PortKind::kGradient), "gradient of");
    check(single.read(PortKind::kParameter), sharded.read(PortKind::kParameter), "weights of");
  }
  result.ok = result.error <= result.tolerance;
  return result;
}

}  // namespace internal

Verification verify(const Plan& plan, const Arrays& feeds, int steps,
                    const std::function<void()>& poll) {
  return internal::compare_with_one_device(plan, feeds, steps, {}, poll);
}

std::vector<Array> forward(const std::vector<Tensor>& outputs, const Arrays& feeds, int devices) {
  return forward(outputs, feeds, PlanOptions{.devices = devices});
}

std::vector<Array> forward(const std::vector<Tensor>& outputs, const Arrays& feeds,
                           const PlanOptions& options) {
  return forward(internal::plan_forward_request(
                     internal::forward_request_for(outputs, internal::with_device_chosen(options))),
                 feeds);
}

std::vector<Array> forward(const Plan& given, const Arrays& feeds,
                           const std::function<void()>& poll) {
  const Plan plan = internal::plan_for_device(given);
  const internal::Planned& planned = internal::PlanAccess::get(plan);
  if (planned.options.optimizer)
    throw ValueError("forward needs a plan with no optimizer. Launch this one to train it.");
  internal::DeviceFactory make_device;
  if (planned.options.device == DeviceKind::kCuda) {
    internal::require_gpus(plan.devices());
    if (plan.devices() > 1) {
      throw ValueError(fmt::format(
          "forward runs on the CPU or on one GPU, but the plan needs {} GPUs. Launch it and call "
          "evaluate, or ask for the CPU with device=\"cpu\".",
          plan.devices()));
    }
    make_device = [] { return internal::make_cuda_device(0); };
  }
  check_feeds(planned, feeds);
  internal::LocalJob job(plan, make_device, poll);
  job.run(feeds, /*update=*/false);
  Arrays named = job.read(internal::PortKind::kOutput);
  std::vector<Array> results;
  for (size_t i = 0; i < planned.outputs.size(); ++i)
    results.push_back(as_declared(planned, i, std::move(named.at(internal::output_name(i)))));
  return results;
}

}  // namespace shardwright
