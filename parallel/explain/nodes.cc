// A plan as a table of its nodes, which is what `print(plan)` shows.
#include <fmt/format.h>

#include <algorithm>

#include "parallel/explain/explanation.h"

namespace shardwright {

std::string internal::table_of_nodes(const Planned& planned) {
  std::map<std::string, Row> collectives = collectives_by_name(*planned.data);
  const auto take_collectives = [&](const std::string& name) {
    const auto found = collectives.extract(name);
    return found ? fmt::format("{}", fmt::join(found.mapped(), ", ")) : "";
  };
  std::vector<Row> rows = {
      {"node", "op", "stage", "sharding", "local shape", "why", "collectives"}};
  const auto has_notes = [](const Decision& node) { return !node.notes.empty(); };
  if (std::any_of(planned.decisions.begin(), planned.decisions.end(), has_notes))
    rows[0].emplace_back("names and attributes");
  for (const Decision& node : planned.decisions) {
    rows.push_back({node.name, node.op, std::to_string(node.stage),
                    describe(TensorLayout{.dims = node.layout.dims}),
                    shardwright::to_string(local_shape(node.layout, {})),
                    node.reason + (node.recompute ? ", recomputed" : ""),
                    take_collectives(node.name)});
    if (has_notes(node)) rows.back().push_back(node.notes);
  }
  while (!collectives.empty()) {
    const std::string name = collectives.begin()->first;
    rows.push_back({name, "(optimizer)", "", "", "", "", take_collectives(name)});
  }
  return fmt::format("{}\n\n{}", kShardingKey, table_of(rows));
}

std::string Plan::to_string() const {
  const internal::PlanData& data = *planned_->data;
  const PlanOptions& options = planned_->options;
  std::string text = fmt::format(
      "Plan for {} {} device(s) in {}: {} stage(s) of {}, {} micro-batch(es)", devices(),
      shardwright::to_string(data.device), shardwright::to_string(options.precision), stages(),
      data.stage_ranks, data.micro_batches);
  if (data.micro_batches > 1)
    text += fmt::format(", {}", internal::name_of(options.pipeline_schedule));
  if (options.virtual_stages > 1)
    text += fmt::format(", {} stages on each rank", options.virtual_stages);
  text += fmt::format(".\nThe fullest rank's arena is {} bytes ({:.1f} MiB).\n", peak_bytes(),
                      static_cast<double>(peak_bytes()) / (1 << 20));
  for (const std::string& line : internal::slow_path_lines(slow_paths())) text += line + "\n";
  for (const std::string& notice : internal::notices_of(*planned_)) text += notice + "\n";
  const internal::Explanation explanation(*this);
  return fmt::format("{}{}\nPredicted for {} device(s) of {}, as {}:\n{}", text,
                     internal::table_of_nodes(*planned_), devices(), explanation.cluster.name,
                     explanation.layout.to_string(), explanation.to_text());
}

}  // namespace shardwright
