#include "models/weight_decay.h"

#include <algorithm>
#include <set>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

struct ParameterUses {
  bool as_weight = false;
  bool in_norm = false;
};

// How each value is used, directly or through views of it.
std::vector<ParameterUses> uses_in(const Ir& graph) {
  std::vector<ParameterUses> uses(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Op& op = *node->op;
    const bool is_view = op.is(kCasts) || (op.is(kFree) && op.is(kSameElements));
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const ParameterUses onward = i == 0 && is_view ? uses[node->outputs[0]] : ParameterUses();
      ParameterUses& use = uses[node->inputs[i]];
      use.as_weight |= onward.as_weight || (i < 2 && op.is(kTakesWeights));
      use.in_norm |= onward.in_norm || (i > 0 && op.is(kNormalizes));
    }
  }
  return uses;
}

// A shell pattern that matches only this text.
std::string escaped(std::string_view text) {
  std::string pattern;
  for (char c : text) {
    if (c == '*' || c == '?' || c == '[' || c == '\\') pattern += '\\';
    pattern += c;
  }
  return pattern;
}

// A few patterns stand for all the names, so that a deep model has no more groups than a shallow
// one. Each name gets the shortest of its endings, such as "*.bias", that none of `others` has.
std::set<std::string> patterns_for(const std::vector<std::string_view>& names,
                                   const std::vector<std::string_view>& others) {
  std::set<std::string_view> taken;
  for (std::string_view name : others) {
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1))
      taken.insert(name.substr(dot));
  }
  std::set<std::string> patterns;
  for (std::string_view name : names) {
    size_t dot = name.find('.');
    while (dot != name.npos && !taken.contains(name.substr(dot))) {
      const size_t next = name.find('.', dot + 1);
      if (next == name.npos || taken.contains(name.substr(next))) break;
      dot = next;
    }
    const bool has_ending = dot != name.npos && !taken.contains(name.substr(dot));
    patterns.insert(has_ending ? "*" + escaped(name.substr(dot)) : escaped(name));
  }
  return patterns;
}

}  // namespace

std::vector<optim::Group> groups_without_decay(const Ir& graph) {
  const std::vector<ParameterUses> uses = uses_in(graph);
  std::vector<std::string_view> spared;
  std::vector<std::string_view> decayed;
  for (const auto& [name, value] : graph.sources) {
    const Node& node = graph.producer(value);
    if (!is_trainable(node)) continue;
    const bool is_vector =
        std::ranges::count_if(graph.type(value).shape, [](int64_t size) { return size > 1; }) <= 1;
    const bool is_spared = !uses[value].as_weight && (is_vector || uses[value].in_norm);
    (is_spared ? spared : decayed).emplace_back(name);
  }
  std::vector<optim::Group> groups;
  for (const std::string& pattern : patterns_for(spared, decayed))
    groups.push_back({.params = pattern, .weight_decay = 0});
  return groups;
}

}  // namespace shardwright::internal
