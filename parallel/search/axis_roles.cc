#include "parallel/search/axis_roles.h"

#include <algorithm>
#include <set>

namespace shardwright::internal {
namespace {

// A matmul whose shorter side is this much less than the model's width, such as a router or a LoRA
// adapter, may stay whole under tp. So may a table with this much fewer elements than the largest.
constexpr double kNarrowRatio = 8;

// The prices of one element. An all-reduce costs 1.
constexpr double kGather = 2;             // An all-gather, or a slice, whose gradient is one.
constexpr double kSequenceGather = 1;     // The same along the samples, under cp or ep.
constexpr double kForeignExchange = 4;    // An all-to-all under tp, which normally has none.
constexpr double kNativeExchange = 0.01;  // An all-to-all under cp or ep, which are made of them.
// These only break ties: work that all the axis's ranks repeat, and a sharding that is along
// neither the batch nor the sequence. Gathering the sequence is what sp asks for, so it costs
// least.
constexpr double kRepeatedWork = 1e-3;
constexpr double kUnusualSharding = 1e-4;
constexpr double kSequenceParallelGather = 1e-5;
// A view gets no mark and follows its input, so resharding before one costs this many times more.
constexpr double kBeforeView = 1.5;

bool is_tensor_parallel(AxisRole role) {
  return role == AxisRole::kWeights || role == AxisRole::kWeightsAndSamples;
}

bool shards_weight(const Part& part, AxisSharding sharding) {
  return part.weight >= 0 && has_index(part.rule().inputs[part.weight], sharding.index);
}

bool is_along_samples(const Part& part, AxisSharding sharding) {
  return std::ranges::count(part.along_samples, sharding) > 0;
}

// Whether the index is only a factor of one of an operand's dimensions, as in a reshape.
bool is_factor_of_dim(const Rule& rule, int index) {
  const auto has_it = [&](const Rule::Dims& dims) {
    return std::ranges::any_of(dims, [&](const std::vector<int>& dim) {
      return dim.size() > 1 && std::ranges::count(dim, index) > 0;
    });
  };
  return std::ranges::any_of(rule.inputs, has_it) || std::ranges::any_of(rule.outputs, has_it);
}

// The shorter side of a matmul's weight.
double width_of_matmul(const Part& part) {
  const auto size = [&](const std::vector<int>& indices) {
    double elements = 1;
    for (int index : indices) elements *= static_cast<double>(part.rule().indices[index].extent);
    return elements;
  };
  return std::min(size(part.matmul.k), size(part.weight == 0 ? part.matmul.m : part.matmul.n));
}

// Chooses the shardings along one axis of the mesh, given those along the axes before it.
class RoleChooser {
 public:
  RoleChooser(const SearchGraph& graph, const ShardingCandidate& earlier, size_t axis)
      : graph_(graph), earlier_(earlier), axis_(axis), role_(earlier.mesh[axis].role) {
    for (const Part& part : graph.parts) {
      if (part.weight < 0) continue;
      if (part.kind == Part::Kind::kMatmul) width_ = std::max(width_, width_of_matmul(part));
      if (part.kind == Part::Kind::kLookup)
        largest_table_ = std::max(largest_table_, part.inputs[part.weight].elements);
    }
    if (is_tensor_parallel(role_)) find_projections();
  }

  std::vector<AxisSharding> choose(const Constraints& constraints) const {
    std::vector<std::vector<AxisSharding>> options;
    for (int p = 0; p < std::ssize(graph_.parts); ++p) {
      const auto marked = constraints.find(graph_.parts[p].node);
      options.push_back(
          marked == constraints.end()
              ? options_of(p)
              : std::vector{sharding_along(marked->second, earlier_.mesh[axis_].axis)});
    }
    return cheapest_shardings(
               graph_, options,
               [&](int p, AxisSharding sharding) { return part_cost(graph_.parts[p], sharding); },
               [&](const Edge& edge, AxisSharding from, AxisSharding to) {
                 return edge_cost(edge, from, to);
               })
        .shardings;
  }

 private:
  int64_t axis_size() const { return earlier_.mesh[axis_].axis.size; }

  // How many shards the earlier axes make of an index, by the number of blocks that they shard.
  std::map<int64_t, int64_t> earlier_shards(int p, int index) const {
    std::map<int64_t, int64_t> shards;
    for (size_t a = 0; a < axis_; ++a) {
      const AxisSharding sharding = earlier_.shardings[p][a];
      if (sharding.index == index)
        shards.try_emplace(sharding.outer, 1).first->second *= earlier_.mesh[a].axis.size;
    }
    return shards;
  }

