#include "parallel/chunking/chunk_losses.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "core/op/op.h"
#include "parallel/chunking/loop_builder.h"
#include "parallel/chunking/row_loop.h"

namespace shardwright::internal {
namespace {

// Puts loops in the places of their members, and keeps the nodes in topological order.
class LoopInserter {
 public:
  LoopInserter(SpmdGraph& spmd, const SpmdReaders& readers)
      : spmd_(spmd),
        readers_(readers),
        old_(std::exchange(spmd.nodes, {})),
        removed_(old_.size()) {}

  void run(std::vector<BuiltLoop> loops) {
    std::multimap<int, SpmdNode> added;  // Each after the old node that it is listed under.
    for (BuiltLoop& loop : loops) {
      const int last = *loop.members.rbegin();
      for (const int member : loop.members) removed_[member] = true;
      for (const size_t output : loop.widened) added.emplace(last, rounding(loop.node, output));
      operands_.insert(loop.node.node.inputs.begin(), loop.node.node.inputs.end());
      added.emplace(last, std::move(loop.node));
    }
    for (const BuiltLoop& loop : loops) {
      for (const int member : loop.members) remove_unread_inputs(member);
    }
    for (SpmdValue& value : spmd_.values) {
      is_made_.push_back(value.node < 0);
      value.node = -1;
    }
    spmd_.nodes.reserve(old_.size() + added.size());
    for (int n = 0; n < std::ssize(old_); ++n) {
      if (!removed_[n]) add(std::move(old_[n]));
      for (; !added.empty() && added.begin()->first == n; added.erase(added.begin()))
        add(std::move(added.begin()->second));
    }
  }

 private:
  // Gives the loop a float32 output in place of a 16-bit one, and returns the cast between them.
  SpmdNode rounding(SpmdNode& loop, size_t output) {
    const int narrow = loop.node.outputs[output];
    SpmdValue wide = spmd_.values[narrow];
    const Node cast{.op = &builtin_op("Cast"), .attrs = {{"dtype", wide.dtype}}};
    const SpmdNode& sum = old_[wide.node];
    wide.dtype = DType::kFloat32;
    Node made =
        std::move(apply_alone(cast, {{wide.dtype, global_shape(wide.layout)}}, sum.node.origin)
                      ->nodes.back());
    loop.node.outputs[output] = static_cast<int>(spmd_.values.size());
    made.inputs = {loop.node.outputs[output]};
    made.outputs = {narrow};
    spmd_.values.push_back(wide);
    return {std::move(made), wide.layout.dims, sum.schedule_slot};
  }

  // A loop makes its own views, and needs only one of two equal gathers.
  void remove_unread_inputs(int reader) {
    for (const int value : old_[reader].node.inputs) {
      const int n = spmd_.values[value].node;
      if (n < 0 || removed_[n] || readers_.is_port[value] || operands_.contains(value) ||
          !(old_[n].free || old_[n].transfer >= 0) ||
          !std::ranges::all_of(readers_.nodes[value], [&](int each) { return removed_[each]; }))
        continue;
      removed_[n] = true;
      remove_unread_inputs(n);
    }
  }

  bool can_run(const SpmdNode& node) const {
    return std::ranges::all_of(node.node.inputs, [&](int input) { return is_made_[input]; });
  }

  void add(SpmdNode node) {
    if (!can_run(node)) return waiting_.push_back(std::move(node));
    append(std::move(node));
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      if (!can_run(*next)) {
        ++next;
        continue;
      }
      append(std::move(*next));
      waiting_.erase(next);
      next = waiting_.begin();
    }
  }

  // What follows from a loop moves to the loop's task, if its own is earlier.
  void append(SpmdNode node) {
    bool is_delayed = node.loop != nullptr;
    for (const int input : node.node.inputs) {
      const ScheduleSlot ready = spmd_.values[input].ready;
      if (ready <= node.schedule_slot || !delayed_.contains(input)) continue;
      node.schedule_slot = ready;
      is_delayed = true;
    }
    for (const int output : node.node.outputs) {
      // An update writes the bfloat16 copy that an earlier node has made.
      if (is_made_[output]) continue;
      SpmdValue& value = spmd_.values[output];
      value.node = static_cast<int>(spmd_.nodes.size());
      is_made_[output] = true;
      if (!is_delayed || value.ready >= node.schedule_slot) continue;
      value.ready = node.schedule_slot;
      delayed_.insert(output);
    }
    spmd_.nodes.push_back(std::move(node));
  }

