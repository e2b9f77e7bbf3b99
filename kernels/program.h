// Kernel fusion: from one rank's share of a graph to the calls that compute it. Needs no device.
//
// Matmuls, attention and the like become library calls (kernels/library_call.h). The other nodes
// are bound by memory traffic, so they are merged into as few generated kernels as possible, and
// their intermediate values stay in registers. The method is greedy producer-consumer and sibling
// fusion, as in XLA's priority fusion and TorchInductor's scheduler, with GEMM epilogue fusion.
//
// For example, h = x @ transpose(w) + b; y = tanh(h); s = sum(y * y, axis=1), with y and s as the
// outputs, has six nodes and becomes two calls:
//
//   matmul      (x, w, b) -> h    The transpose is only strides, and the bias is an epilogue.
//   generated   (h) -> (y, s)     One pass over each row, in which y * y is never stored.
//
// kernels/fuse/steps.h has the passes.
#pragma once

#include <string>
#include <vector>

#include "core/base/memo.h"
#include "core/device/call.h"
#include "core/device/target.h"
#include "core/graph/ir.h"
#include "kernels/slow_node.h"

namespace shardwright::internal {

// The attribute that tells the call of a "RowLoop" from a transfer's; see `expand_and_fuse`.
inline constexpr const char* kLoopAttr = "loop";

struct CallList {
  std::vector<Call> calls;
  // What each buffer holds. Buffer i is value i of the graph; later ones are temporaries. A buffer
  // that no call names needs no memory.
  std::vector<TensorType> buffers;
  std::vector<SlowNode> slow_nodes;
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

// Chooses each node's expansion, turns views into strides, and fuses the pure nodes.
//
// `graph` is localised: its shapes are one rank's, and may be empty. Its nodes are
//   - "Input", whose value lies dense in its own buffer;
//   - nodes with a body, whose kArgument terms are numbered in the caller's table;
//   - "Reshape", and the ops that name a library call, which have none;
//   - "Transfer", with one input and one output, which becomes a kTransfer call with the node's
//     attributes, in its place among the other transfers, and is never dropped. "RowLoop"
//     is treated alike, but has any number of operands, and its caller replaces its call.
// Each of `outputs` ends up dense in its own buffer. Dense is row-major, unless the value has
// another `order`. A node that overwrites its inputs is never dropped: it writes into their
// buffers, which are those of "Input" nodes that nothing else reads, and nothing reads its outputs.
// Calls keep the order of the nodes as far as fusion allows, since that order decides how long
// buffers live.
CallList expand_and_fuse(Ir graph, const std::vector<int>& outputs, const Target& target);

}  // namespace shardwright::internal
