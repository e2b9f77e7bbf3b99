#include "launcher/job.h"

#include <fmt/format.h>

#include "core/error.h"
#include "launcher/coordinator.h"
#include "launcher/local_workers.h"
#include "parallel/planned.h"

namespace shardwright {

using internal::PortKind;

struct Job::State {
  State(const Plan& plan, const internal::LocalLaunch& launch, const std::filesystem::path& logs)
      : plan(plan), hub({.ranks = planned().data->ranks()}), workers(hub, launch, logs) {
    hub.wait_for_workers();
    coordinator.emplace(hub, planned().data, internal::threads_per_worker(hub.ranks()));
    for (const auto& [name, value] : planned().graph->arrays) {
      coordinator->write_parameter(name, *value);
    }
  }

  const internal::Planned& planned() const { return internal::PlanAccess::get(plan); }

  void require_optimizer(std::string_view call) const {
    if (plan.options().optimizer) return;
    throw ValueError(fmt::format(
        "Job::{} needs a plan with an optimizer. Run a forward-only plan with Job::outputs.",
        call));
  }

  internal::StepReport run(const Arrays& feeds, bool update) {
    internal::check_feeds(planned(), feeds);
    coordinator->start_step(steps + 1, feeds, update);
    if (update) ++steps;
    return coordinator->finish_step();
  }

  Plan plan;
  internal::Hub hub;
  internal::LocalWorkers workers;
  std::optional<internal::Coordinator> coordinator;
  int64_t steps = 0;
};

Job::Job(std::unique_ptr<State> state) : state_(std::move(state)) {}
Job::Job(Job&&) noexcept = default;
Job& Job::operator=(Job&&) noexcept = default;
Job::~Job() = default;

Job::State& Job::state() {
  if (!state_) throw ValueError("this Job has been moved from");
  return *state_;
}

StepResult Job::step(const Arrays& feeds) {
  state().require_optimizer("step");
  const internal::StepReport report = state().run(feeds, /*update=*/true);
  internal::require_finite(report);
  return {.loss = report.loss, .grad_norm = report.grad_norm};
}

Arrays Job::gradients(const Arrays& feeds) {
  state().require_optimizer("gradients");
  state().run(feeds, /*update=*/false);
  return state().coordinator->read(PortKind::kGradient);
}

std::vector<Array> Job::outputs(const Arrays& feeds) {
  state().run(feeds, /*update=*/false);
  Arrays ports = state().coordinator->read(PortKind::kOutput);
  std::vector<Array> outputs;
  for (size_t i = 0; i < state().planned().outputs.size(); ++i) {
    outputs.push_back(std::move(ports.at(internal::output_name(i))));
  }
  return outputs;
}

Arrays Job::parameters() { return state().coordinator->read(PortKind::kParameter); }

Job launch(const Plan& plan, const LaunchOptions& options) {
  const internal::LocalLaunch local =
      internal::prepare_local_launch(*internal::PlanAccess::get(plan).data, options.program);
  return Job(std::make_unique<Job::State>(plan, local, options.log_directory));
}

}  // namespace shardwright
