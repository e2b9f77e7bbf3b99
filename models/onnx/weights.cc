#include "models/onnx/weights.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "models/onnx/operators.h"
#include "models/onnx/patterns.h"
#include "models/onnx/roles.h"

namespace shardwright::internal::onnx {
namespace {

using shardwright::onnx::LoadOptions;

constexpr const char* kUnknown =
    "may be weights or buffers. Name the weights in trainable=[...] and the buffers in "
    "frozen=[...]";
constexpr const char* kComputed =
    "were computed by the exporter from tensors that it left out, as when it folds a batch norm "
    "into a convolution. Name them in trainable=[...] to train them as they are stored, or in "
    "frozen=[...]";
constexpr const char* kSinusoids =
    "are tables of sines and cosines, which a module usually keeps fixed. Name them in "
    "frozen=[...], or in trainable=[...] if it trained them";
constexpr const char* kEqual =
    "hold equal values, and may be one weight or several. Name them in tied=[...] or untied=[...]";
constexpr const char* kShared =
    "are read by several nodes, and may be equal tensors that were merged. Name them in tied=[...] "
    "to train each as one, or in untied=[...] to give each node its own";
constexpr const char* kLost =
    "are parameters of the module that the exporter left out. Name them in frozen=[...] to train "
    "without them";
constexpr const char* kWritten =
    "are buffers that the module wrote in each step, and the file does not. Name them in "
    "frozen=[...] to train with them fixed";
constexpr const char* kIntegers =
    "are weights that are stored as integers, which cannot train. Name them in frozen=[...] to "
    "train the rest";
constexpr const char* kBehindIntegers =
    "lie before arithmetic on quantised integers, which passes no gradient. Name them in "
    "frozen=[...] to train the rest";

std::string quoted(const std::string& name) { return '"' + name + '"'; }

bool is_transpose(const Array& a, const Array& b) {
  if (a.shape().size() != 2 || b.shape() != Shape{a.shape()[1], a.shape()[0]}) return false;
  const int64_t rows = a.shape()[0];
  const int64_t columns = a.shape()[1];
  const int64_t width = size_of(a.dtype());
  for (int64_t i = 0; i < a.size(); ++i) {
    const int64_t j = i % columns * rows + i / columns;
    if (std::memcmp(&a.bytes()[i * width], &b.bytes()[j * width], width) != 0) return false;
  }
  return true;
}

// The module in a node's name from PyTorch, without the numbers that tell its calls apart. So both
// "/up/MatMul" and "/up_1/MatMul" give "/up/".
std::string module_of(const Operation& operation) {
  const std::vector<std::string> parts = absl::StrSplit(operation.name, '/');
  std::string module;
  for (const std::string& part : std::span(parts).first(parts.size() - 1)) {
    const size_t last = part.find_last_not_of("0123456789");
    module += (last != std::string::npos && part[last] == '_' ? part.substr(0, last) : part) + '/';
  }
  return module;
}

class WeightFinder {
 public:
  WeightFinder(File& file, const LoadOptions& options)
      : file_(file),
        frozen_(options.frozen),
        trainable_(options.trainable),
        tied_(options.tied),
        untied_(options.untied),
        record_(restore_torch_export(file)) {}

  Weights run() {
    if (!record_) split_identities();
    split_shared();
    const Roles roles(file_, record_);
    std::vector<std::string> candidates;
    for (const auto& [name, stored] : file_.graph.initializers) {
      arrays_[name] = stored.array.get();
      if (classify(name, stored, roles)) candidates.push_back(name);
    }
    find_ties(std::move(candidates), roles);
    for (const std::string& name : record_ ? record_->lost : Names()) {
      if (!frozen_.match(name)) weights_.doubts.push_back({kLost, {}, quoted(name)});
    }
    for (const Patterns* patterns : {&frozen_, &trainable_})
      patterns->require_all_used("initialiser");
    for (const Patterns* patterns : {&tied_, &untied_})
      patterns->require_all_used("initialiser that may or may not be tied");
    return std::move(weights_);
  }

 private:
  static bool is_variable(const Stored& stored) {
    return stored.array && is_float(stored.array->dtype()) && stored.array->size() > 0;
  }

