#include "parallel/chunking/loop_builder.h"

#include <algorithm>
#include <utility>

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "parallel/chunking/row_loop.h"
#include "parallel/layout/factors.h"
#include "parallel/layout/reshard.h"

namespace shardwright::internal {
namespace {

// The layout in which every rank has one whole chunk of rows.
TensorLayout chunk_layout(TensorLayout layout, const RowDims& dims, int64_t chunk_rows) {
  AxisList axes;
  for (const int dim : dims) {
    axes = joined(std::move(axes), device_axes(sharded_axes(layout.dims[dim])));
    layout.dims[dim] = {Factor{1, {}}};
  }
  layout.dims[dims.back()] = canonical({Factor{chunk_rows * block_count(axes), axes}});
  return layout;
}

class LoopBuilder {
 public:
  LoopBuilder(const SpmdGraph& spmd, const SpmdReaders& readers, const Logits& logits,
              const LoopRequest& request)
      : spmd_(spmd),
        readers_(readers),
        logits_(logits),
        request_(request),
        follows_(spmd.values.size()) {
    loop_.chunk_rows = request.chunk_rows;
    loop_.chunks = request.chunks;
  }

  std::optional<BuiltLoop> run() {
    const std::set<int>& sinks = request_.sinks;
    const std::optional<IgnoredRows>& ignored = request_.ignored;
    if (sinks.empty()) return std::nullopt;
    for (const int sink : sinks) add_with_wide_inputs(sink);
    find_what_follows(sinks);
    if (!add_nodes_between() || !choose_task()) return std::nullopt;
    for (const auto& [n, use] : members_) {
      for (const int input : spmd_.nodes[n].node.inputs) note_gather(input);
    }
    for (const auto& [n, use] : members_) {
      copy_node(n, use);
      // The nodes that make wide values give no result, and may be in a second loop too.
      if (!logits_.wide.contains(spmd_.nodes[n].node.outputs[0])) add_outputs(n, use);
      built_.members.insert(n);
    }
    // Targets that are computed from the logits are not known before the loop.
    if (ignored && !follows_[ignored->value] && !needs_ignored_rows_) {
      loop_.ignored = static_cast<int>(loop_.inputs.size());
      add_input(ignored->value, ignored->dims);
    }
    if (failed_) return std::nullopt;
    Node& node = built_.node.node;
    node.op = &builtin_op("RowLoop");
    node.origin = spmd_.nodes[members_.begin()->first].node.origin;
    node.origin.role = spmd_.nodes[*sinks.rbegin()].node.origin.role;
    node.origin.user_op = nullptr;
    built_.node.loop = std::make_shared<const RowLoop>(std::move(loop_));
    return std::move(built_);
  }

 private:
  bool is_made_inside(int value) const { return members_.contains(spmd_.values[value].node); }

  void add_with_wide_inputs(int n) {
    if (!members_.try_emplace(n, logits_.nodes.at(n)).second) return;
    for (const int input : spmd_.nodes[n].node.inputs) {
      if (logits_.wide.contains(input)) add_with_wide_inputs(spmd_.values[input].node);
    }
  }

  void find_what_follows(const std::set<int>& sinks) {
    for (int n = *sinks.begin(); n < std::ssize(spmd_.nodes); ++n) {
      const Node& node = spmd_.nodes[n].node;
      if (!sinks.contains(n) &&
          std::ranges::none_of(node.inputs, [&](int input) { return follows_[input]; }))
        continue;
      // An update also writes its weight's bfloat16 copy, but that is for the next step.
      for (const int output : node.outputs) {
        if (spmd_.values[output].node == n) follows_[output] = true;
      }
    }
  }

  bool add_nodes_between() {
    std::set<int> between;
    std::vector<int> pending;
    for (const auto& [n, use] : members_) pending.push_back(n);
    while (!pending.empty()) {
      const Node& node = spmd_.nodes[pending.back()].node;
      pending.pop_back();
      for (const int input : node.inputs) {
        const int n = spmd_.values[input].node;
        if (!follows_[input] || members_.contains(n) || !between.insert(n).second) continue;
        if (runs_in_a_library(spmd_.nodes[n])) return false;
        pending.push_back(n);
      }
    }
    return std::ranges::all_of(between, [&](int n) { return add_between(n); });
  }

  // An earlier member has made one of its inputs, which tells what its rows are.
  bool add_between(int n) {
    const std::vector<int>& inputs = spmd_.nodes[n].node.inputs;
    const int input = *std::ranges::find_if(inputs, [&](int each) { return follows_[each]; });
    const int producer = spmd_.values[input].node;
    const std::vector<int>& made = spmd_.nodes[producer].node.outputs;
    const RowDims& dims =
        members_.at(producer).outputs[std::ranges::find(made, input) - made.begin()];
    const std::optional<RowUse> use = dims.empty() ? std::nullopt : row_use(spmd_, n, input, dims);
    if (use) members_[n] = *use;
    return use.has_value();
  }

