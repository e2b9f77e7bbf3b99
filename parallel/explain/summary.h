// What a user asks of a plan first: does it fit, how is it laid out, and how fast will it be?
#pragma once

#include "parallel/explain/explanation.h"
#include "parallel/explain/throughput.h"

namespace shardwright::internal {

// The command replaces `model` and the verdict on memory, since it knows the model's name, the
// --memory flag and this host.
struct PlanSummary {
  explicit PlanSummary(const Plan& plan);

  // The head of the text and of the page. Each row is a label and its answer.
  std::vector<Row> head_rows() const;
  // The head, the explanation and the first few slow paths and warnings. It has at most 36 lines.
  std::string to_text() const;
  // One page with the same head, and the pipeline's timeline, memory over time and the graph.
  std::string to_html() const;

  Explanation explanation;
  Throughput throughput;
  std::vector<SlowPath> slow_paths;
  int64_t reserve = 0;  // The bytes that a worker needs outside its arena.

  std::string model = "a graph";
  int64_t capacity = 0;  // The bytes that a device has for its arena and reserve; 0 if unknown.
  bool fits = true;
  std::string fit_reason;
};

}  // namespace shardwright::internal
