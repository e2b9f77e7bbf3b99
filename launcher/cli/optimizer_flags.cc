#include "launcher/cli/optimizer_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "core/base/error.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

struct DefaultRate {
  double rate;
  const char* what;
};

constexpr DefaultRate kFromScratch = {1e-3, "random weights"};
constexpr DefaultRate kPretrained = {2e-5, "pretrained weights"};
constexpr DefaultRate kAdapters = {2e-4, "LoRA"};

// A graph's file does not say whether its given weights were trained or drawn. Its norms show it,
// since their gains and biases each start as one repeated number. With no norm, a large model is
// taken to be trained: a rate that is too low shows in the loss, and the harm of a high one may
// not.
bool looks_trained(const Ir& graph, int64_t given_weights) {
  constexpr int64_t kLargeModel = 1'000'000;
  bool has_norm = false;
  for (const Node& node : graph.nodes) {
    if (!node.op->is(kNormalizes)) continue;
    for (int input : std::span(node.inputs).subspan(1)) {
      const Node& source = graph.producer(input);
      const auto given = graph.arrays.find(source.origin.name);
      if (!is_parameter(source) || given == graph.arrays.end()) continue;
      const std::vector<double> values = given->second->values();
      if (std::ranges::adjacent_find(values, std::not_equal_to()) != values.end()) return true;
      has_norm = true;
    }
  }
  return !has_norm && given_weights >= kLargeModel;
}

DefaultRate default_rate(const Ir& graph) {
  int64_t given = 0;
  int64_t random = 0;
  bool only_adapters = true;
  for (const auto& [name, value] : graph.sources) {
    const Node& node = graph.producer(value);
    if (!is_trainable(node)) continue;
    only_adapters &= name.ends_with(".lora_a") || name.ends_with(".lora_b");
    (graph.arrays.contains(name) || graph.files.contains(name) ? given : random) +=
        element_count(graph.type(value).shape);
  }
  if (only_adapters) return kAdapters;
  return given > random && looks_trained(graph, given) ? kPretrained : kFromScratch;
}

DefaultRate default_rate(const ModelJob& job) {
  if (job.lora) return kAdapters;
  if (const auto* loss = std::get_if<Tensor>(&job.model))
    return default_rate(*TensorAccess::ir(*loss));
  return job.source && !job.source->weights.empty() ? kPretrained : kFromScratch;
}

}  // namespace

void choose_optimizer(const JobFlags& flags, ModelJob& job) {
  const DefaultRate usual = default_rate(job);
  if (!flags.lr)
    job.why_this_rate = fmt::format("the default for {}", usual.what);
  else if (!flags.given.contains("--lr"))
    job.why_this_rate = "the checkpoint's";
  // A stored optimizer keeps its groups, or its lack of them, unless a flag says otherwise.
  job.spares_gains_and_biases = !flags.decay_all.value_or(flags.stored_optimizer.has_value());
  optim::Optimizer& optimizer = job.options.optimizer.emplace(
      flags.stored_optimizer.value_or(optim::AdamW{.betas = {0.9, 0.95}}));
  optimizer.lr.peak = flags.lr.value_or(usual.rate);
  optimizer.lr.decay = flags.decay;
  optimizer.lr.warmup_steps = flags.warmup_steps;
  if (optimizer.settings.contains("weight_decay"))
    optimizer.settings["weight_decay"] = flags.weight_decay;
  if (flags.decay_all) optimizer.groups.clear();
  job.options.optimizer_dtype = flags.optimizer_dtype;
  set_steps(job, job.steps);
}

void set_steps(ModelJob& job, int64_t steps) {
  job.steps = steps;
  lr::Schedule& rate = job.options.optimizer.value().lr;
  if (rate.decay == lr::Schedule::Decay::kNone) return;
  if (rate.warmup_steps >= steps) {
    throw ValueError(
        fmt::format("--warmup-steps {} leaves none of the {} steps for the learning rate's decay",
                    rate.warmup_steps, steps));
  }
  rate.steps = steps;
}

}  // namespace shardwright::internal
