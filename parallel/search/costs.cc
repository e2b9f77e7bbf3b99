#include "parallel/search/costs.h"

#include <algorithm>
#include <cmath>

#include "core/base/promotion.h"
#include "core/optim/definition.h"
#include "parallel/layout/factors.h"
#include "parallel/optimize/weight_cache.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

// For each index of a part, the fraction of it that the largest shard has.
class Shares {
 public:
  Shares(const Part& part, const AxisShardings& shardings, const ShardingCandidate& candidate)
      : rule_(part.rule()), shares_(rule_.indices.size(), 1) {
    absl::InlinedVector<std::pair<AxisSharding, int64_t>, 5> counts;
    const auto add = [&](AxisSharding axis_sharding, int64_t count) {
      if (axis_sharding.index < 0) return;
      const auto same =
          std::ranges::find(counts, axis_sharding, &std::pair<AxisSharding, int64_t>::first);
      (same == counts.end() ? counts.emplace_back(axis_sharding, 1) : *same).second *= count;
    };
    add(part.batch, candidate.micro_batches);
    for (size_t a = 0; a < shardings.size(); ++a) add(shardings[a], candidate.mesh[a].axis.size);
    std::sort(counts.begin(), counts.end());
    for (size_t i = 0; i < counts.size(); ++i) {
      const auto [axis_sharding, count] = counts[i];
      const bool is_last =
          i + 1 == counts.size() || counts[i + 1].first.index != axis_sharding.index;
      const int64_t end =
          is_last ? rule_.indices[axis_sharding.index].extent : counts[i + 1].first.outer;
      const int64_t size = std::max<int64_t>(end / axis_sharding.outer, 1);
      const int64_t grain = axis_sharding == part.batch ? 1 : shard_grain(size, count);
      const int64_t largest = (size / grain + count - 1) / count * grain;
      shares_[axis_sharding.index] *= static_cast<double>(largest) / static_cast<double>(size);
      // If one factor of a dimension is sharded unevenly, no layout describes the whole dimension.
      if (end % axis_sharding.outer != 0 || (size % count != 0 && axis_sharding != part.batch &&
                                             (!is_last || is_factor(axis_sharding.index))))
        possible_ = false;
    }
  }

  bool possible() const { return possible_; }

  double of_all() const {
    double share = 1;
    for (double each : shares_) share *= each;
    return share;
  }

  double of(const Rule::Dims& dims) const {
    double share = 1;
    for (const std::vector<int>& dim : dims) {
      for (int index : dim) share *= shares_[index];
    }
    return share;
  }

  double size(const std::vector<int>& indices) const {
    double size = 1;
    for (int index : indices)
      size *= shares_[index] * static_cast<double>(rule_.indices[index].extent);
    return size;
  }

 private:
  bool is_factor(int index) const {
    const auto has_it = [&](const Rule::Dims& dims) {
      return std::ranges::any_of(dims, [&](const std::vector<int>& dim) {
        return dim.size() > 1 && std::ranges::count(dim, index) > 0;
      });
    };
    return std::ranges::any_of(rule_.inputs, has_it) || std::ranges::any_of(rule_.outputs, has_it);
  }

  const Rule& rule_;
  absl::InlinedVector<double, 8> shares_;
  bool possible_ = true;
};

double bytes_of(const OperandUse& use, double share) { return use.elements * use.width * share; }

// What a part's own operands add to the traffic of its generated kernels.
PerPass operand_traffic(const Part& part, const Shares& shares) {
  PerPass bytes;
  const auto add = [&](const OperandUse& use, const Rule::Dims& dims, bool is_read_back) {
    const double size = bytes_of(use, shares.of(dims));
    if (!use.fused) bytes.add({size, use.has_gradient ? size : 0});
    if (is_read_back) bytes.backward += size;
  };
  for (size_t i = 0; i < part.inputs.size(); ++i) {
    if (part.kind == Part::Kind::kLoops)
      add(part.inputs[i], part.rule().inputs[i], part.profile_op->saves_input[i]);
  }
  for (size_t k = 0; k < part.outputs.size(); ++k)
    add(part.outputs[k], part.rule().outputs[k], part.profile_op->saves_output[k]);
  if (part.kind == Part::Kind::kLookup) bytes.add(bytes);
  return bytes;
}

