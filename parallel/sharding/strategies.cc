#include "parallel/sharding/strategies.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "parallel/layout/factors.h"
#include "parallel/pipeline/stages.h"
#include "parallel/plan/batch_sizes.h"

namespace shardwright::internal {
namespace {

// One strategy of one node, and the errors about it.
class Reading {
 public:
  Reading(const Ir& ir, const Node& node, const Strategy& strategy, int ranks, const char* what)
      : ir_(ir), node_(node), strategy_(strategy), ranks_(ranks), what_(what) {}

  template <typename Refusal = PlanError>
  [[noreturn]] void fail(const std::string& why) const {
    throw Refusal(
        fmt::format("{}: the {} {} {}", describe(node_.origin), what_, to_string(strategy_), why));
  }

  // "input 1", and then the name that the user gave it, if there is one.
  std::string label(std::string_view noun, size_t i) const {
    // The search tries strategies on nodes that have no marks.
    const Marks none;
    const Marks& marks = node_.marks ? *node_.marks : none;
    const std::vector<std::string>& names =
        noun == "input" ? marks.input_names : marks.output_names;
    return i < names.size() ? fmt::format("{} {} \"{}\"", noun, i, names[i])
                            : fmt::format("{} {}", noun, i);
  }
  std::string input(size_t i) const { return label("input", i); }

  // `operands` are the tensors that the strategy's entries stand for.
  void check_form(const std::vector<const Rule::Dims*>& operands, const char* noun) const {
    Strategy whole;
    for (const Rule::Dims* dims : operands) whole.emplace_back(Shape(dims->size(), 1));
    const std::string form = fmt::format(
        "It needs a tuple for each tensor {} and an entry for each dimension, as in {}.", noun,
        to_string(whole));
    if (strategy_.size() != operands.size()) {
      fail(fmt::format("has {} tuple(s) for {} {}(s). {}", strategy_.size(), operands.size(), noun,
                       form));
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (strategy_[i].ndim() == operands[i]->size()) continue;
      fail(fmt::format("has {} entries for the {} dimensions of {}. {}", strategy_[i].ndim(),
                       operands[i]->size(), label(noun, i), form));
    }
  }

  // The axes of a device matrix that ranks fill row-major, with the replicas on a last axis.
  AxisList axes_of_matrix(Shape sizes) const {
    const auto open = std::find(sizes.begin(), sizes.end(), -1);
    if (open != sizes.end()) *open = 1;
    const double needed = std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<>());
    if (needed > ranks_ || ranks_ % static_cast<int64_t>(needed) != 0) {
      fail<DevicesDoNotFit>(fmt::format(
          "needs {} devices, but its stage has {}. The product of its shard counts must divide {}.",
          needed, ranks_, ranks_));
    }
    if (open != sizes.end()) *open = ranks_ / static_cast<int64_t>(needed);
    AxisList axes;
    int64_t stride = ranks_;
    for (int64_t size : sizes) axes.push_back({size, stride /= size});
    return axes;
  }

  // The axes that shard each dimension of a named strategy.
  std::vector<AxisList> named_axes(const Sharding& sharding) const {
    const AxisList matrix = axes_of_matrix(sharding.device_matrix());
    std::vector<AxisList> dims;
    for (const std::vector<int>& names : sharding.axes()) {
      AxisList axes;
      for (int name : names) axes.push_back(matrix[name]);
      dims.push_back(canonical({{1, axes}})[0].axes);
    }
    return dims;
  }

  DimLayout in_blocks(int64_t size, int64_t blocks, const AxisList& axes) const {
    if (size % blocks != 0)
      fail(fmt::format("takes a dimension of {} for {} equal blocks. They must divide it.", size,
                       blocks));
    int64_t grain = shard_grain(size / blocks, block_count(axes));
    // Micro-batches may leave a rank few samples, so a dimension as long as the batch has no grain.
    if (grain > 1 && size == batch_and_seq(ir_).first) grain = 1;
    return canonical({{blocks, {}}, {size / blocks / grain, axes}, {grain, {}}});
  }

