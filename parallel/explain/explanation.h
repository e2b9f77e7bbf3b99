// Where a plan's time and memory go, and why it was chosen.
#pragma once

#include "parallel/cost/memory_use.h"
#include "parallel/explain/degrees.h"
#include "parallel/explain/tables.h"
#include "parallel/search/search.h"

namespace shardwright::internal {

struct Explanation {
  explicit Explanation(const Plan& plan);

  // "12.0% slower, with more bubble", or how far it is past the memory limit.
  std::string why_it_lost(const Rival& rival) const;

  // The first row of each table is its heading.
  std::vector<Row> time_rows() const;
  std::vector<Row> memory_rows() const;
  std::vector<Row> rival_rows() const;

  // A sentence or two on what was searched. It is empty if there was no search.
  std::string search_summary() const;
  // Those tables, and that summary.
  std::string to_text() const;

  Plan plan;
  const SearchReport* search;
  LayoutText layout;
  Cluster cluster;
  std::vector<TimedTask> timeline;
  StepTime time;
  MemoryUse memory;
};

}  // namespace shardwright::internal
