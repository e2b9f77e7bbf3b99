// A forward graph as the search and the recipes see it. It has each repeated block once, and no
// pass but simplification has run on it.
#pragma once

#include <deque>

#include "core/passes/parameter_types.h"
#include "core/passes/simplify.h"
#include "parallel/search/op_profile.h"

namespace shardwright::internal {

// How one mesh axis shards a node. The index is taken as `outer` equal blocks, and each of those is
// sharded: a fused QKV projection has 3.
struct AxisSharding {
  int index = -1;  // With -1, the axis's ranks all do the same work.
  int64_t outer = 1;

  auto operator<=>(const AxisSharding&) const = default;
};

// How one mesh axis shards one operand of a node.
struct OperandSharding {
  static constexpr int kWhole = -1;    // The node is not sharded.
  static constexpr int kLacking = -2;  // The node is sharded by an index that the operand lacks.

  int dim = kWhole;
  int64_t outer = 1;

  bool is_sharded() const { return dim >= 0; }
  bool operator==(const OperandSharding&) const = default;
};

OperandSharding place_of(const Rule& rule, const Rule::Dims& dims, AxisSharding axis_sharding);

// A value depends on an input, or else on a parameter or a buffer, or on neither.
enum class DependsOn : uint8_t { kNothing, kWeight, kInput };

// An input or an output of a part.
struct OperandUse {
  DependsOn source = DependsOn::kNothing;
  double elements = 0;
  double width = 0;  // Bytes an element, in the plan's precision.
  bool has_gradient = false;
  bool fused = false;  // It passes between generated kernels that become one.
  bool first = false;  // Of a weight: this is its first reader.
  // Of an output: whether it stays in memory with no recomputation, and with selective.
  std::array<bool, 2> saved = {};
  bool for_weights = false;  // Whether a weight's gradient needs it.
};

// The nodes that stand in the same place in each copy of a block, and are sharded alike.
struct Part {
  enum class Kind : uint8_t { kView, kLoops, kLookup, kMatmul, kAttention };

  int node = 0;  // The first of those nodes.
  Kind kind = Kind::kLoops;
  const OpProfile* profile_op = nullptr;
  MatmulIndices matmul = {};
  std::vector<OperandUse> inputs = {};
  std::vector<OperandUse> outputs = {};
  int weight = -1;  // The input that is its matrix or its table.
  double copies = 0;
  // Every sharding that its own indices, or its neighbours' reshapes, suggest.
  std::vector<AxisSharding> options = {};
  AxisSharding batch = {};  // Its sharding by samples, if it has one.
  // The indices that come from an input's other dimensions, such as the sequence, and those of them
  // that this op can shard.
  std::vector<AxisSharding> sample_dims = {};
  std::vector<AxisSharding> along_samples = {};
  std::array<bool, 2> recomputed = {};  // Indexed as OperandUse::saved is.

  // A matmul, a lookup or an attention. The other parts are called light.
  bool is_heavy() const { return kind != Kind::kView && kind != Kind::kLoops; }
  const Rule& rule() const { return profile_op->rule; }
};

// A value that one part hands to another.
struct Edge {
  int from = 0;
  int output = 0;
  int to = 0;
  int slot = 0;
  double copies = 0;
  // Readers can share one transfer of a value. These are this edge's share if all the readers do,
  // and if only those with the same op do, as the projections of Q, K and V.
  double of_all = 1;
  double of_siblings = 1;
};

// The nodes between two places at which a stage may end.
struct Unit {
  std::vector<int> parts;
  std::vector<int> edges;
  // Those that full recomputation runs again, by their places in the two lists above.
  std::vector<int> parts_again;
  std::vector<int> edges_again;
  std::vector<std::pair<int, int>> entering;  // The (part, output) that earlier units hand on.
  bool recomputable = false;

  auto operator<=>(const Unit&) const = default;
};

// The graph as a sequence of units. Units that have the same parts are of one kind.
struct Division {
  std::vector<Unit> kinds;
  std::vector<int> units;    // Each one's kind.
  std::vector<int> unit_of;  // For each node.
};

struct SearchGraph {
  std::shared_ptr<const Ir> ir;  // Simplified.
  // For each of its nodes, the user's node that takes its marks, or -1 if there is none.
  std::vector<int> user_nodes;
  std::vector<bool> recognized;    // For each node, whether `recognize_attention` made it.
  ParameterTypes parameter_types;  // Those that are not held in the types that `ir` gives them.
  std::deque<OpProfile> profiles;
  std::vector<Part> parts;
  std::vector<Edge> edges;
  std::vector<int> part_of;                  // For each node; -1 unless it computes an activation.
  std::vector<std::vector<int>> edges_into;  // For each node.
  std::vector<bool> staged;  // Whether a stage must be chosen for each node. The rest follow users.
  int marked_stages = 0;
  std::vector<int> marked_starts;  // The first coarse unit of each marked stage.
  // One unit for each block; and, unless stages are marked, one for each matmul.
  Division coarse;
  Division fine;
  int64_t batch = 1;
  int repeated_nodes = 0;  // Those that share the part of an earlier one.
};

SearchGraph search_graph_of(const Ir& graph, const std::vector<int>& outputs,
                            const PlanOptions& options);

// Whether full recomputation flags a node: all of a unit's but those that later units read.
std::vector<bool> flags_of_full_recompute(const SearchGraph& graph, const Division& division);

}  // namespace shardwright::internal
