// A step by kernel: what `plan --kernels` counts, and `train --profile` times.
#pragma once

#include <string>
#include <vector>

#include "launcher/job/coordinator.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The first rank of each stage stands for the stage. Calls that differ only in their buffers and in
// the numbers in their names, as those of equal layers do, share a row.
class KernelTable {
 public:
  explicit KernelTable(const PlanData& plan);

  // Adds the times of one profiled step.
  void add(const StepReport& report);
  bool timed() const { return !stages_[0].step_ms.empty(); }

  // Rows are sorted by their median time over the steps, or by bytes if nothing was timed.
  std::string to_text() const;
  std::string to_json() const;

 private:
  // Each figure is for a whole step.
  struct Row {
    std::string name;
    std::string kind;
    Phase phase = Phase::kForward;
    int64_t calls = 0;
    int64_t launches = 0;
    int64_t bytes = 0;
    int64_t flops = 0;
    double ms = 0;
  };

  struct StageRows {
    int rank = 0;
    std::vector<Row> rows;
    std::vector<int> row_of_call;              // -1 for a call that is in no step.
    std::vector<std::vector<double>> step_ms;  // The time of each row in each step.
  };

  static StageRows count(const PlanData& plan, int rank);
  static std::vector<Row> sorted(const StageRows& stage);
  std::string line_of(const Row& row, double total_ms) const;

  std::vector<StageRows> stages_;
};

}  // namespace shardwright::internal
