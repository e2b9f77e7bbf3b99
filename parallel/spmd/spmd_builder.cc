#include "parallel/spmd/spmd_builder.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

bool is_cut_in_time(const TensorLayout& layout) { return has_time(cut_axes(layout)); }
bool varies_in_time(const TensorLayout& layout) {
  return is_cut_in_time(layout) || has_time(layout.partial);
}

Phase phase_of(Role role) {
  if (role == Role::kForward) return Phase::kForward;
  if (role == Role::kBackward) return Phase::kBackward;
  return role == Role::kOptimizer ? Phase::kEpilogue : Phase::kUpdate;
}

TensorLayout with_partial(TensorLayout layout, AxisList partial) {
  layout.partial = as_set(std::move(partial));
  if (layout.partial.empty()) layout.combiner = Combiner::kSum;
  return layout;
}

// One of the planner's own ops, on operands of the given types.
Node make_node(std::string_view op, Attrs attrs, std::vector<int> inputs, const Types& types,
               const Origin& origin) {
  const Node node{.op = &builtin_op(op), .attrs = std::move(attrs)};
  Node made = std::move(apply_alone(node, types, origin)->nodes.back());
  made.inputs = std::move(inputs);
  return made;
}

}  // namespace

Moment SpreadBuilder::moment_of(const Node& node, bool in_loop) const {
  const Role role = node.origin.role;
  if (role == Role::kInit) return {Phase::kInit};
  const bool by_role = !looped_ || in_loop || role > Role::kBackward;
  Moment moment = by_role ? Moment{phase_of(role), node.origin.round} : Moment();
  for (int input : node.inputs) {
    if (in_loop && (*this)[input].ready.phase > Phase::kBackward) refuse_loop(node, input);
    moment = std::max(moment, (*this)[input].ready);
  }
  return moment;
}

void SpreadBuilder::refuse_loop(const Node& node, int late_value) const {
  // Walks back to the node that sums over the batch, or that needs the batch in one piece.
  const auto is_batch_wide = [&](int value) {
    return (*this)[value].ready.phase > Phase::kBackward || has_time((*this)[value].layout.partial);
  };
  const Node* culprit = nullptr;
  for (int value = late_value; value >= 0;) {
    culprit = &spread_.nodes[(*this)[value].node].node;
    // The earliest such input is the cause of any later one.
    value = -1;
    for (const int input : culprit->inputs) {
      if (is_batch_wide(input) && (value < 0 || input < value)) value = input;
    }
  }
  throw NeedsWholeBatch(fmt::format(
      "{}: it computes a value of the whole batch, which {}{} needs while there are micro-batches "
      "still to run. Plan with num_micro_batches=1, or keep samples apart until a final sum or "
      "mean.",
      describe(culprit->origin), node.origin.role == Role::kForward ? "" : "the gradient of ",
      describe(Origin{.name = node.origin.name, .op = node.origin.op})));
}

int SpreadBuilder::append(SpreadNode node, SpreadValue output) {
  output.node = static_cast<int>(spread_.nodes.size());
  node.node.outputs = {static_cast<int>(spread_.values.size())};
  spread_.values.push_back(std::move(output));
  spread_.nodes.push_back(std::move(node));
  return spread_.nodes.back().node.outputs[0];
}

std::vector<int> SpreadBuilder::add(Node node, Cut cut, const std::vector<DType>& dtypes,
                                    const std::vector<TensorLayout>& layouts, bool free,
                                    bool in_loop) {
  const Moment moment = moment_of(node, in_loop || varies_in_time(layouts[0]));
  // A constant is made where it is read, and so is never the reason to wait.
  const Moment ready = node.inputs.empty() ? Moment() : moment;
  node.outputs.clear();
  for (size_t k = 0; k < layouts.size(); ++k) {
    node.outputs.push_back(static_cast<int>(spread_.values.size()));
    spread_.values.push_back(
        {dtypes[k], layouts[k], node.origin.stage, ready, static_cast<int>(spread_.nodes.size())});
  }
  // What is written over a tensor is read only by a later task.
  for (size_t k = 0; k < node.op->overwritten.size(); ++k) {
    const int input = node.inputs[node.op->overwritten[k]];
    SpreadValue& output = spread_.values[node.outputs[k]];
    output.storage = (*this)[input].storage >= 0 ? (*this)[input].storage : input;
    ++output.ready.round;
  }
  spread_.nodes.push_back({std::move(node), std::move(cut), moment, free});
  return spread_.nodes.back().node.outputs;
}

