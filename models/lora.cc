#include "models/lora.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/marks.h"
#include "core/op.h"
#include "core/ops.h"
#include "core/random.h"
#include "models/hf/names.h"

namespace shardwright {
namespace {

using internal::Ir;
using internal::Marks;
using internal::Node;
using internal::TensorAccess;

constexpr int64_t kMaxRank = 4096;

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

// Whether a product reads its weight as [outputs, inputs]; none for any other use of `weight`.
std::optional<bool> is_transposed(const Node& node, int weight) {
  if (node.inputs.size() < 2 || node.inputs[1] != weight || node.inputs[0] == weight)
    return std::nullopt;
  if (node.op->name == "Dense") return true;
  if (node.op->name != "MatMul" || internal::attr<bool>(node.attrs, "transpose_a"))
    return std::nullopt;
  return internal::attr<bool>(node.attrs, "transpose_b");
}

// The names of the weights that can have an adapter.
std::vector<std::string> candidates_in(const Ir& graph) {
  const std::vector<std::vector<int>> uses = readers(graph);
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    const int weight = node.outputs[0];
    if (node.op->name != "Parameter" || !internal::attr<bool>(node.attrs, "trainable") ||
        graph.type(weight).shape.size() != 2 || uses[weight].empty())
      continue;
    const std::optional<bool> way = is_transposed(graph.nodes[uses[weight][0]], weight);
    const auto is_alike = [&](int n) { return is_transposed(graph.nodes[n], weight) == way; };
    if (way && std::ranges::all_of(uses[weight], is_alike)) names.push_back(node.origin.name);
  }
  return names;
}

// `other_name` gives a second name by which a target may know a weight.
std::set<std::string> choose(const std::vector<std::string>& candidates,
                             const std::vector<std::string>& targets,
                             const std::function<std::string(const std::string&)>& other_name) {
  if (candidates.empty())
    throw ValueError(
        "LoRA needs a trainable matrix that is used only as the right side of products");
  std::set<std::string> chosen;
  if (targets.empty()) chosen.insert(candidates.begin(), candidates.end());
  for (const std::string& target : targets) {
    bool found = false;
    for (const std::string& name : candidates) {
      if (!matches(target, name) && !matches(target, other_name(name))) continue;
      chosen.insert(name);
      found = true;
    }
    if (found) continue;
    throw ValueError(fmt::format(
        "the LoRA target \"{:.80}\" matches no weight that can have an adapter, such as \"{}\"",
        target, stem_of(candidates[0])));
  }
  return chosen;
}

class Adapter {
 public:
  Adapter(const std::shared_ptr<Ir>& graph, const Lora& lora, std::set<std::string> chosen)
      : from_(*graph), lora_(lora), chosen_(std::move(chosen)), map_(from_.values.size()) {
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
    to_->layers = from_.layers;
    to_->provenance = provenance();
    for (const Node& node : resolved.nodes) add(node);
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

  void add(const Node& old) {
    Node node = old;
    for (int& input : node.inputs) input = map_[input];
    if (node.stand_in >= 0) node.stand_in = map_[node.stand_in.value_or(0)];
    if (node.op->name == "Parameter") node.attrs["trainable"] = false;
    to_->layer = old.layer;
    const std::vector<int> outputs = to_->append(std::move(node), from_.types(old.outputs));
    for (size_t k = 0; k < outputs.size(); ++k) map_[old.outputs[k]] = outputs[k];
    if (old.inputs.size() < 2) return;
    const Node& weight = from_.producer(old.inputs[1]);
    if (is_variable(weight) && chosen_.contains(weight.origin.name))
      map_[old.outputs[0]] = TensorAccess::value(adapted(old, weight));
  }

  Tensor adapted(const Node& product, const Node& weight) {
    const Graph graph = internal::GraphAccess::make(to_);
    const internal::TensorType& type = from_.type(weight.outputs[0]);
    const bool transposed = is_transposed(product, weight.outputs[0]).value_or(false);
    const int64_t inputs = type.shape[transposed ? 1 : 0];
    const double bound = 1 / std::sqrt(static_cast<double>(inputs));
    auto& [a, b] = factors_[weight.origin.name];
    if (!a) {
      const std::string stem = stem_of(weight.origin.name);
      a = graph.parameter(stem + ".lora_a", {inputs, lora_.rank}, type.dtype,
                          init::uniform(-bound, bound));
      b = graph.parameter(stem + ".lora_b", {lora_.rank, type.shape[transposed ? 0 : 1]},
                          type.dtype, init::zeros());
    }
    const auto part = [&](const char* name, const Tensor& y) {
      place_beside(product, name, to_->nodes.back());
      return y;
    };
    Tensor x = TensorAccess::make(to_, map_[product.inputs[0]]);
    if (lora_.dropout > 0) x = part("dropout", ops::dropout(x, lora_.dropout));
    x = part("a", ops::matmul(x, a));
    x = part("scale", x * (lora_.alpha / static_cast<double>(lora_.rank)));
    x = part("b", ops::matmul(x, b));
    return part("sum", TensorAccess::make(to_, map_[product.outputs[0]]) + x);
  }

  // Its key must be no copied node's, and those were numbered by their old places.
  void place_beside(const Node& product, const char* name, Node& node) const {
    node.origin.name = fmt::format("{}_lora_{}", name_of(product), name);
    node.origin.location = product.origin.location;
    node.origin.key = internal::random_key(product.origin.key, name);
    if (!product.marks) return;
    node.marks = std::make_shared<Marks>(
        Marks{.stage = product.marks->stage, .recompute = product.marks->recompute});
  }

  const Ir& from_;
  Lora lora_;
  std::set<std::string> chosen_;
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
  return Adapter(graph, lora, choose(candidates_in(*resolved), lora.targets, stem_of))
      .run(*resolved, tensors);
}

models::LanguageModel add_lora(const models::LanguageModel& model, const Lora& lora) {
  const std::shared_ptr<Ir>& graph = internal::GraphAccess::ir(model.graph);
  const std::shared_ptr<Ir> resolved = internal::resolve_marks(graph);
  std::vector<std::string> candidates = candidates_in(*resolved);
  std::erase(candidates, "head.weight");
  const auto their_name = [&](const std::string& name) {
    return model.config.experts > 0 ? name
                                    : internal::hf::key_of(model.config.family, "", name).name;
  };
  const std::vector<Tensor> made =
      Adapter(graph, lora, choose(candidates, lora.targets, their_name))
          .run(*resolved, {model.logits, model.loss});
  return {model.config, Graph::of(made[0]), made[0], made[1]};
}

}  // namespace shardwright
