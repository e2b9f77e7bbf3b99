#include "models/lora.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "core/base/random.h"
#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/ops/ops.h"
#include "models/hf/names.h"

namespace shardwright {
namespace {

using internal::Ir;
using internal::Marks;
using internal::Node;
using internal::TensorAccess;
using internal::WeightLayout;

constexpr int64_t kMaxRank = 4096;
constexpr std::string_view kAllLinear = "all-linear";

std::string stem_of(const std::string& name) {
  constexpr std::string_view kEnd = ".weight";
  return name.ends_with(kEnd) ? name.substr(0, name.size() - kEnd.size()) : name;
}

bool matches(const std::string& pattern, const std::string& name) {
  return std::ranges::any_of(std::array{name, stem_of(name)}, [&](const std::string& each) {
    return fnmatch(pattern.c_str(), each.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), each.c_str(), 0) == 0;
  });
}

enum class WeightUse : uint8_t {
  kMatmul,            // x W
  kTransposedMatmul,  // x W', of a weight stored as [outputs, inputs]
  kLookup,            // W[ids]
  kOther,
};

WeightUse use_of(const Node& node, int weight) {
  if (node.inputs.size() < 2 || node.inputs[0] == node.inputs[1]) return WeightUse::kOther;
  if (node.op->is(internal::IndexedAccess::kGatherSlices) && !node.op->is(internal::kWrapsIds) &&
      node.inputs[0] == weight)
    return internal::attr<int64_t>(node.attrs, "axis") == 0 ? WeightUse::kLookup
                                                            : WeightUse::kOther;
  if (node.inputs[1] != weight) return WeightUse::kOther;
  const WeightLayout layout = weight_layout_of(node);
  if (layout == WeightLayout::kNone) return WeightUse::kOther;
  return layout == WeightLayout::kOutputsByInputs ? WeightUse::kTransposedMatmul
                                                  : WeightUse::kMatmul;
}

// What can have an adapter: the nodes that use one weight in one way.
struct AdapterSite {
  std::string name;  // The weight's, or for the matmul with a tied table, that node's.
  WeightUse use;
  std::vector<int> nodes;
  bool is_linear;  // Whether "all-linear" names it.
};

std::vector<AdapterSite> sites_in(const Ir& graph) {
  const std::vector<std::vector<int>> uses = readers(graph);
  std::vector<AdapterSite> sites;
  for (const Node& node : graph.nodes) {
    const int weight = node.outputs[0];
    if (!is_trainable(node) || graph.type(weight).shape.size() != 2) continue;
    std::map<WeightUse, std::vector<int>> readers_by_use;
    for (const int n : uses[weight]) readers_by_use[use_of(graph.nodes[n], weight)].push_back(n);
    if (readers_by_use.contains(WeightUse::kOther) ||
        (readers_by_use.contains(WeightUse::kMatmul) &&
         readers_by_use.contains(WeightUse::kTransposedMatmul)))
      continue;
    const bool is_table = readers_by_use.contains(WeightUse::kLookup);
    for (const auto& [use, nodes] : readers_by_use) {
      const bool is_tied = is_table && use != WeightUse::kLookup;
      sites.push_back({is_tied ? name_of(graph.nodes[nodes[0]]) + ".weight" : node.origin.name, use,
                       nodes, !is_table});
    }
  }
  return sites;
}

// `other_name` gives a second name by which a target may know a weight.
std::vector<AdapterSite> choose(std::vector<AdapterSite> sites, std::vector<std::string> targets,
                                const std::function<std::string(const std::string&)>& other_name) {
  if (targets.empty()) targets.emplace_back(kAllLinear);
  const auto names = [&](const std::string& target, const AdapterSite& site) {
    if (target == kAllLinear) return site.is_linear;
    return matches(target, site.name) || matches(target, other_name(site.name));
  };
  for (const std::string& target : targets) {
    if (std::ranges::any_of(sites, [&](const AdapterSite& site) { return names(target, site); }))
      continue;
    if (sites.empty() || target == kAllLinear)
      throw ValueError(
          "LoRA needs a trainable matrix that is used only as the right side of matmuls");
    const auto linear = std::ranges::find_if(sites, &AdapterSite::is_linear);
    throw ValueError(fmt::format(
        "the LoRA target \"{:.80}\" matches no weight that can have an adapter, such as \"{}\"",
        target, stem_of(other_name((linear == sites.end() ? sites[0] : *linear).name))));
  }
  std::erase_if(sites, [&](const AdapterSite& site) {
    return std::ranges::none_of(targets, [&](const auto& target) { return names(target, site); });
  });
  return sites;
}

class Adapter {
 public:
  Adapter(const std::shared_ptr<Ir>& graph, const Lora& lora,
          const std::vector<AdapterSite>& chosen)
      : from_(*graph), lora_(lora), map_(from_.values.size()) {
    for (const AdapterSite& site : chosen) {
      for (const int node : site.nodes) chosen_.emplace(node, site);
    }
    if (lora.rank < 1 || lora.rank > kMaxRank)
      throw ValueError(fmt::format("LoRA's rank is from 1 to {}, not {}", kMaxRank, lora.rank));
    if (!std::isfinite(lora.alpha) || lora.alpha < 0 || !(lora.dropout >= 0 && lora.dropout < 1))
      throw ValueError("LoRA's alpha is 0 or more, and its dropout is from 0 to below 1");
    lora_.alpha = lora.alpha_or_default();
  }