int SpreadBuilder::feed(const std::string& name, DType dtype, const TensorLayout& layout,
                        int stage) {
  const auto value = static_cast<int>(spread_.values.size());
  spread_.values.push_back({dtype, layout, stage});
  add_port(PortKind::kFeed, name, value);
  return value;
}

void SpreadBuilder::add_port(PortKind kind, std::string name, int value) {
  spread_.ports.push_back({kind, std::move(name), value});
}

int SpreadBuilder::accumulate(int value) {
  const SpreadValue from = (*this)[value];
  const TensorLayout layout = with_partial(from.layout, without_time(from.layout.partial));
  for (int made : converted_[value]) {
    if ((*this)[made].layout == layout) return made;
  }
  const Origin origin = spread_.nodes[from.node].node.origin;
  // Sums over micro-batches are not rounded to 16 bits on the way.
  const Shape shape = global_shape(layout);
  const TensorType total{widen(from.dtype), shape};
  const Attrs attrs = {{"combiner", static_cast<int64_t>(from.layout.combiner)},
                       {"shape", shape},
                       {"dtype", total.dtype}};
  const int start = append({make_node("Neutral", attrs, {}, {}, origin), layout.dims},
                           {total.dtype, layout, from.stage});
  const Moment after{Phase::kEpilogue};
  int sum =
      append({make_node("Accumulate", attrs, {start, value}, {total, {from.dtype, shape}}, origin),
              layout.dims, from.ready},
             {total.dtype, layout, from.stage, after, -1, start});
  if (total.dtype != from.dtype) {
    sum = append(
        {make_node("Cast", {{"dtype", from.dtype}}, {sum}, {total}, origin), layout.dims, after},
        {from.dtype, layout, from.stage, after});
  }
  converted_[value].push_back(sum);
  return sum;
}

int SpreadBuilder::cast(int value, DType dtype) {
  for (int made : converted_[value]) {
    if ((*this)[made].dtype == dtype) return made;
  }
  const SpreadValue from = (*this)[value];
  Node node =
      make_node("Cast", {{"dtype", dtype}}, {value}, {{from.dtype, global_shape(from.layout)}},
                spread_.nodes[from.node].node.origin);
  const int result = append({std::move(node), from.layout.dims, from.ready},
                            {dtype, from.layout, from.stage, from.ready});
  converted_[value].push_back(result);
  return result;
}

// The first task of block `to` that comes after the task `sent` of block `from`.
Moment SpreadBuilder::arrival(Moment sent, int from, int to) const {
  if (sent.in_loop() && (sent.phase == Phase::kForward) == (to > from)) return sent;
  if (!sent.in_loop() || sent.round + 1 < how_.rounds) return {sent.phase, sent.round + 1};
  return {sent.phase == Phase::kForward ? Phase::kBackward : Phase::kEpilogue};
}

// Replicas of a large activation each send a part, and their receivers gather it. That takes the
// load off the network between hosts.
int SpreadBuilder::send(int value, const TensorLayout& layout, const Origin& reader) {
  constexpr int64_t kWorthACollective = 1 << 20;
  TensorLayout sent = layout;
  if ((*this)[value].layout == layout && layout.partial.empty() && (*this)[value].ready.in_loop() &&
      element_count(local_shape(layout, {})) >= kWorthACollective) {
    const auto replicas = subtract({{how_.stage_ranks, 1}}, as_set(without_time(cut_axes(layout))));
    if (replicas && !replicas->empty()) sent = cut_further(layout, *replicas).value_or(layout);
  }
  return move(value, {TransferKind::kSend, sent, exchange_group((*this)[value].layout, sent)},
              reader.stage, reader);
}