  SpmdGraph& spmd_;
  const SpmdReaders& readers_;
  std::vector<SpmdNode> old_;
  std::vector<bool> removed_;
  std::set<int> operands_;  // The loops' inputs.
  std::vector<bool> is_made_;
  std::set<int> delayed_;
  std::vector<SpmdNode> waiting_;  // For a loop that comes later, or for what follows from one.
};

// Lists the transfers that are left, with one for each chunk of those in loops.
void renumber_transfers(SpmdGraph& spmd) {
  std::vector<Transfer> old = std::exchange(spmd.transfers, {});
  const std::map<int, Pace> paced = std::exchange(spmd.paced, {});
  for (int64_t n = 0; n < std::ssize(spmd.nodes); ++n) {
    SpmdNode& node = spmd.nodes[n];
    const auto first = static_cast<int>(spmd.transfers.size());
    if (node.loop) {
      node.node.attrs = {{kLoopAttr, n}, {kFirstTransferAttr, int64_t{first}}};
      const std::vector<Transfer>& each = node.loop->body.transfers;
      for (int64_t chunk = 0; chunk < node.loop->chunks; ++chunk)
        spmd.transfers.insert(spmd.transfers.end(), each.begin(), each.end());
    } else if (node.transfer >= 0) {
      if (paced.contains(node.transfer)) spmd.paced[first] = paced.at(node.transfer);
      spmd.transfers.push_back(std::move(old[std::exchange(node.transfer, first)]));
      node.node.attrs["transfer"] = int64_t{first};
    }
    for (size_t made = first; made < spmd.transfers.size(); ++made)
      spmd.transfers[made].phase = node.schedule_slot.phase;
  }
}

// One loop if that can be, and else one for each pass. It gives none if neither can be.
std::vector<BuiltLoop> loops_for(const SpmdGraph& spmd, const SpmdReaders& readers,
                                 const Logits& logits, const LoopRequest& request) {
  if (const std::optional<BuiltLoop> both = build_loop(spmd, readers, logits, request))
    return {*both};
  const auto is_forward = [&](int n) { return spmd.nodes[n].node.origin.role == Role::kForward; };
  LoopRequest first = request;
  LoopRequest second = request;
  std::erase_if(first.sinks, std::not_fn(is_forward));
  std::erase_if(second.sinks, is_forward);
  std::optional<BuiltLoop> forward = build_loop(spmd, readers, logits, first);
  if (!forward) return {};
  // Both must skip the same rows, since the second reads what the first has found of each.
  if (forward->node.loop->ignored < 0) second.ignored.reset();
  const std::optional<BuiltLoop> backward = build_loop(spmd, readers, logits, second);
  if (!backward) return {};
  if (backward->node.loop->ignored < 0) first.ignored.reset();
  first.read_later = backward->node.node.inputs;
  forward = build_loop(spmd, readers, logits, first);
  if (!forward) return {};
  return {*forward, *backward};
}

SlowNode whole_logits(const SpmdGraph& spmd, int n, const Logits& logits, int64_t extra_bytes) {
  std::string obstacle = logits.obstacle.empty()
                             ? "each row's result depends on a reduction over other rows"
                             : logits.obstacle;
  if (logits.blocker >= 0) {
    const Origin& blocker = spmd.nodes[logits.blocker].node.origin;
    obstacle += fmt::format(" {} \"{}\"", blocker.op, blocker.name);
  }
  return {.kind = "whole_logits",
          .node = spmd.nodes[n].node.origin.name,
          .why = "its logits are held whole, because " + obstacle,
          .remedy = "Return only reductions of the logits, and reduce each row by itself first.",
          .extra_bytes = extra_bytes};
}

}  // namespace

SpmdGraph chunk_losses(SpmdGraph spmd, const HeadChunkLimits& limits,
                       std::vector<SlowNode>& slow_nodes) {
  std::optional<SpmdReaders> readers;
  std::set<int> settled;  // Results of matmuls that are no heads, or that stay whole.
  bool has_loops = false;
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    const std::optional<HeadMatmul> head = as_head_matmul(spmd, n, limits);
    if (!head || !settled.insert(spmd.nodes[n].node.outputs[0]).second) continue;
    const int64_t chunk_rows = head_chunk_rows(*head, limits);
    if (chunk_rows >= head->rows) continue;
    if (!readers) readers.emplace(spmd);
    if (!ends_in_reductions(spmd, *readers, n)) continue;
    const Logits logits = find_logits(spmd, *readers, n);
    LoopRequest request{logits.sinks, chunk_rows, (head->rows + chunk_rows - 1) / chunk_rows};
    std::vector<BuiltLoop> loops;
    if (logits.obstacle.empty()) {
      if (skipping_pays(*head, limits)) request.ignored = find_ignored_rows(spmd, logits);
      loops = loops_for(spmd, *readers, logits, request);
    }
    if (loops.empty()) {
      for (const auto& [value, dims] : logits.wide) settled.insert(value);
      const int64_t bytes = (head->rows - chunk_rows) * head->columns * size_of(head->dtype);
      if (spmd.nodes[n].node.origin.role == Role::kForward)
        slow_nodes.push_back(whole_logits(spmd, n, logits, bytes));
      continue;
    }
    LoopInserter(spmd, *readers).run(std::move(loops));
    has_loops = true;
    // The nodes have new numbers.
    readers.reset();
    n = -1;
  }
  if (has_loops) renumber_transfers(spmd);
  return spmd;
}

}  // namespace shardwright::internal