  // PyTorch's older exporter keeps one of several equal tensors, and gives the others through
  // Identity nodes. Any such node that is the module's own has a name that begins with a slash.
  void split_identities() {
    const Roles roles(file_, record_);
    std::vector<Copy> copies;
    for (const auto& [name, stored] : file_.graph.initializers) {
      if (!is_variable(stored) || (!file_.is_from_pytorch && roles.readers_of(name).size() < 2))
        continue;
      for (const auto& [reader, slot] : roles.readers_of(name)) {
        const std::vector<Operation>& all = file_.graph.operations;
        const bool is_outermost =
            std::less_equal()(all.data(), reader) && std::less()(reader, all.data() + all.size());
        if (!is_outermost || reader->op != "Identity" || reader->inputs.size() != 1 ||
            reader->outputs.size() != 1 || reader->name.starts_with('/') ||
            roles.readers_of(reader->outputs[0]).empty() ||
            std::ranges::count(file_.graph.outputs, reader->outputs[0]) > 0)
          continue;
        copies.push_back({.name = reader->outputs[0], .source = name});
        from_identities_.insert(reader->outputs[0]);
      }
    }
    add_copies(file_, copies);
  }

  // Optimizers merge equal tensors and leave no trace but several readers. That is suspected where
  // the exporter's record does not explain a reader or, with no record, of a fresh gain or bias.
  void split_shared() {
    std::map<std::string, std::vector<Read>> reads;
    for (size_t n = 0; n < file_.graph.operations.size(); ++n) {
      const Operation& operation = file_.graph.operations[n];
      if (operation.op == "Shape" || operation.name.starts_with('/')) continue;
      for (size_t slot = 0; slot < operation.inputs.size(); ++slot)
        reads[operation.inputs[slot]].push_back({n, slot});
    }
    std::vector<Copy> copies;
    for (const auto& [name, stored] : file_.graph.initializers) {
      if (!is_variable(stored) || reads[name].size() < 2) continue;
      const bool is_suspect = record_ ? record_->read_indirectly.contains(name)
                                      : stored.array->size() > 1 && is_uniform(*stored.array);
      if (!is_suspect) continue;
      const bool is_untied = untied_.match(name);
      if (tied_.match(name)) continue;
      if (!is_untied) weights_.doubts.push_back({kShared, {name}, quoted(name)});
      for (size_t k = 1; is_untied && k < reads[name].size(); ++k) {
        copies.push_back({fmt::format("{}.{}", name, k), name, {reads[name][k]}});
        originals_[copies.back().name] = name;
      }
    }
    add_copies(file_, copies);
  }

  bool is_literal(const std::string& name, const Array& value) const {
    const bool is_recorded = record_ && record_->origins.contains(name);
    if (is_recorded ? !record_->origins.at(name).empty()
                    : !file_.is_from_pytorch || !is_generated_name(name))
      return false;
    // An additive mask hides keys with numbers such as this one, or lower.
    constexpr double kHiding = -1e9;
    for (int64_t i = 0, size = value.size(); i < size; ++i) {
      if (size == 1 || value.get(i) <= kHiding) return true;
    }
    return false;
  }

  // Gives whether the tensor may have been a weight.
  bool classify(const std::string& name, const Stored& stored, const Roles& roles) {
    // A copy for one reader is what its original is.
    const std::string& original = originals_.contains(name) ? originals_.at(name) : name;
    const bool is_frozen = frozen_.match(name) || frozen_.match(original);
    const bool is_trainable = trainable_.match(name) || trainable_.match(original);
    if (!is_variable(stored)) {
      if (stored.array && !is_frozen && roles.is_quantised_weight(name, *stored.array))
        weights_.doubts.push_back({kIntegers, {}, quoted(name)});
      return false;
    }
    const Kind kind = roles.kind_of(original, *stored.array);
    if (kind == Kind::kStatistic) {
      weights_.statistics.insert(name);
      return false;
    }
    if (record_ && record_->written.contains(name) && !is_frozen && !is_trainable)
      weights_.doubts.push_back({kWritten, {}, quoted(name)});
    if (is_trainable || (!is_frozen && kind != Kind::kConstant)) weights_.trainable.insert(name);
    if (!is_trainable && kind == Kind::kConstant && is_literal(name, *stored.array))
      weights_.literals.insert(name);
    if (!is_trainable && (kind == Kind::kUnknown || kind == Kind::kComputed)) {
      weights_.doubts.push_back(
          {kind == Kind::kUnknown ? kUnknown : kComputed, {name}, quoted(name)});
    }
    if (!is_trainable && !is_frozen && kind == Kind::kWeight && is_sinusoidal(*stored.array))
      weights_.doubts.push_back({kSinusoids, {name}, quoted(name)});
    return kind != Kind::kConstant && original == name;
  }