  // Whether a layout can express the sharding. Only a whole dimension can have unequal shards.
  bool is_expressible(int p, AxisSharding sharding) const {
    const Part& part = graph_.parts[p];
    std::map<int64_t, int64_t> shards = earlier_shards(p, sharding.index);
    shards.try_emplace(sharding.outer, 1).first->second *= axis_size();
    int64_t end = part.rule().indices[sharding.index].extent;
    bool may_be_unequal = !is_factor_of_dim(part.rule(), sharding.index);
    for (auto each = shards.rbegin(); each != shards.rend(); ++each) {
      const auto [outer, count] = *each;
      may_be_unequal |= part.batch == AxisSharding{sharding.index, outer};
      if (end % outer != 0 || (end / outer % count != 0 && !may_be_unequal)) return false;
      end = outer;
      may_be_unequal = false;
    }
    return true;
  }

  // Key heads are sharded as far as they divide, and then the query heads that share each one.
  AxisSharding sharding_of_heads(int p) const {
    AxisSharding unequal;
    int64_t most = 1;
    for (int index : head_indices(graph_.parts[p])) {
      int64_t left = graph_.parts[p].rule().indices[index].extent;
      for (const auto& [outer, count] : earlier_shards(p, index)) left = (left + count - 1) / count;
      if (left % axis_size() == 0) return {index};
      if (left > most) unequal = {index};
      most = std::max(most, left);
    }
    return unequal;
  }

  // Walks back from each attention's queries, keys and values to the matmuls that make them.
  void find_projections() {
    std::multimap<int, int> producers;
    for (const Edge& edge : graph_.edges) producers.emplace(edge.to, edge.from);
    for (const Edge& edge : graph_.edges) {
      const Part& attention = graph_.parts[edge.to];
      if (!is_attention_part(attention) || edge.slot > 2) continue;
      const AxisSharding heads = sharding_of_heads(edge.to);
      if (heads.index < 0) continue;
      const bool is_sharded = has_index(attention.rule().inputs[edge.slot], heads.index);
      std::set<int> seen;
      for (std::vector<int> pending = {edge.from}; !pending.empty();) {
        const int p = pending.back();
        pending.pop_back();
        if (!seen.insert(p).second) continue;
        projections_[p] |= is_sharded;
        if (graph_.parts[p].is_heavy()) continue;
        for (auto [each, end] = producers.equal_range(p); each != end; ++each)
          pending.push_back(each->second);
      }
    }
  }

  // The ways in which tp must shard a part's weight. There are none if the weight may stay whole.
  std::vector<AxisSharding> weight_options(int p) const {
    const Part& part = graph_.parts[p];
    if (part.weight < 0) return {};
    const bool is_table = part.kind == Part::Kind::kLookup;
    const bool is_narrow =
        is_table
            ? part.inputs[part.weight].elements * kNarrowRatio <= largest_table_
            : part.kind != Part::Kind::kMatmul || width_of_matmul(part) * kNarrowRatio <= width_;
    if (is_narrow && !projections_.contains(p)) return {};
    std::vector<AxisSharding> options = part.options;
    std::erase_if(options, [&](AxisSharding sharding) {
      return !shards_weight(part, sharding) || sharding == part.batch ||
             (is_table && has_index(part.rule().outputs[0], sharding.index)) ||
             (has_experts(part) && sharding.index == part.matmul.batch[0]) ||
             !is_expressible(p, sharding);
    });
    return options;
  }

  bool is_allowed(const Part& part, AxisSharding sharding) const {
    // The rows of a norm or a softmax stay whole.
    const bool splits_rows = part.kind == Part::Kind::kLoops &&
                             part.outputs[0].elements >= part.inputs[0].elements &&
                             part.profile_op->inner[sharding.index].collectives > 0;
    return sharding != part.batch && !splits_rows &&
           !(role_ == AxisRole::kSamples && shards_weight(part, sharding)) &&
           !(role_ == AxisRole::kWeights && is_along_samples(part, sharding) &&
             !shards_weight(part, sharding));
  }

  // Of options that cost the same, the first wins.
  std::vector<AxisSharding> options_of(int p) const {
    const Part& part = graph_.parts[p];
    if (role_ == AxisRole::kBatch) return {part.batch};
    if (role_ == AxisRole::kExperts && part.is_heavy())
      return {has_experts(part) ? AxisSharding{part.matmul.batch[0]} : part.batch};
    if (is_attention_part(part)) return {sharding_of_heads(p)};
    if (is_tensor_parallel(role_)) {
      // The ranks that share a key head each compute it.
      if (projections_.contains(p) && !projections_.at(p)) return {AxisSharding()};
      if (std::vector<AxisSharding> options = weight_options(p); !options.empty()) return options;
    }
    // With no sequence, sp shards the batch between matmuls.
    const bool may_shard_batch =
        role_ == AxisRole::kExperts ||
        (role_ == AxisRole::kWeightsAndSamples && !part.is_heavy() && part.sample_dims.empty());
    std::vector<AxisSharding> options;
    if (may_shard_batch && part.batch.index >= 0) options.push_back(part.batch);
    options.emplace_back();
    for (AxisSharding sharding : part.options) {
      if (is_allowed(part, sharding) && is_expressible(p, sharding)) options.push_back(sharding);
    }
    if (role_ == AxisRole::kSamples && part.is_heavy() && options.size() > 1)
      options.erase(options.begin());
    return options;
  }

