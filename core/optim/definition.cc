#include "core/optim/definition.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

struct OptimizerTable {
  OptimizerTable() {
    for (OptimizerDefinition& each : builtin_optimizers()) entries.push_back(std::move(each));
  }

  std::mutex mutex;
  std::list<OptimizerDefinition> entries;  // A list, so that references to them stay valid.
};

OptimizerTable& optimizer_table() {
  static OptimizerTable table;
  return table;
}

std::string kind_of_setting(const Attr& value) {
  if (const auto* list = std::get_if<std::vector<double>>(&value))
    return fmt::format("a list of {} floats", list->size());
  if (std::holds_alternative<bool>(value)) return "a bool";
  if (std::holds_alternative<int64_t>(value)) return "an integer";
  return std::holds_alternative<double>(value) ? "a float" : "a value of another type";
}

void check_setting(const Hyperparameter& declared, const Attr& value) {
  const std::string wanted = kind_of_setting(declared.default_value);
  if (const std::string given = kind_of_setting(value); given != wanted)
    throw ValueError(fmt::format("{} must be {}, not {}", declared.name, wanted, given));
  if (const auto* list = std::get_if<std::vector<double>>(&value)) {
    for (const double each : *list)
      check_non_negative("each of " + declared.name, each, declared.below);
  } else if (const auto* real = std::get_if<double>(&value)) {
    check_non_negative(declared.name, *real, declared.below);
  } else if (const auto* whole = std::get_if<int64_t>(&value)) {
    check_non_negative(declared.name, static_cast<double>(*whole), declared.below);
  }
}

UpdateRule with_overrides(UpdateRule rule, const Attrs& overrides) {
  const std::vector<Hyperparameter>& all = rule.definition->hyperparameters;
  for (const auto& [name, value] : overrides) {
    const auto declared = std::ranges::find(all, name, &Hyperparameter::name);
    if (declared == all.end()) {
      std::vector<std::string_view> names = {"lr"};
      for (const Hyperparameter& each : all) names.push_back(each.name);
      throw ValueError(fmt::format("{} has no {}. Its settings are {}", rule.definition->title,
                                   name, fmt::join(names, ", ")));
    }
    check_setting(*declared, value);
    rule.settings[name] = value;
  }
  return rule;
}

UpdateRule rule_from_defaults(std::string_view name, const Attrs& overrides) {
  UpdateRule rule{&optimizer_named(name), {}};
  for (const Hyperparameter& each : rule.definition->hyperparameters)
    rule.settings[each.name] = each.default_value;
  rule = with_overrides(std::move(rule), overrides);
  if (rule.definition->check) rule.definition->check(rule.settings);
  return rule;
}

}  // namespace

void register_optimizer(OptimizerDefinition definition) {
  OptimizerTable& table = optimizer_table();
  const std::scoped_lock lock(table.mutex);
  if (std::ranges::count(table.entries, definition.name, &OptimizerDefinition::name) > 0)
    throw ValueError(fmt::format("there already is an optimizer \"{}\"", definition.name));
  table.entries.push_back(std::move(definition));
}

std::vector<const OptimizerDefinition*> all_optimizers() {
  OptimizerTable& table = optimizer_table();
  const std::scoped_lock lock(table.mutex);
  std::vector<const OptimizerDefinition*> all;
  for (const OptimizerDefinition& each : table.entries) all.push_back(&each);
  return all;
}

const OptimizerDefinition& optimizer_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const OptimizerDefinition* each : all_optimizers()) {
    if (each->name == name) return *each;
    names.push_back(each->name);
  }
  throw ValueError(fmt::format("unknown optimizer \"{:.40}\". The optimizers are {}", name,
                               fmt::join(names, ", ")));
}

bool has_state_suffix(std::string_view name) {
  const size_t colon = name.rfind(':');
  if (colon == std::string_view::npos) return false;
  return std::ranges::any_of(all_optimizers(), [&](const OptimizerDefinition* each) {
    return std::ranges::count(each->state, name.substr(colon + 1), &StateTensor::name) > 0;
  });
}

Attrs overrides_of(const optim::Group& group) {
  Attrs overrides = group.settings;
  if (group.betas) overrides["betas"] = std::vector(group.betas->begin(), group.betas->end());
  if (group.eps) overrides["eps"] = *group.eps;
  if (group.weight_decay) overrides["weight_decay"] = *group.weight_decay;
  if (group.momentum) overrides["momentum"] = *group.momentum;
  return overrides;
}

std::vector<std::string> UpdateRule::state_names() const {
  std::vector<std::string> names;
  for (const StateTensor& each : definition->state) {
    if (!each.is_needed || each.is_needed(settings)) names.push_back(each.name);
  }
  return names;
}

UpdateRule rule_for(const optim::Optimizer& optimizer) {
  return rule_from_defaults(optimizer.name, optimizer.settings);
}

UpdateRule rule_for(const optim::Optimizer& optimizer, const optim::Group& group) {
  return group.optimizer.empty() ? with_overrides(rule_for(optimizer), overrides_of(group))
                                 : rule_from_defaults(group.optimizer, overrides_of(group));
}

bool matches(const optim::Group& group, const std::string& parameter) {
  return group.params == parameter || fnmatch(group.params.c_str(), parameter.c_str(), 0) == 0;
}

size_t group_of(const optim::Optimizer& optimizer, const std::string& parameter) {
  size_t index = 0;
  while (index < optimizer.groups.size() && !matches(optimizer.groups[index], parameter)) ++index;
  return index;
}

}  // namespace shardwright::internal
