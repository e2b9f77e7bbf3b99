// A forward graph as the search sees it: each repeated block once, and no planner's pass run on it.
#pragma once

#include <deque>

#include "core/passes/simplify.h"
#include "parallel/search/op_profile.h"

namespace shardwright::internal {

// How one axis cuts a node. Its index is `outer` equal blocks, and each of those is cut.
struct AxisSharding {
  int index = -1;  // None: the axis's ranks all do the same.
  int64_t outer = 1;

  auto operator<=>(const AxisSharding&) const = default;
};

// The same for one operand.
struct Place {
  static constexpr int kWhole = -1;    // The node is not cut.
  static constexpr int kLacking = -2;  // It is, by an index that the operand lacks.

  int dim = kWhole;
  int64_t outer = 1;

  bool is_sharded() const { return dim >= 0; }
  bool operator==(const Place&) const = default;
};

Place place_of(const Rule& rule, const Rule::Dims& dims, AxisSharding axis_sharding);

// Whether a value depends on an input, or else on a parameter or a buffer, or on neither.
enum class Source : uint8_t { kConstant, kWeight, kActivation };

struct Use {
  Source source = Source::kConstant;
  double elements = 0;
  double width = 0;  // Bytes an element, in the plan's precision.
  bool has_gradient = false;
  bool fused = false;  // It passes between generated kernels that become one.
  bool first = false;  // Of a weight: this is its first reader.
  // Of an output: whether it stays in memory with no recomputation, and with selective.
  std::array<bool, 2> saved = {};
  bool for_weights = false;  // Whether a weight's gradient needs it.
};

// The nodes that stand in the same place in each copy of a block, and are cut alike.
struct Part {
  enum class Kind : uint8_t { kView, kLoops, kLookup, kMatmul, kAttention };

  int node = 0;  // The first.
  Kind kind = Kind::kLoops;
  const OpProfile* profile_op = nullptr;
  MatmulIndices matmul = {};
  std::vector<Use> inputs = {};
  std::vector<Use> outputs = {};
  int weight = -1;  // The input that is its matrix or its table.
  double copies = 0;
  // Every cutting that its own indices, or its neighbours' reshapes, suggest.
  std::vector<AxisSharding> options = {};
  AxisSharding batch = {};
  std::vector<AxisSharding> along_samples =
      {};                               // Those of an input's other dimensions, such as a sequence.
  std::array<bool, 2> recomputed = {};  // As `saved`.

  bool is_heavy() const { return kind != Kind::kView && kind != Kind::kLoops; }
  const Rule& rule() const { return profile_op->rule; }
};

struct Edge {
  int from = 0;
  int output = 0;
  int to = 0;
  int slot = 0;
  double copies = 0;
  // Its shares of a transfer that all the value's readers need, and that its like-minded ones do.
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

struct Division {
  std::vector<Unit> kinds;
  std::vector<int> units;    // Each one's kind.
  std::vector<int> unit_of;  // For each node.
};

struct SearchGraph {
  std::shared_ptr<const Ir> ir;  // Simplified.
  std::vector<int> user_nodes;   // For each of its nodes.
  std::deque<OpProfile> probes;
  std::vector<Part> parts;
  std::vector<Edge> edges;
  std::vector<int> part_of;                  // For each node; -1 unless it computes an activation.
  std::vector<std::vector<int>> edges_into;  // For each node.
  std::vector<bool> staged;  // Whether a stage must be chosen for each node. The rest follow users.
  int marked_stages = 0;
  std::vector<int> marked_starts;  // The first coarse unit of each.
  // One unit for each block; and, unless stages are marked, one for each product.
  Division coarse;
  Division fine;
  int64_t batch = 1;
  int repeated_nodes = 0;  // Those that share the part of an earlier one.
};

SearchGraph search_graph_of(const Ir& graph, const std::vector<int>& outputs,
                            const PlanOptions& options);

// Whether full recomputation flags a node: all of a unit's but those that later units read.
std::vector<bool> flags_of_full_recompute(const SearchGraph& search_graph,
                                          const Division& division);

}  // namespace shardwright::internal
