#include "parallel/pipeline/tasks.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

bool crosses_stages(const SpmdGraph& spmd, const SpmdNode& node) {
  return node.transfer >= 0 &&
         spmd.transfers[node.transfer].from_stage != spmd.transfers[node.transfer].to_stage;
}

void add_to_link(const SpmdGraph& spmd, int n, std::vector<Link>& links) {
  const SpmdNode& node = spmd.nodes[n];
  const Transfer& transfer = spmd.transfers[node.transfer];
  auto link = std::find_if(links.begin(), links.end(), [&](const Link& each) {
    return each.schedule_slot == node.schedule_slot && each.from == transfer.from_stage &&
           each.to == transfer.to_stage;
  });
  if (link == links.end())
    link = links.insert(link, {node.schedule_slot,
                               transfer.from_stage,
                               transfer.to_stage,
                               {},
                               spmd.values[node.node.outputs[0]].ready});
  link->nodes.push_back(n);
}

}  // namespace

TaskedGraph group_tasks(SpmdGraph spmd, int stages) {
  TaskGraph graph{std::vector<std::map<ScheduleSlot, std::vector<int>>>(stages),
                  {},
                  std::vector<bool>(spmd.values.size())};
  for (const SpmdPort& port : spmd.ports) graph.stored[port.value] = true;
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    // A gather that starts early cannot wait for its task to make a view dense.
    const auto paced = spmd.paced.find(spmd.nodes[n].transfer);
    if (paced != spmd.paced.end() && paced->second != Pace::kScatter)
      graph.stored[spmd.nodes[n].node.inputs[0]] = true;
    if (!crosses_stages(spmd, spmd.nodes[n])) continue;
    graph.stored[spmd.nodes[n].node.inputs[0]] = true;
    graph.stored[spmd.nodes[n].node.outputs[0]] = true;
    add_to_link(spmd, n, graph.links);
  }

  const auto is_remade = [&](int value) {
    const int n = spmd.values[value].node;
    return n >= 0 && spmd.nodes[n].free && !graph.stored[value];
  };
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    const SpmdNode& node = spmd.nodes[n];
    if (crosses_stages(spmd, node) || is_remade(node.node.outputs[0])) continue;
    graph.stages[node.node.origin.stage][node.schedule_slot].push_back(n);
    for (int value : node.node.inputs) {
      while (is_remade(value) && !spmd.nodes[spmd.values[value].node].node.inputs.empty()) {
        value = spmd.nodes[spmd.values[value].node].node.inputs[0];
      }
      const int producer = spmd.values[value].node;
      if (producer >= 0 && !is_remade(value) &&
          spmd.nodes[producer].schedule_slot != node.schedule_slot)
        graph.stored[value] = true;
    }
  }
  return {std::move(spmd), std::move(graph)};
}

}  // namespace shardwright::internal