  // `resolved` is the graph with its final attributes.
  std::vector<Tensor> run(const Ir& resolved, const std::vector<Tensor>& tensors) {
    to_->seed = from_.seed;
    to_->arrays = from_.arrays;
    to_->files = from_.files;
    to_->stored_types = from_.stored_types;
    to_->layers = from_.layers;
    to_->provenance = provenance();
    to_->parallel = from_.parallel;
    to_->devices = from_.devices;
    for (int n = 0; n < std::ssize(resolved.nodes); ++n) {
      const Node& node = resolved.nodes[n];
      copy(node);
      if (const auto site = chosen_.find(n); site != chosen_.end())
        map_[node.outputs[0]] = TensorAccess::value(adapted(node, site->second));
    }
    for (int value : from_.saved_outputs) to_->saved_outputs.push_back(map_[value]);
    to_->layer = -1;
    std::vector<int> values = internal::values_of(tensors);
    for (int& value : values) value = map_[value];
    return internal::tensors_of(to_, values);
  }

 private:
  std::string provenance() const {
    if (from_.provenance.empty()) return "";
    nlohmann::json record = nlohmann::json::parse(from_.provenance);
    record["lora"] = {{"rank", lora_.rank}, {"alpha", lora_.alpha}, {"dropout", lora_.dropout}};
    return record.dump();
  }

  void copy(const Node& old) {
    Node node = old;
    for (int& input : node.inputs) input = map_[input];
    if (node.stand_in >= 0) node.stand_in = map_[node.stand_in.value_or(0)];
    if (is_parameter(node)) node.attrs["trainable"] = false;
    to_->layer = old.layer;
    const std::vector<int> outputs = to_->append(std::move(node), from_.types(old.outputs));
    for (size_t k = 0; k < outputs.size(); ++k) map_[old.outputs[k]] = outputs[k];
  }

  // As in `peft`, one of the two starts at zero, and the other as a layer of its kind would.
  std::pair<Tensor, Tensor> make_factors(const Node& user, const AdapterSite& site) const {
    const Graph graph = internal::GraphAccess::make(to_);
    const bool looks_up = site.use == WeightUse::kLookup;
    const internal::TensorType& type = from_.type(user.inputs[looks_up ? 0 : 1]);
    const bool transposed = site.use == WeightUse::kTransposedMatmul;
    const int64_t inputs = type.shape[transposed ? 1 : 0];
    const int64_t outputs = type.shape[transposed ? 0 : 1];
    const double bound = 1 / std::sqrt(static_cast<double>(inputs));
    const std::string stem = stem_of(site.name);
    return {graph.parameter(stem + ".lora_a", {inputs, lora_.rank}, type.dtype,
                            looks_up ? init::zeros() : init::uniform(-bound, bound)),
            graph.parameter(stem + ".lora_b", {lora_.rank, outputs}, type.dtype,
                            looks_up ? init::normal(1) : init::zeros())};
  }