 private:
  const Ir& ir_;
  const Node& node_;
  const Strategy& strategy_;
  int ranks_;
  const char* what_;
};

// One dimension of one operand, as the strategy shards it.
struct Place {
  size_t operand = 0;
  size_t dim = 0;
  const std::vector<int>* indices = nullptr;
  int64_t count = 1;
  AxisList axes;  // Only if the strategy is named.
  int64_t blocks = 1;
};

class InStrategy {
 public:
  InStrategy(const Ir& ir, const Node& node, const Rule& rule, const Strategy& strategy, int ranks)
      : reading_(ir, node, strategy, ranks, "strategy"),
        rule_(rule),
        strategy_(strategy),
        owners_(rule.indices.size()) {
    std::vector<const Rule::Dims*> operands;
    // A number among the inputs needs no tuple.
    const bool skip_numbers = strategy.size() != node.inputs.size();
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool is_number =
          rule.inputs[i].empty() && ir.producer(node.inputs[i]).op->is(SourceKind::kFill);
      if (!skip_numbers || !is_number) operands.push_back(&rule.inputs[i]);
    }
    if (node.inputs.empty()) operands.push_back(rule.outputs.data());
    reading_.check_form(operands, "input");
    named_ = std::any_of(strategy.begin(), strategy.end(),
                         [](const Sharding& s) { return s.is_named(); });
    for (size_t i = 0; i < operands.size(); ++i) add_places(i, *operands[i]);
  }

  NodeSharding resolve() {
    // A dimension that is several indices is shared out once the others have fixed theirs.
    for (bool single : {true, false}) {
      for (const Place& place : places_) {
        if ((place.indices->size() == 1) == single) share_out(place);
      }
    }
    if (!named_) lay_out_counts();
    NodeSharding sharding = unsharded(rule_);
    AxisList used;
    for (size_t index = 0; index < sharding.size(); ++index) {
      if (!owners_[index]) continue;
      const Place& owner = *owners_[index];
      if (!independent(used, owner.axes)) {
        reading_.fail(
            fmt::format("shards dimension {} of {} by an axis that also shards another index "
                        "of the op. Give each index axes of its own.",
                        owner.dim, reading_.input(owner.operand)));
      }
      used = joined(used, owner.axes);
      sharding[index] = reading_.in_blocks(rule_.indices[index].extent, owner.blocks, owner.axes);
    }
    return sharding;
  }

 private:
  void add_places(size_t operand, const Rule::Dims& dims) {
    const Sharding& sharding = strategy_[operand];
    if (named_ && !sharding.is_named() && !dims.empty()) {
      reading_.fail("mixes counts and named axes. Write every tuple in one of the two ways.");
    }
    const auto axes =
        sharding.is_named() ? reading_.named_axes(sharding) : std::vector<AxisList>(dims.size());
    for (size_t d = 0; d < dims.size(); ++d) {
      places_.push_back({operand, d, &dims[d], named_ ? block_count(axes[d]) : sharding.counts()[d],
                         axes[d], axes[d].empty() ? 1 : sharding.blocks(d)});
      if (places_.back().blocks > 1 && dims[d].size() > 1) {
        reading_.fail(
            fmt::format("has blocks in dimension {} of {}, which the op takes apart in its own "
                        "way. Mark the op before it.",
                        d, reading_.input(operand)));
      }
    }
  }

  void share_out(Place left) {
    const std::vector<int>& indices = *left.indices;
    for (size_t i = 0; i < indices.size(); ++i) {
      const int index = indices[i];
      const Rule::Index& info = rule_.indices[index];
      std::optional<Place>& owner = owners_[index];
      Place part = left;
      if (i + 1 < indices.size()) {
        part.count = owner ? std::gcd(owner->count, left.count)
                           : std::gcd(info.shardable ? info.extent : 1, left.count);
        left.count /= part.count;
        if (const auto parts = take_prefix(left.axes, part.count))
          std::tie(part.axes, left.axes) = *parts;
      }
      if (part.count > 1 && !info.shardable) {
        reading_.fail(
            fmt::format("shards dimension {} of {} {} ways, but the op must see that "
                        "dimension whole. Leave it unsharded.",
                        part.dim, reading_.input(part.operand), part.count));
      }
      if (owner &&
          (owner->count != part.count || owner->axes != part.axes || owner->blocks != part.blocks))
        disagree(index, *owner, part);
      if (!owner) owner = part;
    }
  }

