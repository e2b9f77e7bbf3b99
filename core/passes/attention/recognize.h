// Finds attention in a graph, and describes its mask to the attention op.
//
// Models hand attention a dense mask that they compute from their inputs, or spell the whole of it
// as two matmuls and a softmax. Either takes memory that is quadratic in the sequence, and computes
// scores that are then hidden. This pass replaces both by the op of core/ops/attention_spec.h:
//
//   spelled.h      matches the matmuls and the softmax, and names the attention's loops.
//   tracer.h       gives one element of the scores as a formula (formulas.h) of those loops.
//   scores.h       reads the scale, the soft cap, the biases and the mask's levels from that.
//   visibility.h   splits the mask into a band, documents, a key mask and a dense rest.
//   operands.h     finds q, k and v, with their key heads not repeated.
//   calls.h        adds the op, and keeps what the graph gave in rows that see nothing.
//
// It assumes only that scores and weights are finite and far below 2^29. It leaves alone a node
// that the user has sharded, and attention whose scores or weights anything else reads.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/passes/rewriter.h"

namespace shardwright::internal {

// Blind rows are rare and their corrections skip all others, so estimates leave those out.
// kExactInFloat64 is for a graph that will be widened, so that adding -1e9 no longer rounds a score
// away.
enum class BlindRows : uint8_t { kExact, kExactInFloat64, kLeftOut };

struct Recognized {
  Rewritten graph;
  // For each node, the old one that it is, or -1. A new attention has the last node of those that
  // it replaces, from which it takes its name, its stage and Marks::attention_strategy.
  std::vector<int> old_nodes;
  std::vector<bool> is_new;
};

// The graph is a simplified one, and `roots` are its results and its writes. If nothing is found,
// the graph stays as it is. Otherwise its nodes are moved to the result.
std::optional<Recognized> recognize_attention(
    const std::shared_ptr<Ir>& ir, const std::vector<int>& roots,
    const std::map<std::string, std::shared_ptr<const Array>, std::less<>>& arrays,
    BlindRows blind_rows);

// A user's graph, simplified and with its attention recognised, as the planner will have it.
struct EstimatedGraph {
  std::shared_ptr<Ir> ir;
  std::vector<int> outputs;
  std::vector<int> user_nodes;  // For each node, the user's node that takes its marks, or -1.
  std::vector<bool> is_new;     // For each node, whether `recognize_attention` made it.
};
EstimatedGraph graph_for_estimates(const Ir& graph, const std::vector<int>& outputs, bool training);

}  // namespace shardwright::internal
