#include "models/onnx/roles.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>

namespace shardwright::internal::onnx {
namespace {

constexpr const char* kDigits = "0123456789";

bool has(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

// Whether the node only moves, converts or quantises the elements of that input.
bool passes_on(const Operation& operation, size_t slot) {
  static const Names kOps = {"Cast",     "DequantizeLinear", "Expand",    "Flatten",
                             "Identity", "QuantizeLinear",   "Reshape",   "Slice",
                             "Split",    "Squeeze",          "Transpose", "Unsqueeze"};
  return operation.op == "Concat" || (slot == 0 && kOps.contains(operation.op));
}

bool is_product(const std::string& op) {
  static const Names kOps = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"};
  return kOps.contains(op);
}

bool is_statistic(const Roles::Reader& use) {
  return use.operation->op == "BatchNormalization" && use.slot >= 3;
}

// A quantiser's scale, or a loss's class weights.
bool is_setting(const Roles::Reader& use) {
  const std::string& op = use.operation->op;
  return op.starts_with("QLinear") || (op.ends_with("uantizeLinear") && use.slot > 0) ||
         (op.ends_with("Loss") && use.slot == 2);
}

// As in "gamma", "kernel" or "W2".
bool sounds_like_weight(const std::string& name) {
  static const Names kWords = {"b", "beta", "bias", "gain", "gamma", "kernel", "w", "weight"};
  const std::string leaf = absl::AsciiStrToLower(leaf_of(name));
  return kWords.contains(leaf.substr(0, leaf.find_last_not_of("_0123456789") + 1));
}

}  // namespace

Roles::Roles(const File& file, const std::optional<TorchExport>& record)
    : file_(file), record_(record) {
  for (const auto& [name, stored] : file.graph.initializers) initializers_.insert(name);
  index(file.graph);
  Names with_matmul;
  for (const Operation& operation : file.graph.operations) {
    if (!operation.name.starts_with('/')) continue;
    const std::string module = operation.name.substr(0, operation.name.rfind('/'));
    if (operation.op != "MatMul" || !with_matmul.insert(module).second)
      busy_modules_.insert(module);
  }
}

void Roles::index(const Subgraph& graph) {
  for (const Operation& operation : graph.operations) {
    for (size_t slot = 0; slot < operation.inputs.size(); ++slot)
      readers_[operation.inputs[slot]].push_back({&operation, slot});
    for (const std::string& output : operation.outputs) makers_[output] = &operation;
    for (const auto& [name, value] : operation.attributes) {
      if (const auto* inner = std::get_if<std::shared_ptr<const Subgraph>>(&value)) index(**inner);
    }
  }
}

const std::vector<Roles::Reader>& Roles::readers_of(const std::string& name) const {
  static const std::vector<Reader> kNone;
  const auto found = readers_.find(name);
  return found == readers_.end() ? kNone : found->second;
}

// The nodes that compute with a value, past those that only pass it on.
std::vector<Roles::Reader> Roles::uses_of(const std::string& name) const {
  std::vector<Reader> uses;
  Names seen = {"", name};
  for (std::vector<std::string> left = {name}; !left.empty();) {
    const std::vector<Reader>& readers = readers_of(left.back());
    left.pop_back();
    for (const Reader& reader : readers) {
      if (!passes_on(*reader.operation, reader.slot)) {
        uses.push_back(reader);
        continue;
      }
      for (const std::string& output : reader.operation->outputs) {
        if (seen.insert(output).second) left.push_back(output);
      }
    }
  }
  return uses;
}

// The node that gives a value, if it is of that operator or none is asked for.
const Operation* Roles::maker_of(const std::string& name, std::string_view op) const {
  const auto found = makers_.find(name);
  const bool fits = found != makers_.end() && !found->second->inputs.empty() &&
                    (op.empty() || found->second->op == op);
  return fits ? found->second : nullptr;
}

// Whether a value is an initialiser, or one that a few nodes have passed on.
bool Roles::is_stored(std::string name) const {
  constexpr int kLongestChain = 8;
  for (int step = 0; step < kLongestChain && !initializers_.contains(name); ++step) {
    const Operation* maker = maker_of(name);
    if (maker == nullptr || !passes_on(*maker, 0)) return false;
    name = maker->inputs[0];
  }
  return initializers_.contains(name);
}

// Exporters spell a group norm as InstanceNormalization, Reshape, Mul and Add.
bool Roles::is_norm_gain(const Operation& operation) const {
  if (operation.op != "Mul") return false;
  const Operation* reshape = maker_of(operation.inputs[0], "Reshape");
  return reshape != nullptr && maker_of(reshape->inputs[0], "InstanceNormalization") != nullptr;
}

bool Roles::is_layer_weight(const Reader& use, const Array& value) const {
  const Operation& operation = *use.operation;
  const std::string& op = operation.op;
  if (is_product(op) || is_norm_gain(operation) || file_.functions.contains(op)) return true;
  if (op.ends_with("Normalization") || op == "PRelu") return use.slot == 1 || use.slot == 2;
  if (op == "RNN" || op == "GRU" || op == "LSTM")
    return use.slot > 0 && (use.slot < 4 || use.slot > 6);
  // PyTorch's exporter leaves an embedding its name.
  if (op == "Gather") return use.slot == 0 && !file_.is_from_pytorch;
  if (op != "Add" || operation.inputs.size() != 2 ||
      std::ranges::count(value.shape(), value.size()) == 0)
    return false;
  // A vector that is added to a layer's result is its bias.
  const Operation* layer = maker_of(operation.inputs[1 - use.slot]);
  const auto stored = [&](const std::string& input) { return is_stored(input); };
  return layer != nullptr && (is_product(layer->op) || is_norm_gain(*layer)) &&
         std::ranges::any_of(layer->inputs, stored);
}

// The exporter renames any matrix that it transposes. That of a linear layer has a bias beside it,
// or is read by a module that does nothing else. A node's name begins with its module's path.
bool Roles::may_be_transposed_buffer(const std::string& name) const {
  if (!is_generated_name(bias_beside(name))) return false;
  return std::ranges::any_of(readers_of(name), [&](const Reader& reader) {
    const Operation& matmul = *reader.operation;
    return matmul.op == "MatMul" && matmul.name.starts_with('/') &&
           busy_modules_.contains(matmul.name.substr(0, matmul.name.rfind('/')));
  });
}

Kind Roles::recorded_kind(const std::string& name, bool is_in_layer) const {
  const TorchExport& record = record_.value();
  const Names& origins = record.origins.at(name);
  // Folding a batch norm gives a convolution a bias that the module does not have.
  if (record.with_norms.contains(name) ||
      (origins.empty() && is_in_layer && name.ends_with("_bias")))
    return Kind::kComputed;
  const auto is_parameter = [&](const std::string& one) { return record.parameters.contains(one); };
  if (std::ranges::none_of(origins, is_parameter)) return Kind::kConstant;
  // A layer that took a parameter itself can only have rearranged it.
  return origins.contains(name) || !record.read_indirectly.contains(name) ? Kind::kWeight
                                                                          : Kind::kComputed;
}

Kind Roles::kind_by_torch_name(const std::string& name, const Array& value,
                               bool is_in_layer) const {
  const std::string leaf = leaf_of(name);
  if (is_generated_name(name)) {
    if (value.shape().empty() || leaf.starts_with("Constant")) return Kind::kConstant;
    // A convolution loses its tensors' names only where a norm was folded into them.
    if (!is_in_layer || leaf.starts_with("onnx::Conv")) return Kind::kComputed;
    return may_be_transposed_buffer(name) ? Kind::kUnknown : Kind::kWeight;
  }
  if (leaf == "running_mean" || leaf == "running_var") return Kind::kConstant;
  if (is_in_layer && (has(leaf, "weight") || has(leaf, "bias"))) return Kind::kWeight;
  // A frozen batch norm is spelled as arithmetic, and keeps its weight and its bias as buffers.
  if (initializers_.contains(name.substr(0, name.size() - leaf.size()) + "running_var"))
    return Kind::kUnknown;
  // Some models call their attention mask "bias".
  const bool is_usual = leaf == "weight" || leaf == "gamma" || leaf == "beta" ||
                        (leaf == "bias" && value.shape().size() < 2);
  return is_usual ? Kind::kWeight : Kind::kUnknown;
}

Kind Roles::kind_of(const std::string& name, const Array& value) const {
  if (std::ranges::any_of(readers_of(name), is_statistic)) return Kind::kStatistic;
  const std::vector<Reader> uses = uses_of(name);
  const bool is_in_layer =
      std::ranges::any_of(uses, [&](const Reader& use) { return is_layer_weight(use, value); });
  if (record_ && record_->origins.contains(name)) return recorded_kind(name, is_in_layer);
  if (!uses.empty() && std::ranges::all_of(uses, is_setting)) return Kind::kConstant;
  if (file_.is_from_pytorch) return kind_by_torch_name(name, value, is_in_layer);
  if (value.shape().empty()) return Kind::kConstant;
  return is_in_layer || sounds_like_weight(name) ? Kind::kWeight : Kind::kUnknown;
}

bool Roles::is_quantised_weight(const std::string& name, const Array& value) const {
  const auto multiplies = [](const Reader& use) {
    const std::string& op = use.operation->op;
    return is_product(op) || op.starts_with("QLinear") || op.ends_with("Integer");
  };
  return size_of(value.dtype()) == 1 && value.shape().size() > 1 &&
         std::ranges::any_of(uses_of(name), multiplies);
}

std::string Roles::bias_beside(const std::string& weight) const {
  const std::vector<Reader>& matmuls = readers_of(weight);
  if (matmuls.size() != 1 || matmuls[0].operation->outputs.empty()) return "";
  for (const auto& [next, slot] : readers_of(matmuls[0].operation->outputs[0])) {
    if (next->op == "Add" && next->inputs.size() == 2 &&
        initializers_.contains(next->inputs[1 - slot]))
      return next->inputs[1 - slot];
  }
  return "";
}

bool is_generated_name(const std::string& name) {
  const std::string stem = name.substr(0, name.find_last_not_of(kDigits) + 1);
  return stem.empty() || stem == "val_" || stem == "_v_" || name.starts_with('/') ||
         has(name, "::");
}

// A row holds the sine and the cosine of each angle, so its squares add up to half of its length.
// A row for padding is 0.
bool is_sinusoidal(const Array& value) {
  constexpr int64_t kSmallest = 4;
  constexpr double kTolerance = 0.01;  // It allows for bfloat16.
  if (value.shape().size() < 2 || value.shape().back() < kSmallest) return false;
  const int64_t width = value.shape().back();
  const double half = static_cast<double>(width) / 2;
  const double slack = half * kTolerance + (width % 2 == 0 ? 0 : 0.5);
  int64_t rows = 0;
  bool has_fractions = false;
  for (int64_t start = 0; start < value.size(); start += width) {
    double squares = 0;
    for (int64_t i = start; i < start + width; ++i) {
      const double x = std::abs(value.get(i));
      if (x > 1) return false;
      has_fractions = has_fractions || (x > 0 && x < 1);
      squares += x * x;
    }
    if (squares == 0) continue;
    if (std::abs(squares - half) > slack) return false;
    ++rows;
  }
  return rows >= kSmallest && has_fractions;
}

bool is_uniform(const Array& value) {
  const std::span<const std::byte> bytes = value.bytes();
  const auto width = static_cast<size_t>(size_of(value.dtype()));
  return bytes.empty() ||
         std::ranges::equal(bytes.subspan(width), bytes.first(bytes.size() - width));
}

}  // namespace shardwright::internal::onnx
