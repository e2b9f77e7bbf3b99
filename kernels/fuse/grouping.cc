// Greedy producer-consumer (vertical) and sibling fusion: merges the steps that can share a loop
// nest, and first those merges that save the most memory traffic.
//
// In `e = exp(x); s = sum(e, axis=1); y = e / s`, all three steps walk the rows of x in the same
// order, so they become one kernel that reads x and writes y. A merge is refused if a step outside
// the group must run between two members, since the order would then have a cycle.
#include <algorithm>
#include <map>
#include <queue>
#include <tuple>

#include "kernels/fuse/builder.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/merging_order.h"
#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

// These bound a kernel's operands, its registers and its time to compile.
constexpr size_t kMostMembers = 64;
constexpr size_t kMostTerms = 1024;
// Fusing across more library calls than this would keep results alive for long.
constexpr int kMostCallsCrossed = 4;
// How many of a buffer's earlier readers a step tries to join.
constexpr int kSiblings = 3;

// Two steps that are worth merging: `late` reads what `early` writes, or both read the same.
struct MergeCandidate {
  int64_t size = 0;  // Of the larger nest.
  bool siblings = false;
  int late = 0;
  int early = 0;

  // In a priority queue: the largest, then producers before siblings, then the first.
  bool operator<(const MergeCandidate& other) const {
    return std::tuple(-size, siblings, late, early) >
           std::tuple(-other.size, other.siblings, other.late, other.early);
  }
};

struct Dependencies {
  std::vector<std::vector<int>> producers;
  // The producers that a step must not share a kernel with.
  std::vector<std::vector<int>> apart_from;
  std::vector<std::vector<MergeCandidate>> links;  // Of each step, at either end.
};

// Whether a reader that walks a buffer so can take each value as `producer` computes it.
bool is_aligned(const std::optional<View>& walk, const Call& producer,
                const IterationSpace& space) {
  if (!walk || space.by_column || producer.outputs.size() != 1) return false;
  const std::optional<View> store = Accesses(producer).store(0);
  return store && walk_of(*store) == *walk;
}

Dependencies find_dependencies(const Steps& steps, const std::vector<IterationSpace>& spaces) {
  const size_t count = steps.list.size();
  Dependencies found{std::vector<std::vector<int>>(count), std::vector<std::vector<int>>(count),
                     std::vector<std::vector<MergeCandidate>>(count)};
  const auto link = [&](int early, int late, bool siblings) {
    for (int end : {early, late}) found.links[end].push_back({0, siblings, late, early});
  };
  const std::vector<int> writer = writers(steps);
  std::vector<std::vector<std::pair<int, View>>> readers(steps.buffers.size());
  int last_transfer = -1;
  for (int step = 0; step < count; ++step) {
    const Call& call = steps.list[step].call;
    for (const View& view : call.inputs) {
      const int producer = writer[view.buffer];
      if (producer >= 0 && producer != step) found.producers[step].push_back(producer);
    }
    if (call.kind == CallKind::kTransfer) {
      if (last_transfer >= 0) found.producers[step].push_back(last_transfer);
      last_transfer = step;
    }
    const Accesses accesses(call);
    for (const Term& term : call.body.terms) {
      if (term.code != Code::kLoad) continue;
      const View& view = call.inputs[term.integer];
      std::optional<View> walk = accesses.load(term);
      if (walk) walk = walk_of(*walk);
      const int producer = writer[view.buffer];
      if (producer >= 0 && producer != step && steps.list[producer].generated()) {
        if (is_aligned(walk, steps.list[producer].call, spaces[producer])) {
          link(producer, step, false);
        } else {
          found.apart_from[step].push_back(producer);
        }
      }
      if (!walk || element_count(view.shape) != spaces[step].size()) continue;
      auto& earlier = readers[view.buffer];
      for (const auto& reader : earlier) {
        if (reader.second == *walk) link(reader.first, step, true);
      }
      if (earlier.size() == kSiblings) earlier.erase(earlier.begin());
      earlier.emplace_back(step, *walk);
    }
  }
  return found;
}

std::vector<IterationSpace> spaces_of(const Steps& steps) {
  std::vector<IterationSpace> spaces;
  for (const Step& step : steps.list) spaces.push_back(space_of(step.call));
  return spaces;
}

class Grouper {
 public:
  explicit Grouper(Steps& steps)
      : steps_(steps),
        calls_before_(library_calls_before(steps)),
        spaces_(spaces_of(steps)),
        dependencies_(find_dependencies(steps, spaces_)),
        order_(dependencies_.producers) {}

