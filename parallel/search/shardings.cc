#include "parallel/search/shardings.h"

#include <algorithm>

#include "core/graph/marks.h"
#include "parallel/layout/factors.h"
#include "parallel/search/eliminate.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::internal {
namespace {

// Seconds. Far above any real cost, so that a graph that allows nothing better still has an answer.
constexpr double kAgainstDuty = 1e3;
constexpr double kImpossible = 1e6;
// A weight this much smaller than the largest product's is not worth cutting for its size.
constexpr double kSmallWeight = 64;

Cutting pinned_cutting(const Cut& cut, Axis axis) {
  for (int index = 0; index < std::ssize(cut); ++index) {
    int64_t outer = 1;
    for (const Factor& factor : cut[index]) {
      if (subtract(factor.axes, {axis})) return {index, outer};
      outer *= factor.size;
    }
  }
  return {};
}

bool cuts_weight(const Part& part, Cutting cutting) {
  return part.weight >= 0 && has_index(part.rule().inputs[part.weight], cutting.index);
}

bool is_along_samples(const Part& part, Cutting cutting) {
  return cutting.index >= 0 && std::ranges::count(part.along_samples, cutting) > 0;
}

std::vector<Cutting> options_of(const Part& part, const MeshAxis& axis, const Pins& pins) {
  if (const auto pin = pins.find(part.node); pin != pins.end())
    return {pinned_cutting(pin->second, axis.axis)};
  if (axis.duty == Duty::kBatch) return {part.batch};
  if (axis.duty == Duty::kExperts && part.is_heavy())
    return {has_experts(part) ? Cutting{part.product.batch[0]} : part.batch};
  // The first of equal choices wins.
  std::vector<Cutting> options;
  const bool may_cut_batch =
      axis.duty == Duty::kExperts || axis.duty == Duty::kAnything ||
      (axis.duty == Duty::kWeightsAndSamples && !part.is_heavy() && part.along_samples.empty());
  if (may_cut_batch && part.batch.index >= 0) options.push_back(part.batch);
  options.emplace_back();
  for (Cutting cutting : part.options) {
    // An axis with a duty leaves the rows of a norm or a softmax whole.
    const bool splits_rows = axis.duty != Duty::kAnything && part.kind == Part::Kind::kLoops &&
                             part.outputs[0].elements >= part.inputs[0].elements &&
                             part.probe->inner[cutting.index].collectives > 0;
    const bool barred = cutting == part.batch || splits_rows ||
                        (axis.duty == Duty::kSamples && cuts_weight(part, cutting)) ||
                        (axis.duty == Duty::kWeights && is_along_samples(part, cutting) &&
                         !cuts_weight(part, cutting));
    if (!barred) options.push_back(cutting);
  }
  return options;
}

class Chooser {
 public:
  Chooser(const Estimator& estimator, Spreading& spreading)
      : estimator_(estimator), sketch_(estimator.sketch()), spreading_(spreading) {
    for (const Part& part : sketch_.parts) {
      if (part.kind == Part::Kind::kProduct && part.weight >= 0)
        largest_weight_ = std::max(largest_weight_, part.inputs[part.weight].elements);
    }
  }

  // `options` are each part's, for axis `a`.
  bool settle(size_t a, const std::vector<std::vector<Cutting>>& options) {
    std::vector<int> sizes;
    std::vector<CostTable> tables;
    for (int p = 0; p < std::ssize(options); ++p) {
      sizes.push_back(static_cast<int>(options[p].size()));
      if (sizes[p] == 1) continue;
      CostTable& table = tables.emplace_back(CostTable{{p}});
      for (Cutting cutting : options[p]) table.costs.push_back(cost_of(p, a, cutting));
    }
    for (const Edge& edge : sketch_.edges) {
      if (sizes[edge.from] * sizes[edge.to] > 1) tables.push_back(table_of(edge, a, options));
    }
    const Minimum best = minimise(sizes, std::move(tables));
    for (size_t p = 0; p < options.size(); ++p) spreading_.cuts[p][a] = options[p][best.choices[p]];
    return best.exact;
  }

 private:
  Cuttings with(int part, size_t a, Cutting cutting) const {
    Cuttings cuts = spreading_.cuts[part];
    cuts[a] = cutting;
    return cuts;
  }

