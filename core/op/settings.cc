#include "core/op/settings.h"

#include <unordered_map>

#include "core/op/op.h"

namespace shardwright::internal {

const Parameter* find_setting(const Op& op, std::string_view name) {
  static const auto by_op = [] {
    std::unordered_map<const Op*, std::vector<Parameter>> map;
    for (const Op& each : builtin_ops()) map[&each] = parse_parameters(each.settings_text);
    return map;
  }();
  for (const Parameter& setting : by_op.at(&op)) {
    if (setting.target == name || usual_spelling(setting.name) == usual_spelling(name)) {
      return &setting;
    }
  }
  return nullptr;
}

Attrs with_marked_settings(const Op& op, Attrs attrs, const Marks& marks) {
  for (const auto& [name, marked] : marks.attrs) {
    const Parameter* setting = find_setting(op, name);
    if (setting == nullptr) continue;
    const Attr* fallback = setting->fallback ? std::get_if<Attr>(&*setting->fallback) : nullptr;
    if (marked) {
      attrs[setting->target] = *marked;
    } else if (fallback != nullptr) {
      attrs[setting->target] = as_attr(setting->kind, *fallback).value_or(*fallback);
    } else {
      attrs.erase(setting->target);
    }
  }
  return attrs;
}

}  // namespace shardwright::internal