  std::vector<Step> run() {
    // A merge that a third step blocked may succeed once that step has joined one side.
    for (int round = 0; round < 2; ++round) {
      for (int step = 0; step < steps_.list.size(); ++step) propose(step, /*as_early=*/false);
      while (!queue_.empty()) {
        const MergeCandidate link = queue_.top();
        queue_.pop();
        try_merge(link);
      }
    }
    const std::vector<bool> stored = leaves_its_group();
    std::vector<Step> fused;
    fused.reserve(steps_.list.size());
    for (int group : order_.groups()) {
      const bool alone = order_.members(group).size() == 1;
      Step& step = steps_.list[group];
      fused.push_back({alone ? std::move(step.call) : build(group, stored), step.role});
    }
    return fused;
  }

 private:
  const IterationSpace& space_around(int step) const { return spaces_[order_.group_of(step)]; }

  void propose(int step, bool as_early) {
    for (MergeCandidate link : dependencies_.links[step]) {
      if (link.late != step && !as_early) continue;
      link.size = std::max(space_around(link.early).size(), space_around(link.late).size());
      queue_.push(link);
    }
  }

  bool may_share_a_kernel(int a, int b, const MergeCandidate& link) const {
    const std::vector<int>& first = order_.members(a);
    const std::vector<int>& second = order_.members(b);
    const int span = calls_before_[std::max(first.back(), second.back())] -
                     calls_before_[std::min(first.front(), second.front())];
    // A recomputed value must not be computed together with the original.
    const bool same_pass = steps_.list[link.early].role == steps_.list[link.late].role;
    if (span > (link.siblings && !same_pass ? 0 : kMostCallsCrossed)) return false;
    if (first.size() + second.size() > kMostMembers) return false;
    size_t terms = 0;
    for (const std::vector<int>* members : {&first, &second}) {
      for (int member : *members) {
        terms += steps_.list[member].call.body.terms.size();
        for (int other : dependencies_.apart_from[member]) {
          if (order_.group_of(other) == a || order_.group_of(other) == b) return false;
        }
      }
    }
    return terms <= kMostTerms;
  }

  void try_merge(const MergeCandidate& link) {
    int large = order_.group_of(link.early);
    int small = order_.group_of(link.late);
    if (spaces_[large].size() < spaces_[small].size()) std::swap(large, small);
    if (large == small || !may_share_a_kernel(large, small, link)) return;
    std::optional<IterationSpace> space = common_space(spaces_[large], spaces_[small]);
    const std::vector<int> joining = order_.members(small);
    if (!space || !order_.merge(large, small)) return;
    spaces_[large] = std::move(*space);
    // Steps that run once a row now matter as much as the kernel that they have joined.
    if (spaces_[small].size() == spaces_[large].size()) return;
    for (int step : joining) propose(step, /*as_early=*/true);
  }

  std::vector<bool> leaves_its_group() const {
    std::vector<bool> stored = steps_.live_out;
    const std::vector<int> writer = writers(steps_);
    for (int step = 0; step < steps_.list.size(); ++step) {
      for (const View& view : steps_.list[step].call.inputs) {
        const int producer = writer[view.buffer];
        if (producer >= 0 && order_.group_of(producer) != order_.group_of(step)) {
          stored[view.buffer] = true;
        }
      }
    }
    return stored;
  }

  Call build(int group, const std::vector<bool>& stored) const {
    CallBuilder builder(extents_of(spaces_[group].splits).value());
    std::map<int, int> values;  // The term that each buffer would hold.
    const auto supply = [&](const View& view, const Address&) -> std::optional<int> {
      const auto found = values.find(view.buffer);
      if (found == values.end()) return std::nullopt;
      return found->second;
    };
    std::string name;
    for (int member : order_.members(group)) {
      const Call& call = steps_.list[member].call;
      const auto imported = builder.import(call, builder.spanning(call.body.extents), supply);
      for (size_t k = 0; k < call.outputs.size(); ++k) {
        const View& output = call.outputs[k];
        const int value = imported.terms[call.body.stores[k].value];
        values[output.buffer] = value;
        if (stored[output.buffer]) builder.store(output, imported.targets[k], value);
      }
      add_name(name, call.name);
    }
    return coalesce(builder.finish(name));
  }

  Steps& steps_;
  std::vector<int> calls_before_;
  std::vector<IterationSpace> spaces_;  // By group.
  Dependencies dependencies_;
  MergingOrder order_;
  std::priority_queue<MergeCandidate> queue_;
};

}  // namespace

void group_steps(Steps& steps) { steps.list = Grouper(steps).run(); }

}  // namespace shardwright::internal::fuse
