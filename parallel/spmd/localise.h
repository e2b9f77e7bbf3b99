// One task as one holder runs it: an ordinary graph with that holder's shapes.
#pragma once

#include <map>
#include <vector>

#include "parallel/pipeline/tasks.h"

namespace shardwright::internal {

// The plan's launch arguments, each listed once.
class ArgumentTable {
 public:
  explicit ArgumentTable(std::vector<Argument> first) : arguments_(std::move(first)) {}

  int number_of(const Argument& argument);
  const std::vector<Argument>& arguments() const { return arguments_; }

 private:
  std::vector<Argument> arguments_;
  std::map<std::vector<int64_t>, int> numbers_;
};

struct LocalTask {
  Ir graph;
  std::vector<int> outputs;
  std::map<int, int> shared;  // For the task's inputs and outputs, their SPMD values.
};

// The result depends on the holder only through the sizes of its blocks. Where they start is left
// to launch arguments, so that all holders of the same sizes share it.
LocalTask localise(const SpmdGraph& spmd, const TaskGraph& tasks, const std::vector<int>& nodes,
                   Holder holder, ArgumentTable& table);

}  // namespace shardwright::internal