  // Compares each tensor with the earlier ones of its size and its first and last elements, which
  // a transpose keeps. Those that have the module's own names come first, so that ties keep them.
  void find_ties(std::vector<std::string> names, const Roles& roles) {
    std::stable_partition(names.begin(), names.end(), [&](const std::string& name) {
      return record_ ? record_->parameters.contains(name) : !is_generated_name(name);
    });
    std::map<std::string, std::vector<std::string>> alike;
    for (const std::string& name : names) {
      const Array& value = *arrays_.at(name);
      const std::string key = fmt::format("{} {} {} {}", to_string(value.dtype()), value.size(),
                                          value.get(0), value.get(value.size() - 1));
      if (!tie(name, alike[key], roles)) alike[key].push_back(name);
    }
  }

  enum class Evidence : uint8_t { kSeparate, kOpen, kTied };

  // What the file says of two tensors, if their values are equal as they lie or transposed.
  Evidence evidence_of(const std::string& name, const std::string& earlier,
                       const Roles& roles) const {
    if (record_) {
      const Names& origins = record_->origins.at(name);
      return !origins.empty() && origins == record_->origins.at(earlier) ? Evidence::kTied
                                                                         : Evidence::kSeparate;
    }
    const Array& value = *arrays_.at(name);
    if (!file_.is_from_pytorch) {
      const bool is_copy = from_identities_.contains(name) || value != *arrays_.at(earlier);
      return is_copy && !is_uniform(value) ? Evidence::kOpen : Evidence::kSeparate;
    }
    // The exporter has one name for a tied parameter, so two of the module's names are two tensors.
    if (!is_generated_name(name)) return Evidence::kSeparate;
    const std::vector<Roles::Reader>& readers = roles.readers_of(name);
    const std::vector<Roles::Reader>& others = roles.readers_of(earlier);
    if (readers.empty() || others.empty()) return Evidence::kSeparate;
    // A layer that runs twice adds the same bias twice, and a copy of a layer has a copy of it.
    const std::string bias = roles.bias_beside(name);
    const std::string other_bias = roles.bias_beside(earlier);
    if (!is_generated_name(bias) && !is_generated_name(other_bias)) {
      if (bias == other_bias) return Evidence::kTied;
      const Array* first = arrays_.at(bias);
      const Array* second = arrays_.at(other_bias);
      if (first != nullptr && second != nullptr && *first == *second && !is_uniform(*first))
        return Evidence::kSeparate;
    }
    // Different layers begin with the same ones and zeros.
    return is_uniform(value) && module_of(*readers[0].operation) != module_of(*others[0].operation)
               ? Evidence::kSeparate
               : Evidence::kOpen;
  }

  // Gives whether `name` is tied to one of the `earlier` tensors.
  bool tie(const std::string& name, const std::vector<std::string>& earlier, const Roles& roles) {
    const Array& value = *arrays_.at(name);
    std::optional<Tie> best;
    bool is_certain = false;
    for (const std::string& other : earlier) {
      const Evidence evidence = evidence_of(name, other, roles);
      if (evidence == Evidence::kSeparate || (best && evidence == Evidence::kOpen)) continue;
      const bool is_equal = value == *arrays_.at(other);
      if (!is_equal && !is_transpose(value, *arrays_.at(other))) continue;
      best = Tie{other, !is_equal};
      is_certain = evidence == Evidence::kTied;
      if (is_certain) break;
    }
    if (!best) return false;
    const std::string& source = best->source;
    const auto names_either = [&](Patterns& patterns) {
      const bool names_source = patterns.match(source);
      return patterns.match(name) || names_source;
    };
    const bool is_untied = names_either(untied_);
    if (!names_either(tied_) && !is_certain) {
      if (!is_untied)
        weights_.doubts.push_back({kEqual, {name, source}, quoted(name) + " = " + quoted(source)});
      return false;
    }
    // Either name freezes the weight, unless `trainable` has the other.
    if (names_either(trainable_)) {
      weights_.trainable.insert(source);
    } else if (!weights_.trainable.contains(name)) {
      weights_.trainable.erase(source);
    }
    file_.ties[name] = *best;
    return true;
  }

