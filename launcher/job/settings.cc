#include "launcher/job/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/op/op.h"
#include "launcher/os/process.h"
#include "parallel/planned.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;
using Decay = lr::Schedule::Decay;

constexpr std::array<std::string_view, 3> kDecayNames = {"constant", "linear", "cosine"};

std::string name_of(Decay decay) { return std::string(kDecayNames.at(static_cast<size_t>(decay))); }

Decay decay_named(const std::string& name) {
  const auto* found = std::ranges::find(kDecayNames, name);
  if (found == kDecayNames.end())
    throw ValueError(fmt::format("the checkpoint has the unknown schedule \"{:.40}\"", name));
  return static_cast<Decay>(found - kDecayNames.begin());
}

// The groups are one setting, as a JSON list with an object for each.
std::string text_of(const std::vector<optim::Group>& groups) {
  Json list = Json::array();
  for (const optim::Group& group : groups) {
    Json& entry = list.emplace_back(Json{{"params", group.params}});
    if (const auto& rate = group.lr) {
      entry["lr"] = {{"peak", rate->peak},
                     {"decay", name_of(rate->decay)},
                     {"steps", rate->steps},
                     {"warmup_steps", rate->warmup_steps},
                     {"floor", rate->floor}};
    }
    if (group.betas) entry["betas"] = *group.betas;
    if (group.eps) entry["eps"] = *group.eps;
    if (group.weight_decay) entry["weight_decay"] = *group.weight_decay;
    if (group.momentum) entry["momentum"] = *group.momentum;
  }
  return list.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::vector<optim::Group> groups_in(const std::string& text) try {
  std::vector<optim::Group> groups;
  for (const Json& entry : Json::parse(text)) {
    optim::Group& group = groups.emplace_back(optim::Group{entry.at("params")});
    if (entry.contains("lr")) {
      const Json& rate = entry.at("lr");
      group.lr =
          lr::linear(rate.at("peak"), rate.at("steps"), rate.at("warmup_steps"), rate.at("floor"));
      group.lr->decay = decay_named(rate.at("decay"));
    }
    if (entry.contains("betas")) group.betas = entry.at("betas").get<std::array<double, 2>>();
    if (entry.contains("eps")) group.eps = entry.at("eps").get<double>();
    if (entry.contains("weight_decay")) group.weight_decay = entry.at("weight_decay").get<double>();
    if (entry.contains("momentum")) group.momentum = entry.at("momentum").get<double>();
  }
  return groups;
} catch (const Json::exception& error) {
  throw ValueError(fmt::format("the checkpoint's optimizer has bad groups: {}", error.what()));
}

Attrs settings_of(const optim::Optimizer& optimizer) {
  Attrs settings = std::visit(
      [](const auto& each) {
        Attrs shared = {{"lr", each.lr.peak},
                        {"lr_schedule", name_of(each.lr.decay)},
                        {"warmup_steps", each.lr.warmup_steps},
                        {"weight_decay", each.weight_decay},
                        {"groups", text_of(each.groups)}};
        // A constant rate has no end and no floor.
        if (each.lr.decay != Decay::kNone)
          shared.insert({{"schedule_steps", each.lr.steps}, {"lr_floor", each.lr.floor}});
        return shared;
      },
      optimizer);
  if (const auto* adamw = std::get_if<optim::AdamW>(&optimizer)) {
    settings.insert({{"optimizer", std::string("adamw")},
                     {"beta1", adamw->betas[0]},
                     {"beta2", adamw->betas[1]},
                     {"eps", adamw->eps}});
  } else {
    const auto& sgd = std::get<optim::SGD>(optimizer);
    settings.insert({{"optimizer", std::string("sgd")},
                     {"momentum", sgd.momentum},
                     {"nesterov", sgd.nesterov}});
  }
  return settings;
}

// Checkpoints of version 1 leave some settings unsaid: the optimizer had no groups, so it decayed
// every parameter, and its schedule fell to 0 at the end of the job.
Attrs completed(Attrs settings) {
  if (!settings.contains("optimizer")) return settings;
  settings.try_emplace("groups", text_of({}));
  if (find_setting<std::string>(settings, "lr_schedule") != name_of(Decay::kNone)) {
    settings.try_emplace("schedule_steps", find_setting<int64_t>(settings, "steps").value_or(0));
    settings.try_emplace("lr_floor", 0.0);
  }
  return settings;
}

// Each probability that the graph drops with, as in "0.05,0.1"; or "0".
std::string dropout_in(const Ir& graph) {
  std::set<double> rates;
  for (const Node& node : graph.nodes) {
    const char* name = node.op->name == "Dropout" ? "p" : "dropout_p";
    if (const double p = find_setting<double>(node.attrs, name).value_or(0); p > 0) rates.insert(p);
  }
  return rates.empty() ? "0" : fmt::to_string(fmt::join(rates, ","));
}

std::optional<std::string> difference(const Attrs& stored, const Attrs& ours,
                                      const std::string& name) {
  if (!stored.contains(name) || !ours.contains(name) || stored.at(name) == ours.at(name))
    return std::nullopt;
  return fmt::format("it has {}, and this job has {}", describe(Attrs{{name, stored.at(name)}}),
                     describe(Attrs{{name, ours.at(name)}}));
}

void require_same_run(const RunState& stored, const RunState& ours) {
  const auto refuse = [](std::string_view kind, const std::string& why) {
    throw ValueError(fmt::format(
        "the checkpoint is of {}: {}. To train its weights in a new run, give that run another "
        "--out, and --init-from this one.",
        kind, why));
  };
  for (const auto& [name, value] : ours.model) {
    // The model's folder may have moved, and the sequence length has its own message.
    if (name == kProvenance || name == "seq") continue;
    if (const auto why = difference(stored.model, ours.model, name)) refuse("another model", *why);
  }
  // A script that feeds its own steps keeps its own place in the data, so the rest are warnings.
  if (!is_from_command(stored) && stored.data.empty()) return;
  if (const auto why = difference(stored.settings, ours.settings, "global_batch"))
    refuse("another batch size, so its place in the data would be lost", *why);
  for (const auto part : {&RunState::model, &RunState::settings}) {
    if (const auto why = difference(stored.*part, ours.*part, "seq"))
      refuse("another sequence length, so its place in the data would be lost", *why);
  }
  // The command records the seed of its samples, and a program that of its graph.
  if (stored.seed != ours.seed && !stored.settings.empty() &&
      is_from_command(stored) == is_from_command(ours)) {
    const bool is_flag = is_from_command(ours);
    refuse(is_flag ? "another order of samples" : "other random numbers",
           fmt::format("it has {} {}, and this job has {}", is_flag ? "--seed" : "the seed",
                       stored.seed, ours.seed));
  }
}

}  // namespace

