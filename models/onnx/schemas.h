// Checking a node against ONNX's definition of its operator.
#pragma once

#include "models/onnx/file.h"
#include "models/onnx/onnx.h"

namespace shardwright::internal::onnx {

using shardwright::onnx::Schema;

// Null if the opset has no such operator.
const Schema* find_schema(const std::string& op, int64_t opset);

// Throws a ValueError unless the inputs, the attributes and the number of outputs are as the schema
// says. Gives each output's element type, where the inputs decide it.
std::vector<std::optional<DType>> check_against(const Schema& schema,
                                                const std::vector<Tensor>& inputs,
                                                const Attributes& attributes, size_t outputs);

// A bool becomes an integer.
Attribute as_attribute(const Attr& attr);

}  // namespace shardwright::internal::onnx