  File& file_;
  Patterns frozen_;
  Patterns trainable_;
  Patterns tied_;
  Patterns untied_;
  std::optional<TorchExport> record_;
  Names from_identities_;
  std::map<std::string, std::string> originals_;  // Of the copies that `untied` asked for.
  std::map<std::string, const Array*> arrays_;
  Weights weights_;
};

// The trainable parameters that a gradient of one of the `values` would reach.
Names parameters_behind(const Ir& ir, const std::vector<int>& values) {
  std::vector<bool> reached(ir.values.size());
  for (const int value : values) reached[value] = true;
  const auto has_gradient = [&](int value) {
    return reached[value] && is_float(ir.type(value).dtype);
  };
  Names names;
  for (auto node = ir.nodes.rbegin(); node != ir.nodes.rend(); ++node) {
    if (node->op->is(kDetached) || std::ranges::none_of(node->outputs, has_gradient)) continue;
    for (const int input : node->inputs) reached[input] = true;
    if (node->op->name == "Parameter" && attr<bool>(node->attrs, "trainable"))
      names.insert(node->origin.name);
  }
  return names;
}

std::string refusal_of(const std::vector<Doubt>& doubts) {
  constexpr size_t kMostShown = 12;
  std::map<std::string, std::vector<std::string>> by_problem;
  for (const Doubt& doubt : doubts) by_problem[doubt.problem].push_back(doubt.shown);
  std::string text =
      "the ONNX file does not say how some of its tensors trained, so training needs more "
      "arguments to `load`:";
  for (const auto& [problem, names] : by_problem) {
    const size_t count = std::min(names.size(), kMostShown);
    text +=
        fmt::format("\n  These {}: {}{}", problem, fmt::join(std::span(names).first(count), ", "),
                    count < names.size() ? fmt::format(" and {} more", names.size() - count) : "");
  }
  return text +
         "\nEach takes shell patterns. PyTorch records the most with torch.onnx.export(..., "
         "optimize=False), and sw.from_torch needs no file.";
}

}  // namespace

Weights find_weights(File& file, const LoadOptions& options) {
  return WeightFinder(file, options).run();
}

void refuse_doubtful_training(Ir& ir, std::vector<int> outputs, std::vector<Doubt> doubts) {
  // A loss may also be of any value that depends on data, such as the scores before an ArgMax.
  std::vector<bool> is_data(ir.values.size());
  for (const Node& node : ir.nodes) {
    if (node.op->name != "Input" &&
        std::ranges::none_of(node.inputs, [&](int input) -> bool { return is_data[input]; }))
      continue;
    for (const int value : node.outputs) is_data[outputs.emplace_back(value)] = true;
  }
  Names training = parameters_behind(ir, outputs);
  for (const std::string& name : parameters_behind(ir, quantised_for_good(ir))) {
    training.insert(name);
    doubts.push_back({kBehindIntegers, {name}, quoted(name)});
  }
  const auto trains = [&](const std::string& name) { return training.contains(name); };
  Names idle;
  std::erase_if(doubts, [&](const Doubt& doubt) {
    if (doubt.tensors.empty() || std::ranges::any_of(doubt.tensors, trains)) return false;
    idle.insert(doubt.tensors.begin(), doubt.tensors.end());
    return true;
  });
  const std::string refusal = refusal_of(doubts);
  for (Node& node : ir.nodes) {
    if (node.op->name != "Parameter") continue;
    if (idle.contains(node.origin.name)) node.attrs["trainable"] = false;
    if (!doubts.empty() && trains(node.origin.name)) node.attrs["refusal"] = refusal;
  }
}

}  // namespace shardwright::internal::onnx
