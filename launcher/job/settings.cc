#include "launcher/job/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/op/op.h"
#include "core/optim/definition.h"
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

Json json_of_setting(const Attr& value) {
  if (const auto* list = std::get_if<std::vector<double>>(&value)) return *list;
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* whole = std::get_if<int64_t>(&value)) return *whole;
  return std::get<double>(value);
}

Attr setting_from_json(const Json& value) {
  if (value.is_array()) return value.get<std::vector<double>>();
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  return value.get<double>();
}

// The groups are one setting, as a JSON list with an object for each.
std::string text_of(const std::vector<optim::Group>& groups) {
  Json list = Json::array();
  for (const optim::Group& group : groups) {
    Json& entry = list.emplace_back(Json{{"params", group.params}});
    if (!group.optimizer.empty()) entry["optimizer"] = group.optimizer;
    if (const auto& rate = group.lr) {
      entry["lr"] = {{"peak", rate->peak},
                     {"decay", name_of(rate->decay)},
                     {"steps", rate->steps},
                     {"warmup_steps", rate->warmup_steps},
                     {"floor", rate->floor}};
    }
    // A resume compares this text, so these keys keep the order that stored checkpoints have.
    const Attrs overrides = overrides_of(group);
    for (const char* name : {"betas", "eps", "weight_decay", "momentum"}) {
      if (overrides.contains(name)) entry[name] = nullptr;
    }
    for (const auto& [name, value] : overrides) entry[name] = json_of_setting(value);
  }
  return list.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::vector<optim::Group> groups_in(const std::string& text) try {
  std::vector<optim::Group> groups;
  for (const Json& entry : Json::parse(text)) {
    optim::Group& group = groups.emplace_back(optim::Group{entry.at("params")});
    for (const auto& [name, value] : entry.items()) {
      if (name == "lr") {
        group.lr = lr::linear(value.at("peak"), value.at("steps"), value.at("warmup_steps"),
                              value.at("floor"));
        group.lr->decay = decay_named(value.at("decay"));
      } else if (name == "optimizer") {
        group.optimizer = value.get<std::string>();
      } else if (name != "params") {
        group.settings[name] = setting_from_json(value);
      }
    }
  }
  return groups;
} catch (const Json::exception& error) {
  throw ValueError(fmt::format("the checkpoint's optimizer has bad groups: {}", error.what()));
}

Attrs settings_of(const optim::Optimizer& optimizer) {
  const lr::Schedule& rate = optimizer.lr;
  Attrs settings = {{"optimizer", optimizer.name},
                    {"lr", rate.peak},
                    {"lr_schedule", name_of(rate.decay)},
                    {"warmup_steps", rate.warmup_steps},
                    {"groups", text_of(optimizer.groups)}};
  // A constant rate has no end and no floor.
  if (rate.decay != Decay::kNone)
    settings.insert({{"schedule_steps", rate.steps}, {"lr_floor", rate.floor}});
  const UpdateRule rule = rule_for(optimizer);
  for (const Hyperparameter& each : rule.definition->hyperparameters) {
    const Attr& value = rule.settings.at(each.name);
    if (each.stored_as.empty()) settings[each.name] = value;
    for (size_t i = 0; i < each.stored_as.size(); ++i)
      settings[each.stored_as[i]] = std::get<std::vector<double>>(value)[i];
  }
  return settings;
}

// An optimizer's hyperparameters, from a checkpoint's settings. One that is absent has its default.
Attrs hyperparameters_in(const Attrs& settings, const OptimizerDefinition& definition) {
  Attrs found;
  for (const Hyperparameter& each : definition.hyperparameters) {
    Attr& value = found[each.name] =
        settings.contains(each.name) ? settings.at(each.name) : each.default_value;
    auto* list = std::get_if<std::vector<double>>(&value);
    for (size_t i = 0; list != nullptr && i < std::min(list->size(), each.stored_as.size()); ++i)
      (*list)[i] = find_setting<double>(settings, each.stored_as[i]).value_or((*list)[i]);
  }
  return found;
}

// Checkpoints of version 1 leave some settings unsaid: the optimizer had no groups, so it decayed
// every parameter, its state was not narrowed, and its schedule fell to 0 at the end of the job.
Attrs completed(Attrs settings) {
  if (!settings.contains("optimizer")) return settings;
  settings.try_emplace("groups", text_of({}));
  settings.try_emplace("optimizer_dtype", "fp32");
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
    const char* name = node.op->is(kDropsOut) ? "p" : "dropout_p";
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
  const std::string state_type = options.optimizer_dtype == DType::kBFloat16 ? "bf16" : "fp32";
  state.settings.insert({{"clip_norm", options.clip_norm},
                         {"optimizer_dtype", state_type},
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
  for (const OptimizerDefinition* each : all_optimizers()) {
    if (each->name == *kind)
      return optim::Optimizer(*kind, rate, hyperparameters_in(all, *each),
                              groups_in(text("groups")));
  }
  throw ValueError(fmt::format("the checkpoint has the unknown optimizer \"{:.40}\"", *kind));
}

}  // namespace shardwright::internal
