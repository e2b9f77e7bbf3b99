// Optimizers and schedules, each checked as it is made.
#include <nanobind/stl/map.h>

#include "core/optim/definition.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using PythonSettings = std::map<std::string, nb::object>;

void make_schedule(lr::Schedule* self, double peak, const std::string& decay, int64_t steps,
                   int64_t warmup_steps, double floor) {
  using Decay = lr::Schedule::Decay;
  lr::Schedule schedule = lr::linear(peak, steps, warmup_steps, floor);
  schedule.decay = choose<Decay>(
      "the decay", decay,
      {{"constant", Decay::kNone}, {"linear", Decay::kLinear}, {"cosine", Decay::kCosine}});
  lr::check(schedule);
  new (self) lr::Schedule(schedule);
}

// Python has given each value the type of its hyperparameter.
Attrs to_hyperparameters(const PythonSettings& given) {
  Attrs settings;
  for (const auto& [name, value] : given) {
    settings[name] = nb::isinstance<nb::list>(value) ? nb::cast<std::vector<double>>(value)
                                                     : to_attr(value).value();
  }
  return settings;
}

void make_parameter_group(optim::Group* self, const std::string& params,
                          const std::optional<lr::Schedule>& rate, const PythonSettings& settings,
                          const std::string& optimizer) {
  new (self) optim::Group{.params = params,
                          .lr = rate,
                          .settings = to_hyperparameters(settings),
                          .optimizer = optimizer};
}

void make_optimizer(Optimizer* self, const std::string& name, const lr::Schedule& rate,
                    const PythonSettings& settings, const std::vector<optim::Group>& groups) {
  optim::Optimizer optimizer(name, rate, to_hyperparameters(settings), groups);
  optim::check(optimizer);
  new (self) Optimizer{std::move(optimizer)};
}

std::map<std::string, PythonSettings> optimizer_defaults() {
  std::map<std::string, PythonSettings> table;
  for (const internal::OptimizerDefinition* optimizer : internal::all_optimizers()) {
    PythonSettings& defaults = table[optimizer->name];
    for (const internal::Hyperparameter& each : optimizer->hyperparameters)
      defaults[each.name] = from_attr(each.default_value);
  }
  return table;
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  nb::class_<lr::Schedule>(module, "Schedule")
      .def("__init__", make_schedule)
      .def("rate_at", lr::rate_at);
  nb::class_<optim::Group>(module, "Group")
      .def("__init__", make_parameter_group, nb::arg("params"), nb::arg("lr").none(),
           nb::arg("settings"), nb::arg("optimizer"));
  nb::class_<Optimizer>(module, "Optimizer").def("__init__", make_optimizer);
  module.def("optimizer_defaults", optimizer_defaults);
}

}  // namespace shardwright::python
