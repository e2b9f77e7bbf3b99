// Planning, and running a plan in this process.
#include "core/graph/marks.h"
#include "core/graph/parallel.h"
#include "core/op/op.h"
#include "core/passes/passes.h"
#include "kernels/devices.h"
#include "parallel/plan/saved_plan.h"
#include "parallel/planned.h"
#include "parallel/recipes/recipe.h"
#include "parallel/search/search.h"
#include "python/binding.h"
#include "runtime/exec/local_job.h"
#include "runtime/exec/plan_for_device.h"
#include "runtime/verify/verify.h"

namespace shardwright::python {
namespace {

DeviceKind device_named(std::string_view name) {
  return choose<DeviceKind>("the device", name,
                            {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}});
}

PipelineSchedule schedule_named(std::string_view name) {
  return choose<PipelineSchedule>("the pipeline_schedule", name,
                                  {{"1f1b", PipelineSchedule::kOneFOneB},
                                   {"gpipe", PipelineSchedule::kGPipe},
                                   {"interleaved", PipelineSchedule::kInterleaved},
                                   {"zero_bubble", PipelineSchedule::kZeroBubble}});
}

// A choice that is given is fixed, even at its default.
void make_options(PlanOptions* self, const std::optional<Optimizer>& optimizer, double clip_norm,
                  std::optional<int> devices, const std::optional<std::string>& parallel,
                  std::optional<int> num_micro_batches, const std::string& mode,
                  const std::optional<std::string>& schedule, const std::string& device,
                  const std::string& precision, const std::string& attention, bool deterministic,
                  std::optional<int> zero, std::optional<int> zero_group, int virtual_stages,
                  const std::string& cluster, int64_t memory,
                  const std::map<std::string, std::string>& expansions,
                  const std::string& optimizer_dtype) {
  // An empty text would mean that none was given, so the parser refuses it here.
  if (parallel && parallel->empty()) internal::parse_parallel(*parallel, 0, 1);
  const Degrees fixed = {
      .num_micro_batches = num_micro_batches,
      .zero = zero,
      .zero_group = zero_group,
      .pipeline_schedule = schedule ? std::optional(schedule_named(*schedule)) : std::nullopt};
  new (self) PlanOptions{
      .optimizer = optimizer ? std::optional(optimizer->optimizer) : std::nullopt,
      .clip_norm = clip_norm,
      .devices = devices.value_or(1),
      .parallel = parallel.value_or(""),
      .num_micro_batches = num_micro_batches.value_or(1),
      .mode = choose<Mode>("the mode", mode,
                           {{"semi_auto", Mode::kSemiAuto},
                            {"auto", Mode::kAuto},
                            {"data_parallel", Mode::kDataParallel},
                            {"stand_alone", Mode::kStandAlone}}),
      .pipeline_schedule = fixed.pipeline_schedule.value_or(PipelineSchedule::kOneFOneB),
      .device = !device.empty()    ? DeviceChoice(device_named(device))
                : !cluster.empty() ? DeviceChoice(internal::find_cluster(cluster).device)
                                   : DeviceChoice(),
      .precision = choose<Precision>("the precision", precision,
                                     {{"fp32", Precision::kFp32},
                                      {"tf32", Precision::kTf32},
                                      {"bf16-mixed", Precision::kBf16Mixed},
                                      {"fp64", Precision::kFp64}}),
      .fused_attention =
          choose<bool>("the attention", attention, {{"fused", true}, {"unfused", false}}),
      .deterministic = deterministic,
      .zero = zero.value_or(0),
      .zero_group = zero_group.value_or(0),
      .virtual_stages = virtual_stages,
      .cluster = cluster,
      .memory = memory,
      .fixed = fixed,
      .expansions = expansions,
      .devices_given = devices.has_value(),
      .optimizer_dtype = choose<DType>("the optimizer_dtype", optimizer_dtype,
                                       {{"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}})};
  *self = without_gil([&] { return internal::with_device_chosen(*self); });
}

// As `plan` and `load_plan`, but only the snapshot, which reads the graph, is taken with the GIL.
Plan plan_outputs(const std::vector<Tensor>& outputs, const PlanOptions& options) {
  const internal::Planned request = internal::request_for(outputs, options);
  return without_gil([&] { return internal::plan_within_memory(request); });
}

Plan load_saved(const std::string& path, const std::vector<Tensor>& outputs,
                const PlanOptions& options) {
  const internal::Planned request = internal::request_for(outputs, options);
  return without_gil(
      [&] { return internal::require_memory(internal::plan_as_saved(path, request)); });
}

Plan plan_forward(const std::vector<Tensor>& outputs, const PlanOptions& options) {
  const internal::Planned request = internal::forward_request_for(outputs, options);
  return without_gil([&] { return internal::plan_forward_request(request); });
}

Plan for_device(const Plan& plan, const std::optional<std::string>& name) {
  const DeviceChoice device = name ? DeviceChoice(device_named(*name)) : DeviceChoice();
  return without_gil([&] { return internal::plan_for_device(plan, device); });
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

// The names of the parameters that the gradient of any of `outputs` reaches. Nothing is planned.
std::vector<std::string> parameters_reached(const std::vector<Tensor>& outputs) {
  using internal::TensorAccess;
  const auto graph = internal::snapshot(internal::graph_of(outputs));
  const internal::Simplified pure = internal::simplify(*graph, internal::values_of(outputs), true);
  Tensor loss;
  for (const Tensor& output : internal::tensors_of(pure.graph.ir, pure.outputs))
    loss = loss ? loss + output.sum() : output.sum();
  const internal::Rewritten whole =
      internal::decompose_composites(*pure.graph.ir, internal::Decomposition::kNoGradient);
  std::vector<std::string> names;
  for (const internal::Gradient& gradient :
       internal::differentiate(whole.ir, whole.map[TensorAccess::value(loss)])) {
    names.push_back(whole.ir->producer(gradient.parameter).origin.name);
  }
  return names;
}

// nanobind copies any class that seems to allow it, and a job's ranks cannot be copied.
struct LocalJob : internal::LocalJob {
  using internal::LocalJob::LocalJob;
  LocalJob(const LocalJob&) = delete;
  LocalJob& operator=(const LocalJob&) = delete;
};

// A CPU plan in this process. Unless it `compiles`, it starts at once and runs slowly.
// Each has the fields of Python's SlowPath, in order.
nb::typed<nb::list, nb::any> slow_paths(const Plan& plan) {
  nb::list paths;
  for (const SlowPath& path : plan.slow_paths()) {
    paths.append(nb::make_tuple(path.kind, path.node, path.count, path.location, path.why,
                                path.remedy, path.extra_seconds, path.extra_bytes,
                                path.to_string()));
  }
  return paths;
}

void bind_local_job(nb::module_& module) {
  using internal::PortKind;
  nb::class_<LocalJob>(module, "LocalJob")
      .def("__init__",
           [](LocalJob* self, const Plan& plan, bool compiles) {
             internal::DeviceFactory make_device;
             if (!compiles) make_device = internal::make_reference_device;
             run_without_gil([&] { new (self) LocalJob(plan, make_device, poll_signals); });
           })
      .def("run",
           [](LocalJob& self, const Arrays& feeds) { run_without_gil([&] { self.run(feeds); }); })
      .def("outputs", [](LocalJob& self) { return self.read(PortKind::kOutput); })
      .def("gradients", [](LocalJob& self) { return self.read(PortKind::kGradient); })
      .def("parameters", [](LocalJob& self) { return self.read(PortKind::kParameter); })
      .def("write", [](LocalJob& self, const Arrays& values) { self.write(values); });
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
      .def("slow_paths", slow_paths)
      .def("boxes", boxes)
      .def("collectives", collectives)
      .def("to_string", &Plan::to_string)
      .def_prop_ro("step_seconds", &Plan::step_seconds)
      .def_prop_ro("parallel", &Plan::parallel)
      .def("explain", &Plan::explain)
      .def("to_html", &Plan::to_html)
      .def("marks", &Plan::marks)
      .def("save", [](const Plan& self, const std::string& path) { self.save(path); })
      .def("for_device", for_device, nb::arg("device").none())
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
  module.def("load_plan", load_saved);
  module.def("plan_forward", plan_forward);
  module.def("parameters_reached", parameters_reached);
  bind_local_job(module);
}

}  // namespace shardwright::python
