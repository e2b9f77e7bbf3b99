#include "parallel/search/costs.h"

#include <algorithm>

#include "parallel/layout/factors.h"
#include "parallel/sharding/zero.h"

namespace shardwright::internal {
namespace {

// The largest shard's share of each index of a part.
class Shares {
 public:
  Shares(const Part& part, const Cuttings& cuts, const Spreading& spreading)
      : rule_(part.rule()), shares_(rule_.indices.size(), 1) {
    absl::InlinedVector<std::pair<Cutting, int64_t>, 5> counts;
    const auto add = [&](Cutting cutting, int64_t count) {
      if (cutting.index < 0) return;
      const auto same = std::ranges::find(counts, cutting, &std::pair<Cutting, int64_t>::first);
      (same == counts.end() ? counts.emplace_back(cutting, 1) : *same).second *= count;
    };
    add(part.batch, spreading.micro_batches);
    for (size_t a = 0; a < cuts.size(); ++a) add(cuts[a], spreading.mesh[a].axis.size);
    std::sort(counts.begin(), counts.end());
    for (size_t i = 0; i < counts.size(); ++i) {
      const auto [cutting, count] = counts[i];
      const bool is_last = i + 1 == counts.size() || counts[i + 1].first.index != cutting.index;
      const int64_t end = is_last ? rule_.indices[cutting.index].extent : counts[i + 1].first.outer;
      const int64_t size = std::max<int64_t>(end / cutting.outer, 1);
      const int64_t largest = (size + count - 1) / count;
      shares_[cutting.index] *= static_cast<double>(largest) / static_cast<double>(size);
      // Unequal blocks of one factor are no blocks of the dimension that it is in.
      if (end % cutting.outer != 0 ||
          (size % count != 0 && cutting != part.batch && (!is_last || is_factor(cutting.index))))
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

double bytes_of(const Use& use, double share) { return use.elements * use.width * share; }

// What a part's own operands add to the traffic of its generated kernels.
Passes operand_traffic(const Part& part, const Shares& shares) {
  Passes bytes;
  const auto add = [&](const Use& use, const Rule::Dims& dims, bool is_read_back) {
    const double size = bytes_of(use, shares.of(dims));
    if (!use.fused) bytes.add({size, use.has_gradient ? size : 0});
    if (is_read_back) bytes.backward += size;
  };
  for (size_t i = 0; i < part.inputs.size(); ++i) {
    if (part.kind == Part::Kind::kLoops)
      add(part.inputs[i], part.rule().inputs[i], part.probe->keeps_input[i]);
  }
  for (size_t k = 0; k < part.outputs.size(); ++k)
    add(part.outputs[k], part.rule().outputs[k], part.probe->keeps_output[k]);
  if (part.kind == Part::Kind::kLookup) bytes.add(bytes);
  return bytes;
}

void time_kernels(const Part& part, const Shares& shares, const Timing& timing, PartLoad& load) {
  const Probe& probe = *part.probe;
  const double share = shares.of_all();
  const auto width = static_cast<int64_t>(part.inputs[0].width);
  const bool streams = part.kind == Part::Kind::kLoops || part.kind == Part::Kind::kLookup;
  const Passes bytes = streams ? operand_traffic(part, shares) : Passes();
  const auto time_of = [&](const PassWork& work, double own_bytes) {
    double seconds =
        timing.loops(own_bytes + work.bytes * share, work.operations * share) +
        timing.attention(work.attention_flops * share, probe.keys, width) +
        timing.launch() * (work.launches + (part.outputs[0].fused || work.operations == 0 ? 0 : 1));
    if (part.kind != Part::Kind::kAttention) return seconds;
    for (ProductShape shape : work.products) {
      shape.batch *= share;
      seconds += timing.product(shape, width);
    }
    return seconds;
  };
  load.compute = {time_of(probe.forward, bytes.forward), time_of(probe.backward, bytes.backward)};
  if (part.kind != Part::Kind::kProduct) return;
  const double batch = shares.size(part.product.batch);
  const double m = shares.size(part.product.m);
  const double n = shares.size(part.product.n);
  const double k = shares.size(part.product.k);
  load.compute.forward += timing.product({batch, m, n, k}, width);
  for (int slot = 0; slot < 2 && !probe.backward.products.empty(); ++slot) {
    if (!part.inputs[slot].has_gradient) continue;
    const double seconds = timing.product(
        slot == 0 ? ProductShape{batch, m, k, n} : ProductShape{batch, k, n, m}, width);
    load.compute.backward += seconds;
    if (slot == part.weight) load.weight_gradient = seconds;
  }
}

void count_bytes(const Part& part, const Shares& shares, PartLoad& load) {
  const Rule& rule = part.rule();
  const bool is_view = part.kind == Part::Kind::kView;
  for (size_t k = 0; k < part.outputs.size(); ++k) {
    const Use& use = part.outputs[k];
    const double bytes = load.output_bytes.emplace_back(bytes_of(use, shares.of(rule.outputs[k])));
    for (size_t level = 0; level < use.kept.size(); ++level)
      load.kept[level] += use.kept[level] ? bytes : 0;
    if (use.for_weights) load.kept_for_weights += bytes;
    if (!is_view && !use.fused) load.transient += bytes;
  }
  for (size_t level = 0; level < load.kept.size(); ++level) {
    if (!part.recomputed[level]) load.kept[level] += part.probe->kept_bytes * shares.of_all();
  }
  load.transient += part.probe->scratch_bytes * shares.of_all();
  for (size_t i = 0; i < part.inputs.size() && part.is_heavy(); ++i) {
    if (part.inputs[i].source == Source::kActivation)
      load.transient += bytes_of(part.inputs[i], shares.of(rule.inputs[i]));
  }
}

using Places = absl::InlinedVector<std::pair<Place, Place>, 4>;  // As made and as read, by axis.

// Whether the shards of a dimension lie end to end, so that a collective needs no packing.
bool is_outermost(const Part& reader, const Rule::Dims& dims, Place place, const Places& places,
                  const Spreading& spreading) {
  auto before = static_cast<double>(place.outer);
  for (int d = 0; d < place.dim; ++d) {
    for (int index : dims[d])
      before *= static_cast<double>(reader.rule().indices[index].extent) /
                (index == reader.batch.index ? spreading.micro_batches : 1);
  }
  for (size_t a = 0; a < places.size(); ++a) {
    const Place read = places[a].second;
    if (read.is_cut() && read.dim < place.dim)
      before /= static_cast<double>(spreading.mesh[a].axis.size);
  }
  return before <= 1;
}

// A partial result is "lacking". A composite has already reduced it.
Place made_place(const Part& part, int output, Cutting cutting) {
  const Place place = place_of(part.rule(), part.rule().outputs[output], cutting);
  return place.dim == Place::kLacking && part.probe->inner[cutting.index].collectives > 0 ? Place()
                                                                                          : place;
}

}  // namespace

Estimator::Estimator(const Sketch& sketch, const PlanOptions& options, const Timing& timing)
    : sketch_(sketch),
      timing_(timing),
      weight_width_(options.precision == Precision::kFp64 ? 8 : 4),
      mixed_(options.precision == Precision::kBf16Mixed) {
  if (!options.optimizer) return;
  const auto* sgd = std::get_if<optim::SGD>(&*options.optimizer);
  states_ = sgd == nullptr ? 2 : sgd->momentum > 0 ? 1 : 0;
}

PartLoad Estimator::load(const Part& part, const Cuttings& cuts, const Spreading& spreading) const {
  const Shares shares(part, cuts, spreading);
  const Rule& rule = part.rule();
  PartLoad load{.possible = shares.possible()};
  count_bytes(part, shares, load);
  if (part.kind != Part::Kind::kView) time_kernels(part, shares, timing_, load);
  for (size_t a = 0; a < cuts.size(); ++a) {
    if (cuts[a].index < 0 || part.probe->inner[cuts[a].index].collectives == 0) continue;
    // The kernel also falls into pieces between the collectives, and each reads its operand again.
    const auto [count, bytes] = part.probe->inner[cuts[a].index];
    const Axis axis = spreading.mesh[a].axis;
    const double each = bytes / count * shares.of_all() * static_cast<double>(axis.size);
    const double seconds = count * timing_.collective(TransferKind::kAllReduce, each, {axis});
    const bool ends_graph = part.outputs[0].elements == 1;
    if (ends_graph && cuts[a] == part.batch) continue;
    load.talk.add({seconds, ends_graph || !part.outputs[0].has_gradient ? 0 : seconds});
    if (!part.is_heavy())
      load.compute.add({load.compute.forward, ends_graph ? 0 : load.compute.backward}, 0.5);
  }
  for (size_t i = 0; i < part.inputs.size(); ++i) {
    const Use& use = part.inputs[i];
    if (use.source != Source::kWeight) continue;
    WeightShare& weight =
        load.weights.emplace_back(WeightShare{use.elements * shares.of(rule.inputs[i]),
                                              {},
                                              use.has_gradient,
                                              mixed_ && part.kind == Part::Kind::kProduct,
                                              use.first});
    for (size_t a = 0; a < cuts.size(); ++a) {
      if (cuts[a].index < 0) {
        weight.repeating.push_back(spreading.mesh[a].axis);
      } else if (!has_index(rule.inputs[i], cuts[a].index)) {
        weight.replicas.push_back(spreading.mesh[a].axis);
      }
    }
  }
  return load;
}

EdgeLoad Estimator::load(const Edge& edge, const Cuttings& from, const Cuttings& to,
                         const Spreading& spreading) const {
  const Part& maker = sketch_.parts[edge.from];
  const Part& reader = sketch_.parts[edge.to];
  const Use& use = reader.inputs[edge.slot];
  const Rule::Dims& dims = reader.rule().inputs[edge.slot];
  Places places;
  const bool in_loop = place_of(reader.rule(), dims, reader.batch).is_cut();
  double bytes = bytes_of(use, in_loop ? 1.0 / spreading.micro_batches : 1);
  for (size_t a = 0; a < from.size(); ++a) {
    const auto [made, read] = places.emplace_back(made_place(maker, edge.output, from[a]),
                                                  place_of(reader.rule(), dims, to[a]));
    if (made.is_cut() || read.is_cut()) bytes /= static_cast<double>(spreading.mesh[a].axis.size);
  }
  EdgeLoad load;
  const bool is_kept = reader.probe->keeps_input[edge.slot];
  // What is not in the loop happens once a step.
  const double often = in_loop ? 1 : 1.0 / spreading.micro_batches;
  const double back = use.has_gradient ? often * edge.of_siblings : 0;
  for (size_t a = 0; a < from.size(); ++a) {
    const auto [made, read] = places[a];
    if (made == read && made.dim != Place::kLacking) continue;
    const Axis axis = spreading.mesh[a].axis;
    const double whole =
        bytes * (made.is_cut() || read.is_cut() ? static_cast<double>(axis.size) : 1);
    if (made.is_cut() && read.is_cut()) {
      load.talk.add(
          {often * edge.of_siblings, back},
          timing_.collective(TransferKind::kAllToAll, bytes, {axis}) + timing_.loops(2 * bytes, 0));
      if (is_kept && maker.kind == Part::Kind::kView) load.kept += bytes * edge.of_siblings;
      continue;
    }
    // An all-reduce is a reduce-scatter and an all-gather, which take the same time.
    const bool packs = (made.is_cut() || read.is_cut()) &&
                       !is_outermost(reader, dims, made.is_cut() ? made : read, places, spreading);
    const double half = timing_.collective(TransferKind::kAllGather, whole, {axis}) +
                        (packs ? timing_.launch() + timing_.loops(2 * whole, 0) : 0);
    if (made.dim == Place::kLacking)
      load.talk.forward += often * edge.of_all * half * (read.is_cut() ? 1 : 2);
    if (made.is_cut()) {
      const bool again = is_kept && reader.is_heavy();
      load.talk.add({often * edge.of_siblings, again ? back : 0}, half);
      if (is_kept && !again) load.kept += (whole - bytes) * edge.of_siblings;
    }
    if (read.dim == Place::kLacking) load.talk.backward += back * half * (made.is_cut() ? 1 : 2);
    if (read.dim == Place::kLacking && reader.weight >= 0)
      load.hidden += back * timing_.collective(TransferKind::kAllGather, whole, {axis}) * 2;
    if (read.is_cut()) load.talk.backward += back * half;
    if (read.is_cut() != made.is_cut() && read.dim != Place::kLacking &&
        made.dim != Place::kLacking)
      load.talk.forward += often * (timing_.launch() + timing_.loops(2 * bytes, 0));
  }
  return load;
}

WeightLoad Estimator::load(const WeightShare& weight, Zero zero, int micro_batches) const {
  const bool is_cut = zero.level > 0 && (weight.trained || zero.level == 3);
  const AxisList sharing = is_cut ? nearest_axes(weight.replicas, zero.group) : AxisList();
  const auto count = static_cast<double>(block_count(sharing));
  const int level = count > 1 ? zero.level : 0;
  const double wide = weight.elements * weight_width_;
  const double narrow = weight.narrowed ? weight.elements * 2 : wide;
  const double shard = wide / count;
  const bool looped = micro_batches > 1;
  WeightLoad load{.lasting = shard + (weight.narrowed ? narrow / count : 0)};
  if (weight.narrowed) load.step_compute = timing_.launch() + timing_.loops(load.lasting, 0);
  const double gather = timing_.collective(TransferKind::kAllGather, narrow, sharing);
  if (level == 3) {
    load.beside = {gather, weight.trained ? gather : 0};
    load.transient = narrow;
  } else if (level > 0) {
    (looped ? load.step_talk : load.beside.forward) = gather;
    load.lasting += narrow;
  }
  if (!weight.trained) return load;
  const double scatter = timing_.collective(TransferKind::kReduceScatter, wide, sharing);
  const AxisList others = level == 0
                              ? weight.replicas
                              : subtract(weight.replicas, as_set(sharing)).value_or(AxisList());
  (looped && level < 2 ? load.step_talk : load.beside.backward) += scatter;
  (looped ? load.step_talk : load.beside.backward) +=
      timing_.collective(TransferKind::kAllReduce, shard, others);
  // Ranks that repeat the work take the first one's gradient; see parallel/spmd/replicas.h.
  load.step_talk += timing_.collective(TransferKind::kAllReduce, shard, weight.repeating);
  load.lasting += states_ * shard;
  load.gradients = level == 1 ? wide + (looped ? 0 : shard) : shard;
  if (level >= 2) load.transient += wide;
  if (level >= 2 && looped) load.summing = timing_.launch() + timing_.loops(3 * shard, 0);
  // The norm reads the gradient, and the update reads it again and reads and writes the rest.
  const double zeroed = looped ? load.gradients : 0;
  load.step_compute += 3 * timing_.launch() + timing_.loops(shard * (4 + 2 * states_) + zeroed,
                                                            20 * weight.elements / count);
  return load;
}

}  // namespace shardwright::internal