int SpreadBuilder::move(int value, const Move& move, int stage, const Origin& reader) {
  for (int made : converted_[value]) {
    if ((*this)[made].layout == move.to && (*this)[made].stage == stage) return made;
  }
  const SpreadValue from = (*this)[value];
  const bool enters_loop = is_cut_in_time(move.to) && !is_cut_in_time(from.layout);
  const bool leaves_loop = is_cut_in_time(from.layout) && !is_cut_in_time(move.to);
  Node node{.op = &builtin_op("Transfer"), .inputs = {value}, .origin = reader};
  node.origin.round = 0;  // A reader in an earlier round may come to share it.
  // Without a loop, a parameter is resharded where it is read, and does not wait in memory.
  const bool with_reader =
      enters_loop || (!looped_ && stage == from.stage && from.ready == Moment());
  const Moment moment = with_reader ? moment_of(node, enters_loop) : from.ready;
  Moment ready = leaves_loop ? Moment{Phase::kEpilogue} : moment;
  if (with_reader && !enters_loop && move.kind == TransferKind::kAllGather && how_.zero > 0 &&
      moment.in_loop())
    spread_.paced[static_cast<int>(spread_.transfers.size())] = Pace::kGather;
  if (stage != from.stage) ready = arrival(ready, from.stage, stage);
  return converted_[value].emplace_back(add_transfer(value, move, stage, reader, moment, ready));
}

int SpreadBuilder::add_transfer(int value, const Move& move, int stage, const Origin& reader,
                                Moment moment, Moment ready) {
  const SpreadValue from = (*this)[value];
  const auto transfer = static_cast<int>(spread_.transfers.size());
  Node node{.op = &builtin_op("Transfer"),
            .attrs = {{"transfer", int64_t{transfer}}},
            .inputs = {value},
            .origin = reader};
  node.origin.stage = from.stage;
  spread_.transfers.push_back({move.kind, reader.name, moment.phase, from.dtype, from.layout,
                               move.to, from.stage, stage, move.group});
  return append({std::move(node), {}, moment, false, transfer},
                {from.dtype, move.to, stage, ready});
}

int SpreadBuilder::reshard_in_stage(int value, const TensorLayout& layout, const Origin& reader) {
  if ((*this)[value].layout == layout) return value;
  // NCCL reduces no 16-bit integers.
  const DType dtype = (*this)[value].dtype;
  if (is_integer(dtype) && size_of(dtype) == 2 && (*this)[value].layout.partial != layout.partial) {
    return cast(reshard_in_stage(cast(value, DType::kInt32), layout, reader), dtype);
  }
  for (const Move& step : reshard((*this)[value].layout, layout))
    value = move(value, step, (*this)[value].stage, reader);
  return value;
}

int SpreadBuilder::convert(int value, const TensorLayout& layout, const Origin& reader) {
  const auto now = [&]() -> const TensorLayout& { return (*this)[value].layout; };
  if (has_time(now().partial) && !has_time(layout.partial)) value = accumulate(value);
  if (is_cut_in_time(now()) && !same_time(now(), layout)) {
    TensorLayout whole_batch = {.dims = layout.dims};
    for (DimLayout& dim : whole_batch.dims) dim = device_part(dim);
    value = reshard_in_stage(value, whole_batch, reader);
  }
  if ((*this)[value].stage != reader.stage) {
    if (now().partial != layout.partial)
      value = reshard_in_stage(value, {.dims = now().dims}, reader);
    // What every micro-batch reads a part of is sent once.
    value = send(value, same_time(now(), layout) ? layout : now(), reader);
  }
  return reshard_in_stage(value, layout, reader);
}