  double cost_of(int p, size_t a, Cutting cutting) const {
    const Part& part = sketch_.parts[p];
    const PartLoad load = estimator_.load(part, with(p, a, cutting), spreading_);
    if (!load.possible && cutting.index >= 0) return kImpossible;
    double seconds = load.compute.both() + load.talk.both();
    for (const WeightShare& weight : load.weights) {
      const WeightLoad own = estimator_.load(weight, {}, spreading_.micro_batches);
      const double hidden = estimator_.timing().rates().overlap * load.compute.backward;
      seconds += std::max(own.beside.both() - hidden, 0.0) +
                 (own.step_talk + own.step_compute) / spreading_.micro_batches;
    }
    const Duty duty = spreading_.mesh[a].duty;
    const bool has_large_weight =
        part.weight >= 0 && part.inputs[part.weight].elements * kSmallWeight >= largest_weight_;
    if ((duty == Duty::kWeights || duty == Duty::kWeightsAndSamples) && has_large_weight &&
        !cuts_weight(part, cutting))
      seconds += kAgainstDuty;
    // These two axes are also there to make what is kept smaller.
    if ((duty == Duty::kSamples || duty == Duty::kWeightsAndSamples) && cutting.index < 0)
      seconds += 4 *
                 estimator_.timing().collective(TransferKind::kAllGather, load.transient,
                                                {spreading_.mesh[a].axis}) *
                 (part.is_heavy() || load.kept[0] > 0 ? 1 : 0);
    return seconds * part.copies;
  }

  CostTable table_of(const Edge& edge, size_t a,
                     const std::vector<std::vector<Cutting>>& options) const {
    const auto cost = [&](Cutting from, Cutting to) {
      const EdgeLoad load =
          estimator_.load(edge, with(edge.from, a, from), with(edge.to, a, to), spreading_);
      return edge.copies *
             (load.talk.both() - load.hidden * estimator_.timing().rates().overlap / 2);
    };
    const auto [low, high] = std::minmax(edge.from, edge.to);
    CostTable table{low == high ? std::vector{low} : std::vector{low, high}};
    for (Cutting first : options[low]) {
      if (low == high) {
        table.costs.push_back(cost(first, first));
        continue;
      }
      for (Cutting second : options[high])
        table.costs.push_back(low == edge.from ? cost(first, second) : cost(second, first));
    }
    return table;
  }

  const Estimator& estimator_;
  const Sketch& sketch_;
  Spreading& spreading_;
  double largest_weight_ = 0;
};

std::vector<std::vector<Cutting>> options_of(const Sketch& sketch, const MeshAxis& axis,
                                             const Pins& pins) {
  std::vector<std::vector<Cutting>> options;
  for (const Part& part : sketch.parts) options.push_back(options_of(part, axis, pins));
  return options;
}

Spreading uncut(const Sketch& sketch, const Mesh& mesh, int micro_batches) {
  return {mesh, micro_batches, std::vector(sketch.parts.size(), Cuttings(mesh.size()))};
}

}  // namespace

Pins pins_of(const Sketch& sketch, int stage_ranks) {
  Pins pins;
  for (int n = 0; n < std::ssize(sketch.ir->nodes); ++n) {
    const Node& node = sketch.ir->nodes[n];
    if (!node.marks || node.marks->in_strategy.empty()) continue;
    const int part = sketch.part_of[n];
    if (part >= 0 && sketch.parts[part].node != n) continue;
    pins[n] = cut_of_strategy(*sketch.ir, node, rule_of(*sketch.ir, node), node.marks->in_strategy,
                              stage_ranks);
  }
  return pins;
}

bool has_experts(const Part& part) {
  return part.kind == Part::Kind::kProduct && part.weight >= 0 && !part.product.batch.empty() &&
         cuts_weight(part, {part.product.batch[0]}) && part.product.batch[0] != part.batch.index;
}

Spreading choose_cuts(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                      const Pins& pins, bool& exact) {
  Spreading spreading = uncut(estimator.sketch(), mesh, micro_batches);
  Chooser chooser(estimator, spreading);
  for (size_t a = 0; a < mesh.size(); ++a)
    exact &= chooser.settle(a, options_of(estimator.sketch(), mesh[a], pins));
  return spreading;
}

std::vector<Spreading> all_cuts(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                                const Pins& pins, size_t most) {
  const Sketch& sketch = estimator.sketch();
  std::vector<Spreading> all = {uncut(sketch, mesh, micro_batches)};
  for (size_t a = 0; a < mesh.size(); ++a) {
    const auto options = options_of(sketch, mesh[a], pins);
    size_t count = all.size();
    for (size_t p = 0; p < options.size(); ++p) {
      if (sketch.parts[p].kind != Part::Kind::kView && (count *= options[p].size()) > most)
        return {};
    }
    std::vector<Spreading> more;
    for (size_t number = 0; number < count; ++number) {
      Spreading& spreading = more.emplace_back(all[number % all.size()]);
      auto chosen = options;
      size_t rest = number / all.size();
      for (size_t p = 0; p < options.size(); ++p) {
        if (sketch.parts[p].kind == Part::Kind::kView) continue;
        chosen[p] = {options[p][rest % options[p].size()]};
        rest /= options[p].size();
      }
      Chooser(estimator, spreading).settle(a, chosen);
    }
    all = std::move(more);
  }
  return all;
}

}  // namespace shardwright::internal