  // The loop runs in the task of its last member, and what follows from it must wait until then. A
  // message to another stage cannot, nor can a gather that starts before its task does.
  bool choose_task() {
    const SpmdNode& first = spmd_.nodes[members_.begin()->first];
    ScheduleSlot& slot = built_.node.schedule_slot = first.schedule_slot;
    for (const auto& [n, use] : members_) {
      const ScheduleSlot own = spmd_.nodes[n].schedule_slot;
      if (spmd_.nodes[n].node.origin.stage != first.node.origin.stage ||
          (own != slot && !(own.in_loop() && slot.in_loop())))
        return false;
      slot = std::max(slot, own);
    }
    return std::ranges::none_of(spmd_.nodes, [&](const SpmdNode& node) {
      if (node.transfer < 0) return false;
      const int input = node.node.inputs[0];
      const Transfer& transfer = spmd_.transfers[node.transfer];
      return follows_[input] && spmd_.values[input].ready < slot &&
             (transfer.from_stage != transfer.to_stage || spmd_.paced.contains(node.transfer));
    });
  }

  // The value that a chain of views begins with, or the constant at its start.
  int under_views(int value) const {
    for (int n = spmd_.values[value].node; n >= 0; n = spmd_.values[value].node) {
      if (!spmd_.nodes[n].free || spmd_.nodes[n].node.inputs.empty()) break;
      value = spmd_.nodes[n].node.inputs[0];
    }
    return value;
  }

  void note_gather(int input) {
    const int value = under_views(input);
    const int n = spmd_.values[value].node;
    if (n >= 0 && spmd_.nodes[n].transfer >= 0 && !members_.contains(n)) gathered_.insert(value);
  }

  // ZeRO 3 gathers a weight for each pass, and sequence parallelism an activation. A loop that does
  // the work of both passes needs only the later copy.
  int latest_copy(int value) const {
    if (!gathered_.contains(value)) return value;
    const auto source = [&](int each) { return spmd_.nodes[spmd_.values[each].node].node.inputs; };
    for (const int other : gathered_) {
      if (source(other) == source(value) &&
          spmd_.values[other].layout == spmd_.values[value].layout &&
          spmd_.values[other].ready > spmd_.values[value].ready)
        value = other;
    }
    return value;
  }

  int add_value(int value, const RowDims& dims, int node) {
    SpmdValue& made = loop_.body.values.emplace_back(spmd_.values[value]);
    made.node = node;
    made.storage = -1;
    loop_.row_dims.push_back(dims);
    return static_cast<int>(loop_.row_dims.size()) - 1;
  }

  int add_input(int value, const RowDims& dims) {
    failed_ |= !rows_are_outermost(global_shape(spmd_.values[value].layout), dims);
    built_.node.node.inputs.push_back(value);
    return loop_.inputs.emplace_back(add_value(value, dims, -1));
  }

  // The body's value for one of the graph's. A weight's views and the constants are made again in
  // the body, since the loop's own operands must be dense.
  int inside(int value, const RowDims& dims) {
    value = latest_copy(value);
    if (const auto found = inner_.find({value, dims}); found != inner_.end()) return found->second;
    // A member's result that is not found is read by other rows than it was made with.
    failed_ |= is_made_inside(value);
    const int n = spmd_.values[value].node;
    std::optional<RowUse> use;
    if (n >= 0 && spmd_.nodes[n].free && !failed_) {
      const size_t inputs = spmd_.nodes[n].node.inputs.size();
      use = dims.empty() ? RowUse{.inputs = std::vector<RowDims>(inputs), .outputs = {dims}}
                         : row_use(spmd_, n, value, dims);
      // The view itself is made dense if what it views has its rows further in.
      if (use && inputs > 0 &&
          !rows_are_outermost(global_shape(spmd_.values[spmd_.nodes[n].node.inputs[0]].layout),
                              use->inputs[0]))
        use.reset();
    }
    if (!use) return inner_[{value, dims}] = add_input(value, dims);
    copy_node(n, *use);
    return inner_.at({value, dims});
  }

  void copy_node(int n, const RowUse& use) {
    SpmdNode copy = spmd_.nodes[n];
    for (size_t k = 0; k < use.inputs.size(); ++k)
      copy.node.inputs[k] = inside(copy.node.inputs[k], use.inputs[k]);
    const auto number = static_cast<int>(loop_.body.nodes.size());
    for (size_t k = 0; k < use.outputs.size(); ++k) {
      const int output = std::exchange(copy.node.outputs[k],
                                       add_value(copy.node.outputs[k], use.outputs[k], number));
      // No member may read a reduction over the rows, which is not complete before the last chunk.
      if (!use.combiner) inner_[{output, use.outputs[k]}] = copy.node.outputs[k];
    }
    if (copy.transfer >= 0) {
      copy.transfer = add_transfer(spmd_.transfers[copy.transfer], use.inputs[0]);
      copy.node.attrs["transfer"] = int64_t{copy.transfer};
    }
    loop_.body.nodes.push_back(std::move(copy));
    loop_.row_indices.push_back(use.indices);
  }

