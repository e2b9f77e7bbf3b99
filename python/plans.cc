// Planning, and running a plan in this process.
#include "core/marks.h"
#include "core/op.h"
#include "kernels/devices.h"
#include "parallel/planned.h"
#include "python/binding.h"
#include "runtime/verify.h"

namespace shardwright::python {
namespace {

DeviceKind device_named(std::string_view name) {
  return choose<DeviceKind>("the device", name,
                            {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}});
}

void make_options(PlanOptions* self, const std::optional<Optimizer>& optimizer, double clip_norm,
                  int devices, int num_micro_batches, const std::string& mode,
                  const std::string& schedule, const std::string& device,
                  const std::string& precision, const std::string& attention, bool deterministic,
                  int zero, int zero_group) {
  new (self) PlanOptions{
      .optimizer = optimizer ? std::optional(optimizer->optimizer) : std::nullopt,
      .clip_norm = clip_norm,
      .devices = devices,
      .num_micro_batches = num_micro_batches,
      .mode = choose<Mode>("the mode", mode,
                           {{"semi_auto", Mode::kSemiAuto},
                            {"auto", Mode::kAuto},
                            {"data_parallel", Mode::kDataParallel},
                            {"stand_alone", Mode::kStandAlone}}),
      .pipeline_schedule = choose<PipelineSchedule>(
          "the pipeline_schedule", schedule,
          {{"1f1b", PipelineSchedule::kOneFOneB}, {"gpipe", PipelineSchedule::kGPipe}}),
      .device = device_named(device),
      .precision = choose<Precision>("the precision", precision,
                                     {{"fp32", Precision::kFp32},
                                      {"bf16-mixed", Precision::kBf16Mixed},
                                      {"fp64", Precision::kFp64}}),
      .fused_attention =
          choose<bool>("the attention", attention, {{"fused", true}, {"unfused", false}}),
      .deterministic = deterministic,
      .zero = zero,
      .zero_group = zero_group};
}

// As `plan`, but only the snapshot, which reads the graph, is taken with the GIL.
Plan plan_outputs(const std::vector<Tensor>& outputs, const PlanOptions& options) {
  const std::shared_ptr<internal::Ir>& live = internal::graph_of(outputs);
  const std::shared_ptr<const internal::Ir> graph = internal::snapshot(live);
  return without_gil(
      [&] { return internal::make_plan(graph, internal::values_of(outputs), options, live); });
}

Plan plan_forward(const std::vector<Tensor>& outputs, const PlanOptions& options) {
  const std::shared_ptr<const internal::Ir> graph = internal::snapshot(internal::graph_of(outputs));
  return without_gil(
      [&] { return internal::make_forward_plan(graph, internal::values_of(outputs), options); });
}

// The same graph and marks for another kind of device.
Plan for_device(const Plan& plan, const std::string& device) {
  const internal::Planned& planned = internal::PlanAccess::get(plan);
  PlanOptions options = planned.options;
  options.device = device_named(device);
  if (options.device == planned.options.device) return plan;
  return without_gil([&] {
    return internal::make_plan(planned.graph, planned.outputs, options, planned.live_graph);
  });
}

auto boxes(const Plan& plan, const Tensor& tensor, int rank) {
  std::vector<std::vector<std::pair<int64_t, int64_t>>> found;
  for (const Box& box : plan.boxes(tensor, rank)) {
    found.emplace_back();
    for (const Range& range : box) found.back().emplace_back(range.begin, range.end);
  }
  return found;
}

auto collectives(const Plan& plan, const std::string& phase) {
  std::vector<std::tuple<std::string, std::string, std::vector<std::vector<int>>>> found;
  for (const CollectiveInfo& info : plan.collectives(phase)) {
    found.emplace_back(info.kind, info.tensor, info.groups);
  }
  return found;
}

}  // namespace

void bind_plans(nb::module_& module) {
  nb::class_<PlanOptions>(module, "PlanOptions").def("__init__", make_options);
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("devices", &Plan::devices)
      .def_prop_ro("stages", &Plan::stages)
      .def_prop_ro("device", [](const Plan& self) { return to_string(self.options().device); })
      .def_prop_ro("peak_bytes", &Plan::peak_bytes)
      .def_prop_ro("warnings", &Plan::warnings)
      .def("boxes", boxes)
      .def("collectives", collectives)
      .def("to_string", &Plan::to_string)
      .def("for_device", for_device)
      .def("verify",
           [](const Plan& self, const Arrays& feeds, int steps) {
             const Verification result =
                 without_gil([&] { return verify(self, feeds, steps, poll_signals); });
             return std::tuple(result.ok, result.error, result.tolerance, result.worst);
           })
      .def("run", [](const Plan& self, const Arrays& feeds) {
        return without_gil([&] { return forward(self, feeds, poll_signals); });
      });
  module.def("plan", plan_outputs);
  module.def("plan_forward", plan_forward);
  module.def("gpu_count", [] { return without_gil(internal::cuda_device_count); });
}

}  // namespace shardwright::python
