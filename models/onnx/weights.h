// Decides which of a file's initialisers train, and which are one weight that is stored twice.
//
// Exporters store equal tensors once, store a tied matrix again where they transpose it, and do not
// mark buffers. What the file shows is undone here. What it leaves open is a doubt, which refuses
// training until an option of `load` settles it. Running the model is never refused.
#pragma once

#include "core/graph/ir.h"
#include "models/onnx/onnx.h"
#include "models/onnx/torch_export.h"

namespace shardwright::internal::onnx {

struct Doubt {
  std::string problem;  // What is open about the tensors, and the argument that settles it.
  Names tensors;        // The doubt stands if one of these would train, or always if there is none.
  std::string shown;    // How the error names them.
};

struct Weights {
  Names trainable;  // Those in doubt are among them.
  Names statistics;
  // Single numbers and masks that the exporter made from the source's code, and not from any
  // tensor.
  Names literals;
  std::vector<Doubt> doubts;
};

// Gives merged weights their own initialisers, and lists the tied ones in `file.ties`.
Weights find_weights(File& file, const shardwright::onnx::LoadOptions& options);

// Has the planner refuse to train the graph's parameters while a doubt stands. A tensor in doubt
// that no gradient could reach, such as a mask that is only compared, is frozen instead.
void refuse_doubtful_training(Ir& ir, std::vector<int> outputs, std::vector<Doubt> doubts);

}  // namespace shardwright::internal::onnx
