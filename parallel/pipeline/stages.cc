#include "parallel/pipeline/stages.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/graph/marks.h"

namespace shardwright::internal {
namespace {

int marked_stage(const Node& node) { return node.marks ? node.marks->stage : -1; }

// For each node, the marked node that decides its stage: itself, an ancestor, or none (-1).
std::vector<int> find_anchors(const Ir& ir) {
  std::vector<int> anchors(ir.nodes.size(), -1);
  const auto stage = [&](int anchor) { return anchor < 0 ? -1 : marked_stage(ir.nodes[anchor]); };
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    const Node& node = ir.nodes[n];
    for (int input : node.inputs) {
      const int anchor = anchors[ir.values[input].node];
      if (stage(anchor) > stage(anchors[n])) anchors[n] = anchor;
    }
    if (marked_stage(node) < 0) continue;
    if (marked_stage(node) < stage(anchors[n])) {
      throw PlanError(fmt::format(
          "{0}: it is on stage {1}, but depends on {2} on stage {3}. A value cannot go back to an "
          "earlier stage; use set_stage({3}) or later here.",
          describe(node.origin), marked_stage(node), describe(ir.nodes[anchors[n]].origin),
          stage(anchors[n])));
    }
    anchors[n] = n;
  }
  return anchors;
}

using StageSets = std::vector<std::set<int>>;

// A node with no anchor joins the stages of its users, or else takes its `fallback`, if it has one.
StageSets follow_users(const Ir& ir, const std::vector<int>& anchors,
                       const std::vector<int>& fallback) {
  StageSets stages(ir.nodes.size());
  for (int n = static_cast<int>(ir.nodes.size()); n-- > 0;) {
    std::set<int>& own = stages[n];
    if (anchors[n] >= 0) own = {marked_stage(ir.nodes[anchors[n]])};
    if (own.empty() && fallback[n] < 0) continue;
    if (own.empty()) own = {fallback[n]};
    if (ir.nodes[n].op->is(kSource)) own = {*own.begin()};
    for (int input : ir.nodes[n].inputs)
      stages[ir.values[input].node].insert(own.begin(), own.end());
  }
  return stages;
}

// What has neither an anchor nor a user is on stage 0. An assignment instead stays near what it
// reads, or a moving average of the weights would draw them all there.
StageSets stages_of_nodes(const Ir& ir) {
  const std::vector<int> anchors = find_anchors(ir);
  std::vector<int> fallback(ir.nodes.size(), 0);
  const auto assigns = [](const Node& node) { return !node.op->assigned.empty(); };
  if (std::any_of(ir.nodes.begin(), ir.nodes.end(), assigns)) {
    const StageSets placed = follow_users(ir, anchors, std::vector<int>(ir.nodes.size(), -1));
    std::vector<int> near(ir.nodes.size(), 0);
    for (size_t n = 0; n < ir.nodes.size(); ++n) {
      for (int input : ir.nodes[n].inputs) near[n] = std::max(near[n], near[ir.values[input].node]);
      // An input is fed to any stage, so where else it is read says nothing.
      if (!placed[n].empty() && !is_input(ir.nodes[n])) near[n] = *placed[n].begin();
      if (assigns(ir.nodes[n])) fallback[n] = near[n];
    }
  }
  return follow_users(ir, anchors, fallback);
}

}  // namespace

std::map<int, const Node*> marked_stages(const Ir& ir) {
  std::map<int, const Node*> used;
  for (const Node& node : ir.nodes) {
    if (marked_stage(node) >= 0) used.emplace(marked_stage(node), &node);
  }
  int count = 0;
  for (const auto& [stage, node] : used) {
    if (stage != count) {
      throw PlanError(fmt::format(
          "{}: it is on stage {}, but no primitive that the outputs depend on is marked for stage "
          "{}. Stages count from 0 and none may be empty; mark one with set_stage({}).",
          describe(node->origin), stage, count, count));
    }
    ++count;
  }
  return used;
}

void check_stages(const Ir& ir) {
  marked_stages(ir);
  find_anchors(ir);
}

std::pair<int, int> count_pipeline_ranks(const Ir& ir, const PlanOptions& options) {
  const std::map<int, const Node*> used = marked_stages(ir);
  const int count = static_cast<int>(used.size());
  int virtual_stages = std::max(options.virtual_stages, 1);
  if (count <= 1 && virtual_stages == 1) return {1, 1};
  if (options.virtual_stages == 0 && options.pipeline_schedule == PipelineSchedule::kInterleaved) {
    while (count % virtual_stages != 0 || options.devices % (count / virtual_stages) != 0)
      ++virtual_stages;
  }
  const std::string last = count == 0 ? "" : describe(used.rbegin()->second->origin) + ": ";
  if (count == 0 || count % virtual_stages != 0) {
    throw PlanError(
        fmt::format("{}{} stages are marked, and virtual_stages={} needs a multiple of {}", last,
                    count, virtual_stages, virtual_stages));
  }
  const int pipeline_ranks = count / virtual_stages;
  if (options.devices % pipeline_ranks != 0) {
    throw DevicesDoNotFit(
        fmt::format("{}its stage makes {} stages, which cannot have equal shares of {} device(s). "
                    "Plan for a multiple of {} devices.",
                    last, count, options.devices, pipeline_ranks));
  }
  return {pipeline_ranks, virtual_stages};
}

std::vector<int> first_stages(const Ir& ir) {
  std::vector<int> first;
  for (const std::set<int>& stages : stages_of_nodes(ir)) first.push_back(*stages.begin());
  return first;
}

Rewritten assign_stages(const Ir& ir) {
  const StageSets stages = stages_of_nodes(ir);
  Rewriter rewriter(ir);
  std::map<std::pair<int, int>, Tensor> copies;  // By value and stage, all but the first.
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    for (int stage : stages[n]) {
      Tensors inputs = rewriter.begin(node);
      rewriter.ir()->origin->stage = stage;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const auto copy = copies.find({node.inputs[i], stage});
        if (copy != copies.end()) inputs[i] = copy->second;
      }
      const Tensors results = rewriter.copy(node, inputs);
      if (stage == *stages[n].begin()) {
        rewriter.replace(node, results);
        continue;
      }
      for (size_t k = 0; k < results.size(); ++k) copies[{node.outputs[k], stage}] = results[k];
    }
  }
  return rewriter.finish();
}

}  // namespace shardwright::internal
