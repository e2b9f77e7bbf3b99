// From one rank's share of a graph to the calls that compute it. Needs no device.
#pragma once

#include <string>
#include <vector>

#include "core/base/memo.h"
#include "core/device/call.h"
#include "core/graph/ir.h"

namespace shardwright::internal {

struct Target {
  DeviceKind device = DeviceKind::kCpu;
  // False picks attention's pure expansion, which stores the scores.
  bool fused_attention = true;
  // Gives a GPU's library calls the attribute "deterministic".
  bool deterministic = false;
  // Gives a GPU's generated calls the attribute "quick_math", but for those that draw first values.
  bool quick_math = false;
  // On a GPU, attention with larger heads takes the pure expansion. This default is Hopper's.
  int64_t largest_head = 256;
};

struct CallList {
  std::vector<Call> calls;
  // What each buffer holds. Buffer i is value i of the graph; later ones are temporaries. A buffer
  // that no call names needs no memory.
  std::vector<TensorType> buffers;
  std::vector<std::string> warnings;
};

// The scratch memory that generated calls need. Equal layers are scheduled once.
class WorkspaceSizes {
 public:
  explicit WorkspaceSizes(DeviceKind device) : device_(device) {}

  int64_t of(const Call& call);

 private:
  DeviceKind device_;
  Memo<Call, int64_t> memo_;
};

// A large product's result, such as logits, need not exist all at once if every call that reads it
// works row by row or sums over the rows. Gives how many rows those calls then take at a time.
int64_t rows_in_chunk(int64_t rows, int64_t columns, DType dtype);

// Chooses each node's expansion, turns views into strides, and fuses the pure nodes.
//
// `graph` is localised: its shapes are one rank's, and may be empty. Its nodes are
//   - "Input", whose value lies dense in its own buffer;
//   - nodes with a body, whose kArgument terms are numbered in the caller's table;
//   - "Reshape", "Attention" and "AttentionGrad", which have none;
//   - "Transfer", with one input and one output, which becomes a kTransfer call with the node's
//     attributes, in its place among the other transfers, and is never dropped.
// Each of `outputs` ends up dense in its own buffer. A node that overwrites its inputs is never
// dropped: it writes into their buffers, which are those of "Input" nodes that nothing else reads,
// and nothing reads its outputs. Calls keep the order of the nodes as far as fusion allows, since
// that order decides how long buffers live.
CallList expand_and_fuse(Ir graph, const std::vector<int>& outputs, const Target& target);

}  // namespace shardwright::internal