  [[noreturn]] void disagree(int index, const Place& first, const Place& second) const {
    const Rule::Dims& output = rule_.outputs[0];
    const bool contracted =
        std::none_of(output.begin(), output.end(), [index](const std::vector<int>& dim) {
          return std::find(dim.begin(), dim.end(), index) != dim.end();
        });
    const char* const which = contracted ? "the contracted dimension" : "a shared dimension";
    if (named_ || second.indices->size() > 1) {
      reading_.fail(
          fmt::format("shards {} differently in {} (dimension {}) and {} (dimension "
                      "{}). They must agree.",
                      which, reading_.input(first.operand), first.dim,
                      reading_.input(second.operand), second.dim));
    }
    Strategy mended = strategy_;
    for (const Place& place : places_) {
      if (*place.indices != std::vector<int>{index}) continue;
      Shape counts = mended[place.operand].counts();
      counts[place.dim] = first.count;
      mended[place.operand] = Sharding(counts);
    }
    reading_.fail(
        fmt::format("shards {} {} ways in {} and {} ways in {}. They must agree, as in {}.", which,
                    first.count, reading_.input(first.operand), second.count,
                    reading_.input(second.operand), to_string(mended)));
  }

  // The device matrix lists the indices in order of first appearance.
  void lay_out_counts() {
    std::vector<int> order;
    Shape counts;
    for (const Place& place : places_) {
      for (int index : *place.indices) {
        if (std::find(order.begin(), order.end(), index) != order.end()) continue;
        order.push_back(index);
        counts.push_back(owners_[index]->count);
      }
    }
    const AxisList axes = reading_.axes_of_matrix(counts);
    for (size_t i = 0; i < order.size(); ++i) owners_[order[i]]->axes = as_set({axes[i]});
  }

  Reading reading_;
  const Rule& rule_;
  const Strategy& strategy_;
  bool named_ = false;
  std::vector<Place> places_;
  std::vector<std::optional<Place>> owners_;  // For each index, the first place that shards it.
};

// Axes for `counts` that stay as close to `made` as they can.
std::optional<std::vector<AxisList>> axes_near(const TensorLayout& made, const Shape& counts,
                                               int ranks) {
  std::vector<AxisList> dims;
  AxisList spare = made.partial;
  for (size_t d = 0; d < counts.size(); ++d) {
    const AxisList axes = sharded_axes(made.dims[d]);
    const auto parts = take_prefix(axes, std::gcd(counts[d], block_count(axes)));
    if (!parts) return std::nullopt;
    dims.push_back(parts->first);
    spare = joined(spare, parts->second);
  }
  spare = joined(
      spare, subtract({{ranks, 1}}, joined(sharded_axes(made), made.partial)).value_or(AxisList()));
  for (size_t d = 0; d < counts.size(); ++d) {
    const auto parts = take_prefix(spare, counts[d] / block_count(dims[d]));
    if (!parts) return std::nullopt;
    dims[d] = joined(dims[d], parts->first);
    spare = parts->second;
  }
  return dims;
}

}  // namespace

NodeSharding sharding_of_strategy(const Ir& ir, const Node& node, const Rule& rule,
                                  const Strategy& strategy, int ranks) {
  // A number that has become a setting may still have its empty tuple.
  const bool has_spare = node.inputs.size() == 1 && strategy.size() == 2 && strategy[1].ndim() == 0;
  return InStrategy(ir, node, rule, has_spare ? Strategy{strategy[0]} : strategy, ranks).resolve();
}

std::vector<TensorLayout> layouts_of_out_strategy(const Ir& ir, const Node& node, const Rule& rule,
                                                  const NodeSharding& sharding,
                                                  const Strategy& strategy, int ranks) {
  const Reading reading(ir, node, strategy, ranks, "out_strategy");
  std::vector<const Rule::Dims*> outputs;
  for (size_t k = 0; k + node.op->saved < rule.outputs.size(); ++k)
    outputs.push_back(&rule.outputs[k]);
  reading.check_form(outputs, "output");

  std::vector<TensorLayout> layouts;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const TensorLayout made = output_layout(rule, sharding, k);
    std::vector<AxisList> dims;
    if (strategy[k].is_named()) {
      dims = reading.named_axes(strategy[k]);
    } else {
      for (Axis axis : reading.axes_of_matrix(strategy[k].counts())) dims.push_back({axis});
      dims = axes_near(made, strategy[k].counts(), ranks).value_or(dims);
    }
    TensorLayout& layout = layouts.emplace_back();
    const Shape shape = global_shape(made);
    for (size_t d = 0; d < shape.size(); ++d)
      layout.dims.push_back(reading.in_blocks(shape[d], strategy[k].blocks(d), dims[d]));
  }
  return layouts;
}

}  // namespace shardwright::internal
