#include "launcher/job/validation.h"

#include "launcher/os/process.h"
#include "parallel/step/evaluation_plan.h"
#include "runtime/data/targets.h"

namespace shardwright::internal {
namespace {

// It plans the cross-entropy alone, since the training loss may also have a term that balances
// experts.
Plan plan_of_cross_entropy(const Plan& training_plan) {
  const std::shared_ptr<const Ir>& graph = PlanAccess::get(training_plan).graph;
  const auto loss = std::ranges::find_if(
      graph->nodes, [](const Node& node) { return node.origin.name == "loss"; });
  if (loss == graph->nodes.end()) throw Error("the model has no node named \"loss\"");
  return plan_evaluation(training_plan, graph, {loss->outputs[0]}, /*training=*/false);
}

}  // namespace

Validation::Validation(const Plan& plan, const data::Tokens& tokens, int64_t most_batches,
                       const std::function<void()>& poll)
    : options_(std::get<DataOptions>(check_dataset(PlanAccess::get(plan), tokens, poll).source)),
      data_(options_),
      samples_(std::min(data_.samples_per_epoch(), most_batches * options_.batch)),
      plan_(plan_of_cross_entropy(plan)) {
  if (const std::string omissions = describe_omissions(options_); !omissions.empty())
    warn(omissions);
}

void Validation::begin(Coordinator& coordinator, const Plan& training) {
  if (training.devices() != plan_.devices()) plan_ = plan_of_cross_entropy(training);
  const Planned& planned = PlanAccess::get(plan_);
  number_ = coordinator.add_evaluation_plan(planned.data);
  coordinator.write_given(*planned.graph, number_);
}

double Validation::loss(Coordinator& coordinator, int64_t step) const {
  double sum = 0;
  double count = 0;
  for (int64_t first = 0; first < samples_; first += options_.batch) {
    const Reader reader = data_.reader_in_order(first, samples_);
    Arrays feeds;
    for (const auto& [name, type] : PlanAccess::get(plan_).inputs)
      feeds[name] = reader(name, whole_box(type.shape));
    const std::vector<double> targets = feeds.at("targets").values();
    const auto valid =
        static_cast<double>(std::ssize(targets) - std::ranges::count(targets, kIgnoredTarget));
    coordinator.start_step({.step = step + 1, .feeds = &feeds, .update = false, .plan = number_});
    coordinator.finish_step();
    sum += coordinator.read(PortKind::kOutput, {}, number_).begin()->second.get(0) * valid;
    count += valid;
  }
  return sum / std::max(count, 1.0);
}

}  // namespace shardwright::internal
