#include "runtime/exec/plan_for_device.h"

#include "kernels/devices.h"
#include "kernels/host_gpus.h"
#include "parallel/planned.h"
#include "parallel/recipes/recipe.h"

namespace shardwright::internal {
namespace {

DeviceChoice device_for(const PlanOptions& options) {
  return options.cluster.empty() ? choose_device(options.device)
                                 : DeviceChoice(options.device.kind);
}

}  // namespace

PlanOptions with_device_chosen(PlanOptions options) {
  options.device = device_for(options);
  if (options.device == DeviceKind::kCuda && options.cluster.empty() && !options.gpu)
    options.gpu = local_gpu();
  return options;
}

Plan plan_for_device(const Plan& plan, DeviceChoice device) {
  const Planned& planned = PlanAccess::get(plan);
  if (!device.is_asked_for) device = device_for(planned.options);
  if (device.kind == planned.options.device.kind) {
    if (device.is_asked_for == planned.options.device.is_asked_for) return plan;
    Planned same = planned;
    same.options.device = device;
    return PlanAccess::make(std::make_shared<const Planned>(std::move(same)));
  }
  Planned request = original_request(planned);
  request.options.device = device;
  request.options.cluster.clear();
  request.options.gpu.reset();
  request.options = with_device_chosen(request.options);
  return plan_within_memory(std::move(request));
}

Plan plan_for_count(const Plan& plan, int devices) {
  Planned request = original_request(PlanAccess::get(plan), devices);
  try {
    return plan_within_memory(request);
  } catch (const Error&) {
    request.options.mode = Mode::kAuto;
    request.options.parallel.clear();
    request.options.fixed = {};
    return plan_within_memory(std::move(request));
  }
}

}  // namespace shardwright::internal