void time_kernels(const Part& part, const Shares& shares, const Timing& timing, PartCost& cost) {
  const OpProfile& profile = *part.profile_op;
  const double share = shares.of_all();
  const auto width = static_cast<int64_t>(part.inputs[0].width);
  const bool streams = part.kind == Part::Kind::kLoops || part.kind == Part::Kind::kLookup;
  const PerPass bytes = streams ? operand_traffic(part, shares) : PerPass();
  const auto time_of = [&](const PassWork& work, double own_bytes) {
    double seconds =
        timing.loops(own_bytes + work.bytes * share, work.operations * share) +
        timing.attention(work.attention_flops * share, profile.keys, width) +
        timing.launch() * (work.launches + (part.outputs[0].fused || work.operations == 0 ? 0 : 1));
    if (part.kind != Part::Kind::kAttention) return seconds;
    for (MatmulShape shape : work.matmuls) {
      shape.batch *= share;
      seconds += timing.matmul(shape, width);
    }
    return seconds;
  };
  cost.compute = {time_of(profile.forward, bytes.forward),
                  time_of(profile.backward, bytes.backward)};
  if (part.kind != Part::Kind::kMatmul) return;
  const double batch = shares.size(part.matmul.batch);
  const double m = shares.size(part.matmul.m);
  const double n = shares.size(part.matmul.n);
  const double k = shares.size(part.matmul.k);
  cost.compute.forward += timing.matmul({batch, m, n, k}, width);
  for (int slot = 0; slot < 2 && !profile.backward.matmuls.empty(); ++slot) {
    if (!part.inputs[slot].has_gradient) continue;
    const double seconds =
        timing.matmul(slot == 0 ? MatmulShape{batch, m, k, n} : MatmulShape{batch, k, n, m}, width);
    cost.compute.backward += seconds;
    if (slot == part.weight) cost.weight_gradient = seconds;
  }
}

void count_bytes(const Part& part, const Shares& shares, PartCost& cost) {
  const Rule& rule = part.rule();
  const bool is_view = part.kind == Part::Kind::kView;
  for (size_t k = 0; k < part.outputs.size(); ++k) {
    const OperandUse& use = part.outputs[k];
    const double bytes = cost.output_bytes.emplace_back(bytes_of(use, shares.of(rule.outputs[k])));
    for (size_t level = 0; level < use.saved.size(); ++level)
      cost.saved[level] += use.saved[level] ? bytes : 0;
    if (use.for_weights) cost.saved_for_weights += bytes;
    if (!is_view && !use.fused) cost.transient += bytes;
  }
  for (size_t level = 0; level < cost.saved.size(); ++level) {
    if (!part.recomputed[level])
      cost.saved[level] += part.profile_op->saved_bytes * shares.of_all();
  }
  cost.transient += part.profile_op->scratch_bytes * shares.of_all();
  for (size_t i = 0; i < part.inputs.size() && part.is_heavy(); ++i) {
    if (part.inputs[i].source == DependsOn::kInput)
      cost.transient += bytes_of(part.inputs[i], shares.of(rule.inputs[i]));
  }
}

// The share of the last matmul's rows that one rank takes at a time, if that is a large head.
std::optional<double> head_share_of(const Part& part, const Shares& shares,
                                    const HeadChunkLimits& limits) {
  const auto size = [&](const std::vector<int>& indices) -> int64_t {
    return std::llround(shares.size(indices));
  };
  const auto whole_size = [&](const std::vector<int>& indices) -> int64_t {
    return std::llround(shares.size(indices) / shares.of({indices}));
  };
  const double width = part.outputs[0].width;
  const HeadMatmul head{.vocabulary = whole_size(part.matmul.n),
                        .depth = whole_size(part.matmul.k),
                        .rows = size(part.matmul.m),
                        .columns = size(part.matmul.n),
                        .dtype = width == 2   ? DType::kBFloat16
                                 : width == 4 ? DType::kFloat32
                                              : DType::kFloat64};
  if (size(part.matmul.batch) != 1 || head.rows == 0 ||
      !is_large_vocabulary(head.vocabulary, head.depth, limits))
    return std::nullopt;
  return static_cast<double>(head_chunk_rows(head, limits)) / static_cast<double>(head.rows);
}

