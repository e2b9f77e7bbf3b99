#include "parallel/step/print.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "parallel/chunking/row_loop.h"

namespace shardwright::internal {
namespace {

std::string operands_of(const Node& node) {
  return fmt::format("({}{})", node.inputs.empty() ? "" : "%", fmt::join(node.inputs, ", %"));
}

// A name is a user's text, so it is escaped to keep each node on one line.
std::string quoted_name(const std::string& name) { return fmt::format("{:?}", name); }

std::string print_ports(const std::vector<SpmdPort>& ports) {
  constexpr std::array kKinds = {"feed",   "parameter", "state",       "gradient",
                                 "output", "constant",  "weight cache"};
  std::string text;
  for (const SpmdPort& port : ports) {
    text += fmt::format("{} {}: %{}\n", kKinds.at(static_cast<size_t>(port.kind)),
                        quoted_name(port.name), port.value);
  }
  return text;
}

std::string print_slot(ScheduleSlot slot) {
  return slot.round == 0 ? describe(slot.phase)
                         : fmt::format("{} round {}", describe(slot.phase), slot.round);
}

std::string print_node(const SpmdGraph& spmd, const SpmdNode& spmd_node) {
  const Node& node = spmd_node.node;
  std::vector<std::string> outputs;
  for (const int id : node.outputs) {
    const SpmdValue& value = spmd.values[id];
    outputs.push_back(fmt::format("%{}: {}{}", id, to_string(value.dtype), describe(value.layout)));
    if (!value.order.empty())
      outputs.back() += fmt::format(" in the order {}", fmt::join(value.order, " "));
  }
  std::string op = shown_name(*node.op, node.attrs);
  std::string remarks;
  if (spmd_node.transfer >= 0) {
    const Transfer& transfer = spmd.transfers[spmd_node.transfer];
    op = describe(transfer.kind);
    if (transfer.to_stage != transfer.from_stage)
      remarks = fmt::format(" to stage {}", transfer.to_stage);
    if (transfer.joins_next) remarks += " in a bucket with the next";
  }
  std::string body;
  if (const RowLoop* loop = spmd_node.loop.get()) {
    remarks = fmt::format(" in {} chunks of {} rows, on its own values (%{})", loop->chunks,
                          loop->chunk_rows, fmt::join(loop->inputs, ", %"));
    for (const SpmdNode& member : loop->body.nodes)
      body += "      " + print_node(loop->body, member);
  }
  return fmt::format("{} = {}{} {}{}\n{}", fmt::join(outputs, ", "), op, operands_of(node),
                     quoted_name(node.origin.name), remarks, body);
}

}  // namespace

std::string describe(const StepGraph& graph) {
  constexpr std::array kRoles = {"init", "forward", "backward", "optimizer", "update"};
  const Ir& ir = *graph.ir;
  std::string text;
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    const Origin& origin = node.origin;
    std::vector<std::string> outputs;
    for (const int id : node.outputs)
      outputs.push_back(fmt::format("%{}: {}", id, describe(ir.type(id))));
    text += fmt::format("{} = {}{} {} {}", fmt::join(outputs, ", "),
                        shown_name(*node.op, node.attrs), operands_of(node),
                        quoted_name(origin.name), kRoles.at(static_cast<size_t>(origin.role)));
    if (origin.stage >= 0) text += fmt::format(", stage {}", origin.stage);
    if (origin.virtual_stage > 0) text += fmt::format(", virtual stage {}", origin.virtual_stage);
    if (origin.recompute) text += ", recompute";
    if (node.constraint >= 0) text += ", constrained";
    for (size_t k = 0; !graph.shardings.empty() && k < node.outputs.size(); ++k) {
      const Assigned& assigned = graph.shardings[n];
      text +=
          (k == 0 ? " -> " : ", ") + describe(output_layout(*assigned.rule, assigned.sharding, k));
    }
    text += '\n';
  }
  return text + print_ports(graph.results);
}

std::string describe(const SpmdGraph& spmd) {
  std::string text;
  for (const SpmdNode& node : spmd.nodes) {
    text += fmt::format("{}, stage {}: {}", print_slot(node.schedule_slot), node.node.origin.stage,
                        print_node(spmd, node));
  }
  return text + print_ports(spmd.ports);
}

std::string describe(const TaskedGraph& graph) {
  std::string text;
  const auto add_nodes = [&](const std::vector<int>& nodes) {
    for (const int n : nodes) text += "  " + print_node(graph.spmd, graph.spmd.nodes[n]);
  };
  for (size_t stage = 0; stage < graph.tasks.stages.size(); ++stage) {
    for (const auto& [slot, nodes] : graph.tasks.stages[stage]) {
      text += fmt::format("stage {}, {}:\n", stage, print_slot(slot));
      add_nodes(nodes);
    }
  }
  for (size_t number = 0; number < graph.tasks.links.size(); ++number) {
    const Link& link = graph.tasks.links[number];
    text += fmt::format("link {}, after stage {}'s {}:\n", number, link.from,
                        print_slot(link.schedule_slot));
    add_nodes(link.nodes);
  }
  return text;
}

std::string describe(const PipelineOrder& order) {
  std::string text;
  for (size_t stage = 0; stage < order.size(); ++stage) {
    for (const OrderEntry& entry : order[stage]) {
      const std::string what =
          entry.kind == OrderEntry::Kind::kCompute
              ? print_slot(entry.schedule_slot)
              : fmt::format("{} link {}",
                            entry.kind == OrderEntry::Kind::kStart ? "start" : "wait for",
                            entry.link);
      text += fmt::format("stage {}: {}", stage, what);
      text += entry.schedule_slot.in_loop() ? fmt::format(", micro-batch {}\n", entry.micro_batch)
                                            : "\n";
    }
  }
  return text;
}

}  // namespace shardwright::internal
