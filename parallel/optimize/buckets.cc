#include "parallel/optimize/buckets.h"

#include <algorithm>
#include <set>

#include "parallel/layout/route.h"

namespace shardwright::internal {
namespace {

// Long enough to fill a link, and short enough that the last hides behind the backward pass.
constexpr int64_t kBucketBytes = int64_t{25} << 20;

struct Bucket {
  std::vector<int> nodes;
  int64_t bytes = 0;
};

bool go_together(const Transfer& a, const Transfer& b) {
  return a.kind == b.kind && a.group == b.group && a.dtype == b.dtype &&
         a.from.combiner == b.from.combiner;
}

int64_t transfer_bytes(const Transfer& transfer) {
  return size_of(transfer.dtype) * std::max(element_count(local_shape(transfer.from, {})),
                                            element_count(local_shape(transfer.to, {})));
}

class Filler {
 public:
  Filler(SpmdGraph& spmd, const std::vector<bool>& stored, ScheduleSlot schedule_slot,
         std::vector<int>& nodes)
      : spmd_(spmd), stored_(stored), schedule_slot_(schedule_slot), nodes_(nodes) {
    for (int n : nodes) {
      for (int value : spmd.nodes[n].node.inputs) note_read(value);
    }
  }

  void run() {
    std::vector<Bucket> buckets;
    std::vector<size_t> open;
    for (int n : nodes_) {
      if (!may_join(n)) continue;
      auto own = std::ranges::find_if(open, [&](size_t each) {
        return go_together(transfer_at(buckets[each].nodes[0]), transfer_at(n));
      });
      if (own == open.end()) {
        own = open.insert(own, buckets.size());
        buckets.emplace_back();
      }
      Bucket& bucket = buckets[*own];
      if (!bucket.nodes.empty()) transfer_at(bucket.nodes.back()).joins_next = true;
      bucket.nodes.push_back(n);
      bucket.bytes += transfer_bytes(transfer_at(n));
      if (bucket.bytes >= kBucketBytes) open.erase(own);
    }
    reorder(buckets);
  }

 private:
  Transfer& transfer_at(int n) { return spmd_.transfers[spmd_.nodes[n].transfer]; }
  bool starts_early() const { return schedule_slot_.phase == Phase::kEpilogue; }

  // A view is made again in the task that reads it, and so is not among its nodes.
  void note_read(int value) {
    while (read_.insert(value).second && !stored_[value] && spmd_.values[value].node >= 0) {
      const SpmdNode& producer = spmd_.nodes[spmd_.values[value].node];
      if (!producer.free || producer.node.inputs.empty()) break;
      value = producer.node.inputs[0];
    }
  }

  bool may_join(int n) {
    const SpmdNode& node = spmd_.nodes[n];
    if (node.transfer < 0 || !is_named(transfer_at(n).kind) || spmd_.paced.contains(node.transfer))
      return false;
    if (!starts_early()) return !read_.contains(node.node.outputs[0]);
    const int input = node.node.inputs[0];
    const int producer = spmd_.values[input].node;
    return stored_[input] && (producer < 0 || spmd_.nodes[producer].schedule_slot < schedule_slot_);
  }

  // Early buckets go before all else, and the others where their last members were.
  void reorder(const std::vector<Bucket>& buckets) {
    std::vector<int> ordered;
    std::map<int, const Bucket*> bucket_of;
    for (const Bucket& bucket : buckets) {
      for (int n : bucket.nodes) bucket_of[n] = &bucket;
      if (starts_early()) ordered.insert(ordered.end(), bucket.nodes.begin(), bucket.nodes.end());
    }
    for (int n : nodes_) {
      const auto found = bucket_of.find(n);
      if (found == bucket_of.end()) {
        ordered.push_back(n);
      } else if (!starts_early() && n == found->second->nodes.back()) {
        ordered.insert(ordered.end(), found->second->nodes.begin(), found->second->nodes.end());
      }
    }
    nodes_ = std::move(ordered);
  }

  SpmdGraph& spmd_;
  const std::vector<bool>& stored_;
  ScheduleSlot schedule_slot_;
  std::vector<int>& nodes_;
  std::set<int> read_;
};

}  // namespace

TaskedGraph fill_buckets(TaskedGraph graph) {
  for (auto& stage : graph.tasks.stages) {
    for (auto& [schedule_slot, nodes] : stage) {
      if (schedule_slot.phase == Phase::kPrologue || schedule_slot.phase == Phase::kBackward ||
          schedule_slot.phase == Phase::kEpilogue)
        Filler(graph.spmd, graph.tasks.stored, schedule_slot, nodes).run();
    }
  }
  return graph;
}

bool joins_next(const PlanData& plan, const Call& call) {
  return call.kind == CallKind::kTransfer && transfer_of(plan, call).joins_next;
}

// The calls that lie among a bucket's members go after it if it starts early, and otherwise before.
std::vector<int> with_whole_buckets(const PlanData& plan, const Program& program, Phase phase,
                                    const std::vector<int>& calls) {
  std::vector<int> ordered;
  std::vector<int> held;
  bool in_bucket = false;
  for (int id : calls) {
    const Call& call = program.calls[id];
    const bool is_transfer = call.kind == CallKind::kTransfer;
    in_bucket |= joins_next(plan, call);
    (in_bucket && is_transfer != (phase == Phase::kEpilogue) ? held : ordered).push_back(id);
    if (!is_transfer || joins_next(plan, call)) continue;
    ordered.insert(ordered.end(), held.begin(), held.end());
    held.clear();
    in_bucket = false;
  }
  return ordered;
}

}  // namespace shardwright::internal