using EdgePlaces = absl::InlinedVector<std::pair<OperandSharding, OperandSharding>,
                                       4>;  // For each axis, as made and as read.

// Whether the shards of a dimension lie end to end, so that a collective needs no packing.
bool is_outermost(const Part& reader, const Rule::Dims& dims, OperandSharding place,
                  const EdgePlaces& places, const ShardingCandidate& candidate) {
  auto before = static_cast<double>(place.outer);
  for (int d = 0; d < place.dim; ++d) {
    for (int index : dims[d])
      before *= static_cast<double>(reader.rule().indices[index].extent) /
                (index == reader.batch.index ? candidate.micro_batches : 1);
  }
  for (size_t a = 0; a < places.size(); ++a) {
    const OperandSharding read = places[a].second;
    if (read.is_sharded() && read.dim < place.dim)
      before /= static_cast<double>(candidate.mesh[a].axis.size);
  }
  return before <= 1;
}

// The place of a partial sum is kLacking, unless the part is a composite that has reduced it.
OperandSharding made_place(const Part& part, int output, AxisSharding axis_sharding) {
  const OperandSharding place = place_of(part.rule(), part.rule().outputs[output], axis_sharding);
  return place.dim == OperandSharding::kLacking &&
                 part.profile_op->inner[axis_sharding.index].collectives > 0
             ? OperandSharding()
             : place;
}

}  // namespace

Estimator::Estimator(const SearchGraph& search_graph, const PlanOptions& options,
                     const Timing& timing)
    : search_graph_(search_graph),
      timing_(timing),
      weight_width_(options.precision == Precision::kFp64 ? 8 : 4),
      mixed_(options.precision == Precision::kBf16Mixed),
      chunk_limits_(target_of(options).chunks) {
  if (!options.optimizer) return;
  const Ir& ir = *search_graph.ir;
  const optim::Optimizer& optimizer = *options.optimizer;
  const double share = options.optimizer_dtype == DType::kBFloat16 ? 2 / weight_width_ : 1;
  const auto count_states = [share](const UpdateRule& rule) {
    return share * static_cast<double>(rule.state_names().size());
  };
  states_ = count_states(rule_for(optimizer));
  for (size_t g = 0; g < optimizer.groups.size(); ++g) {
    const double states = count_states(rule_for(optimizer, optimizer.groups[g]));
    if (states == states_) continue;
    for (const auto& [name, value] : ir.sources) {
      if (group_of(optimizer, name) == g) other_states_[value] = states;
    }
  }
  for (size_t n = ir.nodes.size(); n-- > 0;) {
    const int part = search_graph.part_of[n];
    if (part < 0 || !search_graph.parts[part].is_heavy()) continue;
    const Part& last = search_graph.parts[part];
    if (last.kind == Part::Kind::kMatmul && last.copies == 1) head_ = &last;
    break;
  }
}

// `weight` is a parameter, or a view or a function of one.
double Estimator::states_of(int weight) const {
  if (other_states_.empty()) return states_;
  const Ir& ir = *search_graph_.ir;
  while (!ir.producer(weight).inputs.empty()) weight = ir.producer(weight).inputs[0];
  const auto other = other_states_.find(weight);
  return other == other_states_.end() ? states_ : other->second;
}

DType Estimator::held_type_of(int weight) const {
  const Ir& ir = *search_graph_.ir;
  while (!ir.producer(weight).inputs.empty()) weight = ir.producer(weight).inputs[0];
  const auto held = search_graph_.parameter_types.find(ir.producer(weight).origin.name);
  return held == search_graph_.parameter_types.end() ? ir.type(weight).dtype : held->second;
}

