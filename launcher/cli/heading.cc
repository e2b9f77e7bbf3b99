#include "launcher/cli/heading.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/optim/definition.h"
#include "models/weight_decay.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

// The devices from the outside in, as in "2 data-parallel replicas, each a pipeline of 2 stages".
std::string devices_in_words(const Plan& plan, const std::map<std::string, std::string>& items) {
  if (plan.devices() == 1) return "one device";
  if (items.contains("marks")) {
    const int each = data_of(plan).stage_ranks;
    // Only a search names its stages.
    const char* how = items.contains("pp") ? "sharded op by op as the search chose"
                                           : "data-parallel but for the graph's marks";
    if (each == plan.devices()) return fmt::format("{} devices, {}", each, how);
    if (each == 1) return fmt::format("a pipeline of {} stages", plan.devices());
    return fmt::format("a pipeline of {} stages, each on {} devices, {}", plan.devices() / each,
                       each, how);
  }
  constexpr std::array<std::pair<const char*, std::string_view>, 5> kDegrees = {
      {{"dp", "{} data-parallel replicas"},
       {"pp", "a pipeline of {} stages"},
       {"ep", "{} expert-parallel shards"},
       {"cp", "{} context-parallel shards"},
       {"tp", "{} tensor-parallel shards"}}};
  std::vector<std::string> levels;
  for (const auto& [key, words] : kDegrees) {
    if (items.contains(key) && items.at(key) != "1")
      levels.push_back(fmt::format(fmt::runtime(words), items.at(key)));
  }
  return fmt::to_string(fmt::join(levels, ", each "));
}

std::string layout_in_words(const Plan& plan) {
  const std::map<std::string, std::string> items = items_of(plan.parallel());
  const auto has = [&](const char* key, const char* value) {
    return items.contains(key) && items.at(key) == value;
  };
  const PlanOptions& options = plan.options();
  std::string text = devices_in_words(plan, items);
  if (has("sp", "1")) text += "; sequence parallelism";
  if (options.virtual_stages > 1)
    text += fmt::format("; {} virtual stages a device", options.virtual_stages);
  if (options.num_micro_batches > 1)
    text += fmt::format("; gradients accumulated over {} micro-batches", options.num_micro_batches);
  if (options.zero > 0) text += fmt::format("; ZeRO stage {}", options.zero);
  for (const char* amount : {"selective", "full"}) {
    if (has("recompute", amount)) text += fmt::format("; {} activation checkpointing", amount);
  }
  return text;
}

// Which parameters the weight decay is of.
const char* reach_of_decay(const std::vector<optim::Group>& groups, const Ir& graph) {
  if (groups.empty()) return "of every trained parameter";
  const auto is_same = [](const optim::Group& a, const optim::Group& b) {
    return a.params == b.params && overrides_of(a) == overrides_of(b) && !a.lr &&
           a.optimizer.empty();
  };
  return std::ranges::equal(groups, groups_without_decay(graph), is_same)
             ? "of all but norms' gains and biases"
             : "outside the checkpoint's parameter groups";
}

std::string setting_in_words(const Attr& value) {
  if (const auto* list = std::get_if<std::vector<double>>(&value))
    return fmt::to_string(fmt::join(*list, " and "));
  if (const auto* flag = std::get_if<bool>(&value)) return fmt::to_string(*flag);
  if (const auto* whole = std::get_if<int64_t>(&value)) return fmt::to_string(*whole);
  return fmt::to_string(std::get<double>(value));
}

std::string optimizer_in_words(const Plan& plan, const optim::Optimizer& optimizer) {
  const UpdateRule rule = rule_for(optimizer);
  std::string kind = rule.definition->title;
  if (!rule.definition->hyperparameters.empty()) {
    const std::string& name = rule.definition->hyperparameters[0].name;
    kind += fmt::format(" with {} {}", name, setting_in_words(rule.settings.at(name)));
  }
  if (plan.options().optimizer_dtype == DType::kBFloat16) kind += ", and its state in bf16";
  const auto given = rule.settings.find("weight_decay");
  const std::string decay =
      fmt::format("{} {}", given == rule.settings.end() ? "0" : setting_in_words(given->second),
                  reach_of_decay(optimizer.groups, *PlanAccess::get(plan).graph));
  const double clip = plan.options().clip_norm;
  return fmt::format("{}; weight decay {}; {}", kind, decay,
                     clip > 0 ? fmt::format("gradient norm clipped to {}", clip) : "no clipping");
}

std::string rate_in_words(const lr::Schedule& rate, const std::string& reason) {
  using Decay = lr::Schedule::Decay;
  std::string text = fmt::format("{}{}, ", rate.peak, reason.empty() ? "" : " (" + reason + ")");
  if (rate.warmup_steps > 0) text += fmt::format("a {}-step warm-up, then ", rate.warmup_steps);
  if (rate.decay == Decay::kNone) return text + "constant";
  return text + fmt::format("a {} decay to {} by the end of step {}",
                            rate.decay == Decay::kLinear ? "linear" : "cosine", rate.floor,
                            rate.steps);
}

std::string length_in_words(const ModelJob& job, int64_t samples_per_epoch) {
  if (samples_per_epoch <= 0) return std::to_string(job.steps);
  const double epochs = static_cast<double>(job.steps) * static_cast<double>(job.batch) /
                        static_cast<double>(samples_per_epoch);
  return fmt::format("{}, or {} epoch{} of {} samples", job.steps,
                     epochs < 100 ? fmt::format("{:.3g}", epochs) : fmt::format("{:.0f}", epochs),
                     epochs == 1 ? "" : "s", samples_per_epoch);
}

}  // namespace

std::string heading_of(const ModelJob& job, const Plan& plan, int64_t samples_per_epoch) {
  const optim::Optimizer& optimizer = plan.options().optimizer.value();
  const lr::Schedule& rate = optimizer.lr;
  return fmt::format(
      "Training {}\n  Layout: {}\n  Optimizer: {}\n  Learning rate: {}\n  Steps: {}\n",
      describe(job, plan), layout_in_words(plan), optimizer_in_words(plan, optimizer),
      rate_in_words(rate, job.why_this_rate), length_in_words(job, samples_per_epoch));
}

}  // namespace shardwright::internal