bool is_from_command(const RunState& state) { return state.model.contains("family"); }

RunState initial_state(const Plan& plan) {
  const Ir& graph = *PlanAccess::get(plan).graph;
  const PlanOptions& options = plan.options();
  RunState state;
  state.seed = graph.seed;
  if (!graph.provenance.empty()) {
    state.model[kProvenance] = graph.provenance;
    if (const Json record = Json::parse(graph.provenance); record.contains("lora"))
      state.model["lora_alpha"] = record.at("lora").at("alpha").get<double>();
  }
  if (!options.optimizer) return state;
  const auto [batch, seq] = batch_and_seq(graph);
  state.settings = settings_of(*options.optimizer);
  state.settings.insert({{"clip_norm", options.clip_norm},
                         {"precision", to_string(options.precision)},
                         {"global_batch", batch},
                         {"seq", seq},
                         {"dropout", dropout_in(graph)},
                         {"graph_seed", std::to_string(graph.seed)}});
  return state;
}

void check_settings(const RunState& stored, const RunState& ours) {
  require_same_run(stored, ours);
  if (stored.seed != ours.seed && !is_from_command(stored) && !is_from_command(ours)) {
    warn(fmt::format(
        "the graph's seed has changed since the checkpoint: it has {}, and this job has {}",
        stored.seed, ours.seed));
  }
  const Attrs before = completed(stored.settings);
  for (const auto& [name, value] : ours.settings) {
    // The job's end changes a step only through the schedule, which has its own length.
    if (name == "steps" || name.starts_with(kUncomparedPrefix)) continue;
    const std::optional<std::string> why = difference(before, ours.settings, name);
    if (!why) continue;
    const char* effect =
        name != "schedule_steps" ? ""
        : find_setting<int64_t>(before, name) < find_setting<int64_t>(ours.settings, name)
            ? ". The learning rate's schedule is stretched, so the rate jumps up"
            : ". The learning rate's schedule is shortened, so the rate drops";
    warn(fmt::format("a setting has changed since the checkpoint: {}{}", *why, effect));
  }
}

std::optional<optim::Optimizer> stored_optimizer(const Attrs& settings) {
  const std::optional<std::string> kind = find_setting<std::string>(settings, "optimizer");
  if (!kind) return std::nullopt;
  const Attrs all = completed(settings);
  const auto real = [&](const char* name) { return find_setting<double>(all, name).value_or(0); };
  const auto whole = [&](const char* name) { return find_setting<int64_t>(all, name).value_or(0); };
  const auto text = [&](const char* name) {
    return find_setting<std::string>(all, name).value_or("");
  };
  lr::Schedule rate =
      lr::linear(real("lr"), whole("schedule_steps"), whole("warmup_steps"), real("lr_floor"));
  rate.decay = decay_named(text("lr_schedule"));
  const std::vector<optim::Group> groups = groups_in(text("groups"));
  if (kind == "adamw")
    return optim::AdamW{
        rate, {real("beta1"), real("beta2")}, real("eps"), real("weight_decay"), groups};
  if (kind == "sgd") {
    return optim::SGD{rate, real("momentum"), real("weight_decay"), groups,
                      find_setting<bool>(all, "nesterov").value_or(false)};
  }
  throw ValueError(fmt::format("the checkpoint has the unknown optimizer \"{:.40}\"", *kind));
}

}  // namespace shardwright::internal
