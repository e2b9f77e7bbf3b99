#include "parallel/explain/explanation.h"

#include <fmt/format.h>

#include "core/base/units.h"

namespace shardwright {
namespace internal {
namespace {

std::array<std::pair<const char*, double>, 3> parts_of(const StepTime& time) {
  return {{{"compute", time.compute},
           {"exposed communication", time.communication},
           {"bubble", time.bubble}}};
}

std::string percent(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

}  // namespace

Explanation::Explanation(const Plan& plan)
    : plan(plan),
      search(PlanAccess::get(plan).search.get()),
      layout(layout_text_of(plan)),
      cluster(cluster_of(plan.options())),
      time(simulate(*PlanAccess::get(plan).data, cluster, &timeline)),
      memory(fullest_memory_use(*PlanAccess::get(plan).data)) {}

std::string Explanation::why_it_lost(const Rival& rival) const {
  if (rival.limit > 0 && rival.bytes > rival.limit)
    return fmt::format("{} past the memory limit",
                       show_bytes(static_cast<double>(rival.bytes - rival.limit)));
  const double more = rival.time.total() - time.total();
  if (more <= 0) return "no quicker";
  const auto own = parts_of(time);
  const auto other = parts_of(rival.time);
  size_t worst = 0;
  for (size_t i = 1; i < own.size(); ++i) {
    if (other[i].second - own[i].second > other[worst].second - own[worst].second) worst = i;
  }
  return fmt::format("{} slower, with more {}", percent(more, time.total()), own[worst].first);
}

std::vector<Row> Explanation::time_rows() const {
  std::vector<Row> rows = {{"A step", show_seconds(time.total()), ""}};
  for (const auto& [name, seconds] : parts_of(time))
    rows.push_back({name, show_seconds(seconds), percent(seconds, time.total())});
  return rows;
}

std::vector<Row> Explanation::memory_rows() const {
  const auto arena = static_cast<double>(memory.arena_bytes);
  std::vector<Row> rows = {
      {fmt::format("The fullest rank, on stage {}", memory.stage), show_bytes(arena), ""}};
  double rest = arena;
  for (size_t kind = 0; kind < kMemoryKinds.size(); ++kind) {
    const auto bytes = static_cast<double>(memory.peak[kind]);
    rows.push_back({std::string(kMemoryKinds[kind]), show_bytes(bytes), percent(bytes, arena)});
    rest -= bytes;
  }
  rows.push_back(
      {"free at the peak", show_bytes(std::max(rest, 0.0)), percent(std::max(rest, 0.0), arena)});
  return rows;
}

std::vector<Row> Explanation::rival_rows() const {
  std::vector<Row> rows = {{"Runner-up", "step", "memory", "why it lost"}};
  for (const Rival& rival : search == nullptr ? std::vector<Rival>() : search->rivals) {
    const std::string about = rival.simulated ? "" : "~";
    rows.push_back({describe_candidate(rival.parallel), about + show_seconds(rival.time.total()),
                    about + show_bytes(static_cast<double>(rival.bytes)), why_it_lost(rival)});
  }
  return rows;
}

std::string Explanation::search_summary() const {
  if (search == nullptr) return "";
  std::string text = fmt::format(
      "The search weighed {} candidate(s) by estimate (~), and planned and simulated {}.",
      search->considered, search->simulated);
  if (search->repeated_nodes > 0)
    text += fmt::format(" The {} nodes that repeat earlier ones are sharded alike.",
                        search->repeated_nodes);
  if (!search->exact) text += " The graph is too entangled for an exact choice of shardings.";
  return text;
}

std::string Explanation::to_text() const {
  std::vector<Row> rows;
  for (std::vector<Row> part : {time_rows(), memory_rows()}) {
    for (size_t r = 1; r < part.size(); ++r) part[r][0].insert(0, "  ");
    rows.insert(rows.end(), part.begin(), part.end());
  }
  std::string text = table_of(rows);
  if (search == nullptr) return text;
  if (!search->rivals.empty()) text += "\n" + table_of(rival_rows());
  return text + search_summary() + "\n";
}

}  // namespace internal

double Plan::step_seconds() const {
  return simulate(*planned_->data, internal::cluster_of(options())).total();
}

std::string Plan::parallel() const {
  if (!planned_->parallel.empty()) return planned_->parallel;
  const PlanOptions& given = options();
  return fmt::format("marks,num_micro_batches={}{}", given.num_micro_batches,
                     given.zero > 0 ? fmt::format(",zero={}", given.zero) : "");
}

}  // namespace shardwright