  // What the part's own reductions send, and what breaks ties.
  double part_cost(const Part& part, AxisSharding sharding) const {
    if (part.kind == Part::Kind::kView) return 0;
    const double elements = part.outputs[0].elements;
    if (sharding.index < 0)
      return role_ == AxisRole::kWeights ? 0 : part.copies * kRepeatedWork * elements;
    const bool is_usual = sharding == part.batch || is_along_samples(part, sharding);
    double cost = is_usual ? 0 : kUnusualSharding * elements;
    if (const InnerTraffic inner = part.profile_op->inner[sharding.index]; inner.collectives > 0) {
      cost += inner.bytes / sizeof(float);
    } else if (!has_index(part.rule().outputs[0], sharding.index)) {
      cost += elements;
    }
    return part.copies * cost;
  }

  double gather_price(const Part& part, AxisSharding sharding, bool is_activation) const {
    if (sharding != part.batch && !is_along_samples(part, sharding)) return kGather;
    return role_ == AxisRole::kWeightsAndSamples && is_activation ? kSequenceParallelGather
                                                                  : kSequenceGather;
  }

  // What it takes to reshard a value for its reader, and its gradient on the way back.
  double edge_cost(const Edge& edge, AxisSharding from, AxisSharding to) const {
    const Part& producer = graph_.parts[edge.from];
    const Part& reader = graph_.parts[edge.to];
    const OperandSharding made =
        place_of(producer.rule(), producer.rule().outputs[edge.output], from);
    const OperandSharding read = place_of(reader.rule(), reader.rule().inputs[edge.slot], to);
    const Ir& ir = *graph_.ir;
    const bool may_have_gradient =
        graph_.staged[producer.node] &&
        is_float(ir.type(ir.nodes[producer.node].outputs[edge.output]).dtype);
    double price = 0;
    if (made.is_sharded() && read.is_sharded()) {
      if (made != read) price = is_tensor_parallel(role_) ? kForeignExchange : kNativeExchange;
    } else if (made.is_sharded()) {
      price = edge.of_siblings * gather_price(producer, from, may_have_gradient);
    } else if (may_have_gradient && read.dim == OperandSharding::kLacking) {
      price = edge.of_siblings;  // The readers' gradients are added, and then all-reduced.
    } else if (may_have_gradient && read.is_sharded() && made.dim == OperandSharding::kWhole) {
      price = gather_price(reader, to, may_have_gradient);
    }
    if (reader.kind == Part::Kind::kView) price *= kBeforeView;
    return edge.copies * price * reader.inputs[edge.slot].elements;
  }

  const SearchGraph& graph_;
  const ShardingCandidate& earlier_;
  size_t axis_;
  AxisRole role_;
  double width_ = 0;  // The most that any weight's shorter side has.
  double largest_table_ = 0;
  // For each part that feeds an attention, whether this axis shards what it feeds.
  std::map<int, bool> projections_;
};

}  // namespace

bool is_attention_part(const Part& part) {
  return part.kind == Part::Kind::kAttention && part.weight < 0 && part.inputs.size() >= 3;
}

std::vector<int> head_indices(const Part& attention) {
  const Rule& rule = attention.rule();
  std::vector<int> heads;
  for (const std::vector<int>& dim : rule.inputs[0]) {
    for (int index : dim) {
      if (rule.indices[index].shardable && index != attention.batch.index &&
          has_index(rule.outputs[0], index) && !is_along_samples(attention, {index}) &&
          !attention.profile_op->is_gathered_for_attention(index))
        heads.push_back(index);
    }
  }
  return heads;
}

bool has_experts(const Part& part) {
  return part.kind == Part::Kind::kMatmul && part.weight >= 0 && !part.matmul.batch.empty() &&
         shards_weight(part, {part.matmul.batch[0]}) && part.matmul.batch[0] != part.batch.index;
}

ShardingCandidate shard_by_roles(const SearchGraph& graph, const Mesh& mesh,
                                 const Constraints& constraints) {
  ShardingCandidate result{mesh, 1, std::vector(graph.parts.size(), AxisShardings(mesh.size()))};
  for (size_t axis = 0; axis < mesh.size(); ++axis) {
    const std::vector<AxisSharding> chosen = RoleChooser(graph, result, axis).choose(constraints);
    for (size_t p = 0; p < chosen.size(); ++p) result.shardings[p][axis] = chosen[p];
  }
  return result;
}

}  // namespace shardwright::internal
