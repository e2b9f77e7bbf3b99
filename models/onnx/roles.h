// What an initialiser was in the model that a file was exported from. ONNX itself does not say, so
// the evidence is the exporter's record, the tensor's name, and how the nodes use it.
#pragma once

#include "models/onnx/torch_export.h"

namespace shardwright::internal::onnx {

enum class Kind : uint8_t {
  kWeight,
  kStatistic,  // A batch norm's running mean or variance.
  kConstant,   // Also a buffer of any other kind.
  kUnknown,    // It may have been a weight or a buffer.
  kComputed,   // The exporter computed it from other tensors, which it then left out.
};

// It refers to the file, which must not change while it is in use.
class Roles {
 public:
  struct Reader {
    const Operation* operation;
    size_t slot;
  };

  Roles(const File& file, const std::optional<TorchExport>& record);

  Kind kind_of(const std::string& name, const Array& value) const;

  // The nodes that read a value, in the graph and its subgraphs.
  const std::vector<Reader>& readers_of(const std::string& name) const;
  // Whether integers are read as the quantised weights of a layer.
  bool is_quantised_weight(const std::string& name, const Array& value) const;
  // The name of the bias that is added to the one matmul that reads a weight, or nothing.
  std::string bias_beside(const std::string& weight) const;

 private:
  void index(const Subgraph& graph);
  std::vector<Reader> uses_of(const std::string& name) const;
  const Operation* maker_of(const std::string& name, std::string_view op = "") const;
  bool is_stored(std::string name) const;
  bool is_norm_gain(const Operation& operation) const;
  bool is_layer_weight(const Reader& use, const Array& value) const;
  bool may_be_transposed_buffer(const std::string& name) const;
  Kind recorded_kind(const std::string& name, bool is_in_layer) const;
  Kind kind_by_torch_name(const std::string& name, const Array& value, bool is_in_layer) const;

  const File& file_;
  const std::optional<TorchExport>& record_;
  Names initializers_;
  Names busy_modules_;  // Those that do more than one matmul.
  std::map<std::string, std::vector<Reader>> readers_;
  std::map<std::string, const Operation*> makers_;
};

// Whether PyTorch's exporter made the name up, as "onnx::MatMul_7" for a matrix that it transposed.
bool is_generated_name(const std::string& name);
// Whether all its elements are equal.
bool is_uniform(const Array& value);
// Whether it looks like a sinusoidal position table, in whatever order its columns are.
bool is_sinusoidal(const Array& value);

}  // namespace shardwright::internal::onnx
