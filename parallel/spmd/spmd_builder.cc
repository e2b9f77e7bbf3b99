#include "parallel/spmd/spmd_builder.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

bool is_micro_batched(const TensorLayout& layout) {
  return has_micro_batch_axis(sharded_axes(layout));
}
bool varies_by_micro_batch(const TensorLayout& layout) {
  return is_micro_batched(layout) || has_micro_batch_axis(layout.partial);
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

ScheduleSlot SpmdBuilder::schedule_slot_of(const Node& node, bool in_loop) const {
  const Role role = node.origin.role;
  if (role == Role::kInit) return {Phase::kInit};
  const bool by_role = !looped_ || in_loop || role > Role::kBackward;
  ScheduleSlot schedule_slot =
      by_role ? ScheduleSlot{phase_of(role), node.origin.virtual_stage} : ScheduleSlot();
  for (int input : node.inputs) {
    if (in_loop && (*this)[input].ready.phase > Phase::kBackward) refuse_loop(node, input);
    schedule_slot = std::max(schedule_slot, (*this)[input].ready);
  }
  return schedule_slot;
}

void SpmdBuilder::refuse_loop(const Node& node, int late_value) const {
  // Walks back to the node that sums over the batch, or that needs the batch in one piece.
  const auto is_batch_wide = [&](int value) {
    return (*this)[value].ready.phase > Phase::kBackward ||
           has_micro_batch_axis((*this)[value].layout.partial);
  };
  const Node* culprit = nullptr;
  for (int value = late_value; value >= 0;) {
    culprit = &spmd_.nodes[(*this)[value].node].node;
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

int SpmdBuilder::append(SpmdNode node, SpmdValue output) {
  output.node = static_cast<int>(spmd_.nodes.size());
  node.node.outputs = {static_cast<int>(spmd_.values.size())};
  spmd_.values.push_back(std::move(output));
  spmd_.nodes.push_back(std::move(node));
  return spmd_.nodes.back().node.outputs[0];
}

std::vector<int> SpmdBuilder::add(Node node, NodeSharding sharding,
                                  const std::vector<DType>& dtypes,
                                  const std::vector<TensorLayout>& layouts, bool free,
                                  bool in_loop) {
  const ScheduleSlot schedule_slot =
      schedule_slot_of(node, in_loop || varies_by_micro_batch(layouts[0]));
  // A constant is made where it is read, and so is never the reason to wait.
  const ScheduleSlot ready = node.inputs.empty() ? ScheduleSlot() : schedule_slot;
  node.outputs.clear();
  for (size_t k = 0; k < layouts.size(); ++k) {
    node.outputs.push_back(static_cast<int>(spmd_.values.size()));
    spmd_.values.push_back(
        {dtypes[k], layouts[k], node.origin.stage, ready, static_cast<int>(spmd_.nodes.size())});
  }
  // What is written over a tensor is read only by a later task.
  for (size_t k = 0; k < node.op->overwritten.size(); ++k) {
    const int input = node.inputs[node.op->overwritten[k]];
    SpmdValue& output = spmd_.values[node.outputs[k]];
    output.storage = (*this)[input].storage >= 0 ? (*this)[input].storage : input;
    ++output.ready.round;
  }
  spmd_.nodes.push_back({std::move(node), std::move(sharding), schedule_slot, free});
  return spmd_.nodes.back().node.outputs;
}

int SpmdBuilder::feed(const std::string& name, DType dtype, const TensorLayout& layout, int stage) {
  const auto value = static_cast<int>(spmd_.values.size());
  spmd_.values.push_back({dtype, layout, stage});
  add_port(PortKind::kFeed, name, value);
  return value;
}

void SpmdBuilder::add_port(PortKind kind, std::string name, int value) {
  spmd_.ports.push_back({kind, std::move(name), value});
}

int SpmdBuilder::accumulate(int value) {
  const SpmdValue from = (*this)[value];
  const TensorLayout layout = with_partial(from.layout, device_axes(from.layout.partial));
  for (int made : converted_[value]) {
    if ((*this)[made].layout == layout) return made;
  }
  const Origin origin = spmd_.nodes[from.node].node.origin;
  // Sums over micro-batches are not rounded to 16 bits on the way.
  const Shape shape = global_shape(layout);
  const TensorType total{widen(from.dtype), shape};
  const Attrs attrs = {{"combiner", static_cast<int64_t>(from.layout.combiner)},
                       {"shape", shape},
                       {"dtype", total.dtype}};
  const int start = append({make_node("Neutral", attrs, {}, {}, origin), layout.dims},
                           {total.dtype, layout, from.stage});
  const ScheduleSlot after{Phase::kEpilogue};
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

int SpmdBuilder::cast(int value, DType dtype) {
  for (int made : converted_[value]) {
    if ((*this)[made].dtype == dtype) return made;
  }
  const SpmdValue from = (*this)[value];
  Node node =
      make_node("Cast", {{"dtype", dtype}}, {value}, {{from.dtype, global_shape(from.layout)}},
                spmd_.nodes[from.node].node.origin);
  const int result = append({std::move(node), from.layout.dims, from.ready},
                            {dtype, from.layout, from.stage, from.ready});
  converted_[value].push_back(result);
  return result;
}

// The first task of pipeline rank `to` that comes after the task `sent` of pipeline rank `from`.
ScheduleSlot SpmdBuilder::arrival(ScheduleSlot sent, int from, int to) const {
  if (sent.in_loop() && (sent.phase == Phase::kForward) == (to > from)) return sent;
  if (!sent.in_loop() || sent.round + 1 < how_.virtual_stages) return {sent.phase, sent.round + 1};
  return {sent.phase == Phase::kForward ? Phase::kBackward : Phase::kEpilogue};
}

// Replicas of a large activation each send a part, and their receivers gather it. That takes the
// load off the network between hosts.
int SpmdBuilder::send(int value, const TensorLayout& layout, const Origin& reader) {
  constexpr int64_t kWorthACollective = 1 << 20;
  TensorLayout sent = layout;
  if ((*this)[value].layout == layout && layout.partial.empty() && (*this)[value].ready.in_loop() &&
      element_count(local_shape(layout, {})) >= kWorthACollective) {
    const auto replicas =
        subtract({{how_.stage_ranks, 1}}, as_set(device_axes(sharded_axes(layout))));
    if (replicas && !replicas->empty()) sent = shard_further(layout, *replicas).value_or(layout);
  }
  return move(value, {TransferKind::kSend, sent, exchange_group((*this)[value].layout, sent)},
              reader.stage, reader);
}

int SpmdBuilder::move(int value, const Move& move, int stage, const Origin& reader) {
  for (int made : converted_[value]) {
    if ((*this)[made].layout == move.to && (*this)[made].stage == stage) return made;
  }
  const SpmdValue from = (*this)[value];
  const bool enters_loop = is_micro_batched(move.to) && !is_micro_batched(from.layout);
  const bool leaves_loop = is_micro_batched(from.layout) && !is_micro_batched(move.to);
  Node node{.op = &builtin_op("Transfer"), .inputs = {value}, .origin = reader};
  node.origin.virtual_stage = 0;  // A reader in an earlier round may come to share it.
  // Without a loop, a parameter is resharded where it is read, and does not wait in memory.
  const bool with_reader =
      enters_loop || (!looped_ && stage == from.stage && from.ready == ScheduleSlot());
  const ScheduleSlot schedule_slot = with_reader ? schedule_slot_of(node, enters_loop) : from.ready;
  ScheduleSlot ready = leaves_loop ? ScheduleSlot{Phase::kEpilogue} : schedule_slot;
  if (with_reader && !enters_loop && move.kind == TransferKind::kAllGather && how_.zero > 0 &&
      schedule_slot.in_loop())
    spmd_.paced[static_cast<int>(spmd_.transfers.size())] = Pace::kGather;
  if (stage != from.stage) ready = arrival(ready, from.stage, stage);
  return converted_[value].emplace_back(
      add_transfer(value, move, stage, reader, schedule_slot, ready));
}

int SpmdBuilder::add_transfer(int value, const Move& move, int stage, const Origin& reader,
                              ScheduleSlot schedule_slot, ScheduleSlot ready) {
  const SpmdValue from = (*this)[value];
  const auto transfer = static_cast<int>(spmd_.transfers.size());
  Node node{.op = &builtin_op("Transfer"),
            .attrs = {{"transfer", int64_t{transfer}}},
            .inputs = {value},
            .origin = reader};
  node.origin.stage = from.stage;
  spmd_.transfers.push_back({move.kind, reader.name, schedule_slot.phase, from.dtype, from.layout,
                             move.to, from.stage, stage, move.group});
  return append({std::move(node), {}, schedule_slot, false, transfer},
                {from.dtype, move.to, stage, ready});
}

int SpmdBuilder::reshard_in_stage(int value, const TensorLayout& layout, const Origin& reader) {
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

int SpmdBuilder::convert(int value, const TensorLayout& layout, const Origin& reader) {
  const auto now = [&]() -> const TensorLayout& { return (*this)[value].layout; };
  if (has_micro_batch_axis(now().partial) && !has_micro_batch_axis(layout.partial))
    value = accumulate(value);
  if (is_micro_batched(now()) && !same_micro_batches(now(), layout)) {
    TensorLayout whole_batch = {.dims = layout.dims};
    for (DimLayout& dim : whole_batch.dims) dim = device_part(dim);
    value = reshard_in_stage(value, whole_batch, reader);
  }
  if ((*this)[value].stage != reader.stage) {
    if (now().partial != layout.partial)
      value = reshard_in_stage(value, {.dims = now().dims}, reader);
    // What every micro-batch reads a part of is sent once.
    value = send(value, same_micro_batches(now(), layout) ? layout : now(), reader);
  }
  return reshard_in_stage(value, layout, reader);
}

int SpmdBuilder::borrow(int value, const TensorLayout& layout, const Origin& reader, Pace pace) {
  const std::vector<Move> moves = reshard((*this)[value].layout, layout);
  if (moves.size() != 1 || !same_micro_batches((*this)[value].layout, layout) ||
      (*this)[value].stage != reader.stage)
    return convert(value, layout, reader);
  const ScheduleSlot schedule_slot{phase_of(reader.role), reader.virtual_stage};
  std::vector<int>& copies = borrowed_[{value, schedule_slot}];
  for (int copy : copies) {
    if ((*this)[copy].layout == layout) return copy;
  }
  spmd_.paced[static_cast<int>(spmd_.transfers.size())] = pace;
  return copies.emplace_back(
      add_transfer(value, moves[0], reader.stage, reader, schedule_slot, schedule_slot));
}

int SpmdBuilder::scatter(int value, const TensorLayout& layout, const AxisList& axes, bool at_once,
                         const Origin& reader) {
  if (!at_once && has_micro_batch_axis((*this)[value].layout.partial)) value = accumulate(value);
  const TensorLayout from = (*this)[value].layout;
  std::optional<AxisList> rest = subtract(device_axes(from.partial), as_set(axes));
  if (!rest || is_micro_batched(from)) return value;
  const std::vector<Move> moves = reshard(with_partial(from, axes), layout);
  if (moves.size() != 1 || moves[0].kind != TransferKind::kReduceScatter) return value;
  if (has_micro_batch_axis(from.partial)) rest->push_back(from.partial.back());
  if (at_once) spmd_.paced[static_cast<int>(spmd_.transfers.size())] = Pace::kScatter;
  const ScheduleSlot schedule_slot = (*this)[value].ready;
  return add_transfer(value, {moves[0].kind, with_partial(layout, *rest), moves[0].group},
                      (*this)[value].stage, reader, schedule_slot, schedule_slot);
}

void SpmdBuilder::move_to_prologue(int value) {
  spmd_.nodes[(*this)[value].node].schedule_slot = spmd_.values[value].ready = {};
}

int SpmdBuilder::preserve(int value, Origin origin) {
  const SpmdValue from = (*this)[value];
  if (from.node < 0 || spmd_.nodes[from.node].schedule_slot.phase != Phase::kInit) return value;
  origin.role = Role::kForward;
  return add(make_node("Identity", {}, {value}, {{from.dtype, global_shape(from.layout)}}, origin),
             from.layout.dims, {from.dtype}, {from.layout})[0];
}

int SpmdBuilder::add_once(int value, const AxisList& axes, const Origin& reader) {
  const SpmdValue from = (*this)[value];
  const Attrs attrs = {{"digit", std::ssize(spmd_.arguments)}};
  spmd_.arguments.push_back({0, {block_count(axes), axes}});
  return add(make_node("Once", attrs, {value}, {{from.dtype, global_shape(from.layout)}}, reader),
             from.layout.dims, {from.dtype},
             {with_partial(from.layout, joined(from.layout.partial, axes))})[0];
}

// The broadcast is an all-reduce to which the other replicas add zeros, which rounds nothing.
int SpmdBuilder::reconcile(int value, Origin reader) {
  if (broadcast_.contains(value)) return reconciled(value);
  const AxisList axes = replicas_.divergent_axes(value);
  if (axes.empty()) return value;
  const TensorLayout layout = (*this)[value].layout;
  reader.role = Role::kOptimizer;
  reader.virtual_stage = 0;
  const int first = add_once(value, axes, reader);
  // In a task of their own, a step's broadcasts can go in one bucket.
  ++spmd_.values[first].ready.round;
  const int same = reshard_in_stage(first, layout, reader);
  replicas_.note_identical(same);
  return broadcast_[value] = same;
}

int SpmdBuilder::reconciled(int value) const {
  const auto found = broadcast_.find(value);
  return found == broadcast_.end() ? value : found->second;
}

}  // namespace shardwright::internal