PartCost Estimator::cost(const Part& part, const AxisShardings& shardings,
                         const ShardingCandidate& candidate) const {
  const Shares shares(part, shardings, candidate);
  const Rule& rule = part.rule();
  PartCost cost{.possible = shares.possible()};
  count_bytes(part, shares, cost);
  if (&part == head_) cost.head_share = head_share_of(part, shares, chunk_limits_);
  if (part.kind != Part::Kind::kView) time_kernels(part, shares, timing_, cost);
  for (size_t a = 0; a < shardings.size(); ++a) {
    if (shardings[a].index < 0 || part.profile_op->inner[shardings[a].index].collectives == 0)
      continue;
    // The kernel also falls into pieces between the collectives, and each reads its operand again.
    const auto [count, bytes] = part.profile_op->inner[shardings[a].index];
    const Axis axis = candidate.mesh[a].axis;
    const double each = bytes / count * shares.of_all() * static_cast<double>(axis.size);
    const double seconds = count * timing_.collective(TransferKind::kAllReduce, each, {axis});
    const bool ends_graph = part.outputs[0].elements == 1;
    if (ends_graph && shardings[a] == part.batch) continue;
    cost.communication.add({seconds, ends_graph || !part.outputs[0].has_gradient ? 0 : seconds});
    if (!part.is_heavy())
      cost.compute.add({cost.compute.forward, ends_graph ? 0 : cost.compute.backward}, 0.5);
  }
  for (size_t i = 0; i < part.inputs.size(); ++i) {
    const OperandUse& use = part.inputs[i];
    if (use.source != DependsOn::kWeight) continue;
    WeightShare& weight =
        cost.weights.emplace_back(WeightShare{use.elements * shares.of(rule.inputs[i]),
                                              {},
                                              use.has_gradient,
                                              mixed_ && part.kind == Part::Kind::kMatmul,
                                              use.first});
    const DType held = held_type_of(search_graph_.ir->nodes[part.node].inputs[i]);
    weight.is_half = is_half(held) && weight_width_ < 8;
    weight.narrowed &= held != DType::kBFloat16;
    weight.states = states_of(search_graph_.ir->nodes[part.node].inputs[i]);
    for (size_t a = 0; a < shardings.size(); ++a) {
      if (shardings[a].index < 0) {
        weight.repeating.push_back(candidate.mesh[a].axis);
      } else if (!has_index(rule.inputs[i], shardings[a].index)) {
        weight.replicas.push_back(candidate.mesh[a].axis);
      }
    }
  }
  return cost;
}

EdgeCost Estimator::cost(const Edge& edge, const AxisShardings& from, const AxisShardings& to,
                         const ShardingCandidate& candidate) const {
  const Part& maker = search_graph_.parts[edge.from];
  const Part& reader = search_graph_.parts[edge.to];
  const OperandUse& use = reader.inputs[edge.slot];
  const Rule::Dims& dims = reader.rule().inputs[edge.slot];
  EdgePlaces places;
  const bool in_loop = place_of(reader.rule(), dims, reader.batch).is_sharded();
  double bytes = bytes_of(use, in_loop ? 1.0 / candidate.micro_batches : 1);
  for (size_t a = 0; a < from.size(); ++a) {
    const auto [made, read] = places.emplace_back(made_place(maker, edge.output, from[a]),
                                                  place_of(reader.rule(), dims, to[a]));
    if (made.is_sharded() || read.is_sharded())
      bytes /= static_cast<double>(candidate.mesh[a].axis.size);
  }
  EdgeCost cost;
  const bool is_saved = reader.profile_op->saves_input[edge.slot];
  // A transfer outside the loop over micro-batches happens only once a step.
  const double frequency = in_loop ? 1 : 1.0 / candidate.micro_batches;
  const double back = use.has_gradient ? frequency * edge.of_siblings : 0;
  for (size_t a = 0; a < from.size(); ++a) {
    const auto [made, read] = places[a];
    if (made == read && made.dim != OperandSharding::kLacking) continue;
    const Axis axis = candidate.mesh[a].axis;
    const double whole =
        bytes * (made.is_sharded() || read.is_sharded() ? static_cast<double>(axis.size) : 1);
    if (made.is_sharded() && read.is_sharded()) {
      cost.communication.add(
          {frequency * edge.of_siblings, back},
          timing_.collective(TransferKind::kAllToAll, bytes, {axis}) + timing_.loops(2 * bytes, 0));
      if (is_saved && maker.kind == Part::Kind::kView) cost.saved += bytes * edge.of_siblings;
      continue;
    }
    // An all-reduce is a reduce-scatter and an all-gather, which take the same time.
    const bool packs =
        (made.is_sharded() || read.is_sharded()) &&
        !is_outermost(reader, dims, made.is_sharded() ? made : read, places, candidate);
    const double half = timing_.collective(TransferKind::kAllGather, whole, {axis}) +
                        (packs ? timing_.launch() + timing_.loops(2 * whole, 0) : 0);
    if (made.dim == OperandSharding::kLacking)
      cost.communication.forward += frequency * edge.of_all * half * (read.is_sharded() ? 1 : 2);
    if (made.is_sharded()) {
      const bool again = is_saved && reader.is_heavy();
      cost.communication.add({frequency * edge.of_siblings, again ? back : 0}, half);
      if (is_saved && !again) cost.saved += (whole - bytes) * edge.of_siblings;
    }
    if (read.dim == OperandSharding::kLacking)
      cost.communication.backward += back * half * (made.is_sharded() ? 1 : 2);
    if (read.dim == OperandSharding::kLacking && reader.weight >= 0)
      cost.hidden += back * timing_.collective(TransferKind::kAllGather, whole, {axis}) * 2;
    if (read.is_sharded()) cost.communication.backward += back * half;
    if (read.is_sharded() != made.is_sharded() && read.dim != OperandSharding::kLacking &&
        made.dim != OperandSharding::kLacking)
      cost.communication.forward += frequency * (timing_.launch() + timing_.loops(2 * bytes, 0));
  }
  return cost;
}