  int add_transfer(Transfer transfer, const RowDims& dims) {
    transfer.from = chunk_layout(std::move(transfer.from), dims, loop_.chunk_rows);
    transfer.to = chunk_layout(std::move(transfer.to), dims, loop_.chunk_rows);
    const std::vector<Move> moves = reshard(transfer.from, transfer.to);
    failed_ |=
        moves.size() != 1 || moves[0].kind != transfer.kind || moves[0].group != transfer.group;
    loop_.body.transfers.push_back(std::move(transfer));
    return static_cast<int>(loop_.body.transfers.size()) - 1;
  }

  // For the member that was copied last.
  void add_outputs(int n, const RowUse& use) {
    const std::vector<int>& outputs = spmd_.nodes[n].node.outputs;
    if (use.combiner) return add_reduction(outputs[0], *use.combiner);
    const auto is_outside = [&](int reader) { return !members_.contains(reader); };
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (!readers_.is_port[outputs[k]] &&
          std::ranges::count(request_.read_later, outputs[k]) == 0 &&
          std::ranges::none_of(readers_.nodes[outputs[k]], is_outside))
        continue;
      failed_ |= !rows_are_outermost(global_shape(spmd_.values[outputs[k]].layout), use.outputs[k]);
      needs_ignored_rows_ |=
          request_.ignored && !may_skip_rows_of(spmd_, logits_, *request_.ignored, n);
      loop_.outputs.push_back({.value = loop_.body.nodes.back().node.outputs[k]});
      built_.node.node.outputs.push_back(outputs[k]);
    }
  }

  // The node that adds a value to its sum over micro-batches, if that is its only reader.
  std::optional<int> accumulator_of(int value) const {
    const std::vector<int>& readers = readers_.nodes[value];
    if (readers.size() != 1 || readers_.is_port[value]) return std::nullopt;
    const SpmdNode& reader = spmd_.nodes[readers[0]];
    const bool accumulates = reader.schedule_slot.in_loop() &&
                             !reader.node.op->overwritten.empty() &&
                             has_micro_batch_axis(spmd_.values[value].layout.partial);
    return accumulates ? std::optional(readers[0]) : std::nullopt;
  }

  void add_reduction(int value, Combiner combiner) {
    Node& node = loop_.body.nodes.back().node;
    RowLoop::Output output{.value = node.outputs[0],
                           .accumulate = static_cast<int>(loop_.body.nodes.size())};
    const Origin origin = node.origin;
    int total = -1;
    if (is_half(spmd_.values[value].dtype)) {
      Compute unrounded = *node.body;
      unrounded.stores[0].value = unrounded.terms[unrounded.stores[0].value].args[0];
      node.body = std::make_shared<const Compute>(std::move(unrounded));
      loop_.body.values[output.value].dtype = DType::kFloat32;
      built_.widened.push_back(loop_.outputs.size());
    } else if (const std::optional<int> accumulator = accumulator_of(value)) {
      const Node& sum = spmd_.nodes[*accumulator].node;
      output.carried = static_cast<int>(loop_.inputs.size());
      total = add_input(sum.inputs[0], {});
      built_.members.insert(*accumulator);
      value = sum.outputs[0];
    }
    if (total < 0) total = add_value(value, {}, -1);
    const int result = add_value(value, {}, output.accumulate);
    std::vector<SpmdValue>& values = loop_.body.values;
    values[total].dtype = values[result].dtype = values[output.value].dtype;
    values[result].storage = total;
    const TensorType type{values[total].dtype, global_shape(values[total].layout)};
    const Node accumulate{.op = &builtin_op("Accumulate"),
                          .attrs = {{"combiner", static_cast<int64_t>(combiner)}}};
    Node made = std::move(apply_alone(accumulate, {type, type}, origin)->nodes.back());
    made.inputs = {total, output.value};
    made.outputs = {result};
    loop_.body.nodes.push_back({std::move(made), values[total].layout.dims});
    loop_.row_indices.emplace_back();
    loop_.outputs.push_back(output);
    built_.node.node.outputs.push_back(value);
  }

  const SpmdGraph& spmd_;
  const SpmdReaders& readers_;
  const Logits& logits_;
  const LoopRequest& request_;
  std::map<int, RowUse> members_;
  std::vector<bool> follows_;  // For each value, whether it depends on one of the sinks.
  std::set<int> gathered_;     // The results of transfers that members read from outside.
  std::map<std::pair<int, RowDims>, int> inner_;
  RowLoop loop_;
  BuiltLoop built_;
  bool needs_ignored_rows_ = false;
  bool failed_ = false;
};

}  // namespace

std::optional<BuiltLoop> build_loop(const SpmdGraph& spmd, const SpmdReaders& readers,
                                    const Logits& logits, const LoopRequest& request) {
  return LoopBuilder(spmd, readers, logits, request).run();
}

}  // namespace shardwright::internal
