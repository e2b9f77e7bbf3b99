// What PyTorch's exporter recorded about the module, in a file written with `dynamo=True`.
#pragma once

#include <set>

#include "models/onnx/file.h"

namespace shardwright::internal::onnx {

using Names = std::set<std::string>;

struct TorchExport {
  // The module's tensors, by its own names. The buffers include its plain tensor attributes.
  Names parameters;
  Names buffers;
  // For each initialiser, the module's tensors that it is, or that it was computed from.
  std::map<std::string, Names> origins;
  // Initialisers that some node reads although its ATen operator took none of their origins.
  Names read_indirectly;
  // Initialisers into which a batch norm was folded.
  Names with_norms;
  // Buffers that the module wrote in each step. The file has no node that does.
  Names written;
  // Parameters that no initialiser holds.
  Names lost;
};

// Gives nothing for any other file. The exporter's optimizer stores equal tensors once, and where
// the record shows which tensor a node was meant to read, this gives that its own initialiser.
// The exporter also writes every batch norm for evaluation, and this restores those that trained.
std::optional<TorchExport> restore_torch_export(File& file);

// The names that the exporter's calls have for the module's tensors, inputs and outputs.
struct TorchSignature {
  std::map<std::string, std::string> placeholders;    // As "p_up_bias" for "up.bias".
  std::map<std::string, std::string> renamed_inputs;  // By their names in the file.
  Names inputs;                                       // All of those.
  std::vector<std::string> outputs;
};

// It is empty for a file with no record.
TorchSignature torch_signature(const File& file);

// The values from which the exporter's optimizer computed an initialiser, or else only itself.
std::vector<std::string> sources_of(const File& file, const std::string& initializer);

// The last part of a tensor's name: "weight" for "blocks.0.up.weight", and "kernel" for
// "dense/kernel:0".
std::string leaf_of(const std::string& name);

}  // namespace shardwright::internal::onnx