WeightCost Estimator::cost(const WeightShare& weight, Zero zero, int micro_batches) const {
  const AxisList sharing = zero.sharding_axes(weight.replicas, weight.trained);
  const auto count = static_cast<double>(block_count(sharing));
  const bool is_sharded = count > 1;
  if (!is_sharded) zero = {};
  const double wide = weight.elements * (weight.is_half ? 2 : weight_width_);
  const double narrow = weight.narrowed ? weight.elements * 2 : wide;
  const double shard = wide / count;
  const bool looped = micro_batches > 1;
  WeightCost cost{.persistent = shard};
  if (weight.narrowed) {
    // The copy of a whole weight is read by both passes, and that of a shard only by its gathers.
    const double copy = narrow / count;
    // A cast has no launch of its own: a GPU runs equal ones as one kernel.
    const double cast = timing_.loops(shard + copy, 0);
    cost.step_compute = cast;
    cost.persistent += copy;
    if (copy_lives_until_backward(micro_batches,
                                  !is_sharded || zero.gathers_in_forward_pass(micro_batches),
                                  !is_sharded || zero.gathers_in_each_pass())) {
      cost.step_compute = weight.trained ? timing_.loops(copy, 0) : 0;
      cost.uncached_seconds = cast - cost.step_compute;
      cost.cached_bytes = copy;
    }
  }
  if (is_sharded) {
    const double gather = timing_.collective(TransferKind::kAllGather, narrow, sharing);
    (zero.gathers_in_forward_pass(micro_batches) ? cost.beside.forward : cost.step_communication) =
        gather;
    if (zero.gathers_in_each_pass() && weight.trained) cost.beside.backward = gather;
    (zero.gathers_in_each_pass() ? cost.transient : cost.persistent) += narrow;
  }
  if (!weight.trained) return cost;

  const bool scatters_at_once = zero.scatters_each_micro_batch();
  const AxisList others = is_sharded
                              ? subtract(weight.replicas, as_set(sharing)).value_or(AxisList())
                              : weight.replicas;
  (looped && !scatters_at_once ? cost.step_communication : cost.beside.backward) +=
      timing_.collective(TransferKind::kReduceScatter, wide, sharing);
  (looped ? cost.step_communication : cost.beside.backward) +=
      timing_.collective(TransferKind::kAllReduce, shard, others);
  // Ranks that repeat the work take the first one's gradient; see parallel/spmd/replicas.h.
  cost.step_communication += timing_.collective(TransferKind::kAllReduce, shard, weight.repeating);
  cost.persistent += weight.states * shard;
  cost.gradients = is_sharded && !scatters_at_once ? wide + (looped ? 0 : shard) : shard;
  if (scatters_at_once) cost.transient += wide;
  if (scatters_at_once && looped)
    cost.accumulation = timing_.launch() + timing_.loops(3 * shard, 0);
  // The update is taken to be elementwise. The norm reads the gradient, and the update reads it
  // again, and reads and writes the weight and its state.
  const double zeroed = looped ? cost.gradients : 0;
  cost.step_compute +=
      3 * timing_.launch() +
      timing_.loops(shard * (4 + 2 * weight.states) + zeroed, 20 * weight.elements / count);
  return cost;
}

}  // namespace shardwright::internal