  Tensor adapted(const Node& user, const AdapterSite& site) {
    if (!factors_.contains(site.name)) factors_[site.name] = make_factors(user, site);
    const auto& [a, b] = factors_.at(site.name);
    const auto part = [&](const char* name, const Tensor& y) {
      place_beside(user, name, to_->nodes.back());
      return y;
    };
    const auto input = [&](int number) {
      return TensorAccess::make(to_, map_[user.inputs[number]]);
    };
    Tensor x;
    if (site.use == WeightUse::kLookup) {
      x = part("a", internal::PrimitiveAccess::make("Gather", user.attrs)(a, input(1)));
    } else {
      x = lora_.dropout > 0 ? part("dropout", ops::dropout(input(0), lora_.dropout)) : input(0);
      x = part("a", ops::matmul(x, a));
    }
    x = part("scale", x * (lora_.alpha / static_cast<double>(lora_.rank)));
    x = part("b", ops::matmul(x, b));
    return part("sum", TensorAccess::make(to_, map_[user.outputs[0]]) + x);
  }

  // Its key must be no copied node's, and those were numbered by their old places.
  void place_beside(const Node& user, const char* name, Node& node) const {
    node.origin.name = fmt::format("{}_lora_{}", name_of(user), name);
    node.origin.location = user.origin.location;
    node.origin.key = internal::random_key(user.origin.key, name);
    if (!user.marks) return;
    node.marks = std::make_shared<Marks>(
        Marks{.stage = user.marks->stage, .recompute = user.marks->recompute});
  }

  const Ir& from_;
  Lora lora_;
  std::map<int, AdapterSite> chosen_;  // By the node that uses the weight.
  std::vector<int> map_;
  std::shared_ptr<Ir> to_ = std::make_shared<Ir>();
  std::map<std::string, std::pair<Tensor, Tensor>> factors_;
};

}  // namespace

std::vector<Tensor> add_lora(const std::vector<Tensor>& tensors, const Lora& lora) {
  if (tensors.empty()) throw ValueError("LoRA needs at least one tensor");
  const std::shared_ptr<Ir>& graph = TensorAccess::ir(tensors[0]);
  for (const Tensor& tensor : tensors) {
    if (TensorAccess::ir(tensor) != graph)
      throw ValueError("the tensors belong to different graphs");
  }
  const std::shared_ptr<Ir> resolved = internal::resolve_marks(graph);
  return Adapter(graph, lora, choose(sites_in(*resolved), lora.targets, stem_of))
      .run(*resolved, tensors);
}

models::LanguageModel add_lora(const models::LanguageModel& model, const Lora& lora) {
  const std::shared_ptr<Ir>& graph = internal::GraphAccess::ir(model.graph);
  const std::shared_ptr<Ir> resolved = internal::resolve_marks(graph);
  std::vector<AdapterSite> sites = sites_in(*resolved);
  // Whether a GPT-2 looks its positions up depends on the sequence, which a new run may change.
  std::erase_if(sites, [](const AdapterSite& site) { return site.name == "positions.weight"; });
  for (AdapterSite& site : sites) site.is_linear &= site.name != "head.weight";
  std::vector<std::string> targets = lora.targets;
  if (targets.empty()) targets.emplace_back(kAllLinear);
  if (model.config.has_added_tokens) targets.insert(targets.end(), {"embed", "head"});
  const auto their_name = [&](const std::string& name) {
    const models::Family family = model.config.family;
    return model.config.experts > 0
               ? name
               : internal::hf::key_of(family, internal::hf::usual_prefix(family), name).name;
  };
  const std::vector<Tensor> made = Adapter(graph, lora, choose(sites, targets, their_name))
                                       .run(*resolved, {model.logits, model.loss});
  return {model.config, Graph::of(made[0]), made[0], made[1]};
}

}  // namespace shardwright