int SpreadBuilder::borrow(int value, const TensorLayout& layout, const Origin& reader, Pace pace) {
  const std::vector<Move> moves = reshard((*this)[value].layout, layout);
  if (moves.size() != 1 || !same_time((*this)[value].layout, layout) ||
      (*this)[value].stage != reader.stage)
    return convert(value, layout, reader);
  const Moment moment{phase_of(reader.role), reader.round};
  std::vector<int>& copies = borrowed_[{value, moment}];
  for (int copy : copies) {
    if ((*this)[copy].layout == layout) return copy;
  }
  spread_.paced[static_cast<int>(spread_.transfers.size())] = pace;
  return copies.emplace_back(add_transfer(value, moves[0], reader.stage, reader, moment, moment));
}

int SpreadBuilder::scatter(int value, const TensorLayout& layout, const AxisList& axes,
                           bool at_once, const Origin& reader) {
  if (!at_once && has_time((*this)[value].layout.partial)) value = accumulate(value);
  const TensorLayout from = (*this)[value].layout;
  std::optional<AxisList> rest = subtract(without_time(from.partial), as_set(axes));
  if (!rest || is_cut_in_time(from)) return value;
  const std::vector<Move> moves = reshard(with_partial(from, axes), layout);
  if (moves.size() != 1 || moves[0].kind != TransferKind::kReduceScatter) return value;
  if (has_time(from.partial)) rest->push_back(from.partial.back());
  if (at_once) spread_.paced[static_cast<int>(spread_.transfers.size())] = Pace::kScatter;
  const Moment moment = (*this)[value].ready;
  return add_transfer(value, {moves[0].kind, with_partial(layout, *rest), moves[0].group},
                      (*this)[value].stage, reader, moment, moment);
}

void SpreadBuilder::move_to_prologue(int value) {
  spread_.nodes[(*this)[value].node].moment = spread_.values[value].ready = {};
}

int SpreadBuilder::preserve(int value, Origin origin) {
  const SpreadValue from = (*this)[value];
  if (from.node < 0 || spread_.nodes[from.node].moment.phase != Phase::kInit) return value;
  origin.role = Role::kForward;
  return add(make_node("Identity", {}, {value}, {{from.dtype, global_shape(from.layout)}}, origin),
             from.layout.dims, {from.dtype}, {from.layout})[0];
}

int SpreadBuilder::add_once(int value, const AxisList& axes, const Origin& reader) {
  const SpreadValue from = (*this)[value];
  const Attrs attrs = {{"digit", std::ssize(spread_.arguments)}};
  spread_.arguments.push_back({0, {block_count(axes), axes}});
  return add(make_node("Once", attrs, {value}, {{from.dtype, global_shape(from.layout)}}, reader),
             from.layout.dims, {from.dtype},
             {with_partial(from.layout, joined(from.layout.partial, axes))})[0];
}

// The broadcast is an all-reduce to which the other replicas add zeros, which rounds nothing.
int SpreadBuilder::reconcile(int value, Origin reader) {
  if (broadcast_.contains(value)) return reconciled(value);
  const AxisList axes = replicas_.divergent_axes(value);
  if (axes.empty()) return value;
  const TensorLayout layout = (*this)[value].layout;
  reader.role = Role::kOptimizer;
  reader.round = 0;
  const int first = add_once(value, axes, reader);
  // In a task of their own, a step's broadcasts can go in one bucket.
  ++spread_.values[first].ready.round;
  const int same = reshard_in_stage(first, layout, reader);
  replicas_.note_identical(same);
  return broadcast_[value] = same;
}

int SpreadBuilder::reconciled(int value) const {
  const auto found = broadcast_.find(value);
  return found == broadcast_.end() ? value : found->second;
}

}  // namespace shardwright::internal
