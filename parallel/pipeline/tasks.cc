#include "parallel/pipeline/tasks.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

bool crosses_stages(const Spread& spread, const SpreadNode& node) {
  return node.transfer >= 0 &&
         spread.transfers[node.transfer].from_stage != spread.transfers[node.transfer].to_stage;
}

void add_to_link(const Spread& spread, int n, std::vector<Link>& links) {
  const SpreadNode& node = spread.nodes[n];
  const Transfer& transfer = spread.transfers[node.transfer];
  auto link = std::find_if(links.begin(), links.end(), [&](const Link& each) {
    return each.moment == node.moment && each.from == transfer.from_stage &&
           each.to == transfer.to_stage;
  });
  if (link == links.end())
    link = links.insert(link, {node.moment,
                               transfer.from_stage,
                               transfer.to_stage,
                               {},
                               spread.values[node.node.outputs[0]].ready});
  link->nodes.push_back(n);
}

}  // namespace

TaskGraph group_tasks(const Spread& spread, int stages) {
  TaskGraph graph{std::vector<std::map<Moment, std::vector<int>>>(stages),
                  {},
                  std::vector<bool>(spread.values.size())};
  for (const SpreadPort& port : spread.ports) graph.stored[port.value] = true;
  for (int n = 0; n < std::ssize(spread.nodes); ++n) {
    // A gather that starts early cannot wait for its task to make a view dense.
    const auto paced = spread.paced.find(spread.nodes[n].transfer);
    if (paced != spread.paced.end() && paced->second != Pace::kScatter)
      graph.stored[spread.nodes[n].node.inputs[0]] = true;
    if (!crosses_stages(spread, spread.nodes[n])) continue;
    graph.stored[spread.nodes[n].node.inputs[0]] = true;
    graph.stored[spread.nodes[n].node.outputs[0]] = true;
    add_to_link(spread, n, graph.links);
  }

  const auto is_remade = [&](int value) {
    const int n = spread.values[value].node;
    return n >= 0 && spread.nodes[n].free && !graph.stored[value];
  };
  for (int n = 0; n < std::ssize(spread.nodes); ++n) {
    const SpreadNode& node = spread.nodes[n];
    if (crosses_stages(spread, node) || is_remade(node.node.outputs[0])) continue;
    graph.stages[node.node.origin.stage][node.moment].push_back(n);
    for (int value : node.node.inputs) {
      while (is_remade(value) && !spread.nodes[spread.values[value].node].node.inputs.empty()) {
        value = spread.nodes[spread.values[value].node].node.inputs[0];
      }
      const int producer = spread.values[value].node;
      if (producer >= 0 && !is_remade(value) && spread.nodes[producer].moment != node.moment)
        graph.stored[value] = true;
    }
  }
  return graph;
}

}  // namespace shardwright::internal
