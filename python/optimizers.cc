// Optimizers and schedules, each checked as it is made.
#include <nanobind/stl/array.h>

#include "core/optim/optim.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using Betas = std::array<double, 2>;
using Groups = std::vector<optim::Group>;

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

Optimizer checked(optim::Optimizer optimizer) {
  optim::check(optimizer);
  return {std::move(optimizer)};
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  using Real = std::optional<double>;
  nb::class_<lr::Schedule>(module, "Schedule")
      .def("__init__", make_schedule)
      .def("rate_at", lr::rate_at);
  nb::class_<optim::Group>(module, "Group")
      .def(nb::init<std::string, std::optional<lr::Schedule>, std::optional<Betas>, Real, Real,
                    Real>());
  nb::class_<Optimizer> optimizer(module, "Optimizer");
  module.def("sgd", [](const lr::Schedule& lr, double momentum, double weight_decay,
                       const Groups& groups, bool nesterov) {
    return checked(optim::SGD{lr, momentum, weight_decay, groups, nesterov});
  });
  module.def("adamw", [](const lr::Schedule& lr, Betas betas, double eps, double weight_decay,
                         const Groups& groups) {
    return checked(optim::AdamW{lr, betas, eps, weight_decay, groups});
  });
}

}  // namespace shardwright::python
