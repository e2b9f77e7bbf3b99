// Drives the workers of one job through a plan.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/ir.h"
#include "launcher/rpc/crew.h"
#include "parallel/plan_data.h"
#include "runtime/data_source.h"
#include "runtime/executor.h"

namespace shardwright::internal {

struct RankReport {
  StepStats stats;
  int64_t peak_resident_bytes = 0;
};

struct StepReport {
  int64_t step = 0;
  double loss = 0;  // These three are 0 for a forward-only plan.
  double grad_norm = 0;
  double lr = 0;
  std::vector<RankReport> ranks;
};

// Throws an Error that names the step, unless its loss and gradient norm are finite.
void require_finite(const StepReport& report);

struct StepRequest {
  int64_t step = 0;
  const Arrays* feeds = nullptr;  // Null for those that the workers read themselves.
  bool update = true;
  std::optional<double> lr = std::nullopt;
  int plan = 0;
  bool profile = false;
};

// Used from one thread at a time. Each call throws an Error if the job has failed. A call that a
// worker may decline throws too if one does, and then the job goes on.
class Coordinator {
 public:
  // Each worker checks the plan; then they connect and compile it.
  Coordinator(Crew& crew, std::shared_ptr<const PlanData> plan);

  // Returns the number by which other calls know it; the first plan's is 0. May be declined.
  int add_side_plan(std::shared_ptr<const PlanData> plan);
  void forget(int side_plan);

  // From now on, steps with no feeds read them from here. May be declined.
  void use_data(const DataSource& source);

  // Sends the graph's given values: all to the first plan, and the constants to a side plan.
  void write_given(const Ir& graph, int plan = 0);
  void write_parameters(const Arrays& values);

  // Queues a step behind those that are not finished, so that workers need not wait for it.
  void start_step(const StepRequest& request);
  void start_step(int64_t step) { start_step(StepRequest{.step = step}); }
  // Waits for the oldest. Only these may be called while any is not finished.
  StepReport finish_step();

  // Whole parameters, gradients or outputs.
  Arrays read(PortKind kind, const PortNames& names = {}, int plan = 0);

  // Returns when every rank's share of a checkpoint is on the disk. It is not yet committed. May be
  // declined.
  void save(const std::filesystem::path& folder);
  // The same in two parts. Any thread may call the second, and must before the next save. With
  // `copy`, each rank copies its share at once, and steps go on while that is written.
  void start_save(const std::filesystem::path& folder, bool copy);
  void finish_save();
  // Loads a checkpoint that suits the plan. Declined, with nothing changed, if any part is damaged.
  void restore(const std::filesystem::path& folder, bool with_state);
  // The same with its state, in one reading. If it is declined, another must be restored.
  void resume(const std::filesystem::path& folder);

  // Whether every command has been answered. After an exception, only then can the job go on.
  bool settled() const { return unanswered_ == 0; }

 private:
  using Tensors = std::vector<std::pair<std::string_view, const Array*>>;

  struct Loaded {
    std::shared_ptr<const PlanData> data;
    std::vector<std::map<std::string, Box, std::less<>>> needs;  // Of each rank.
  };

  void remember(int number, std::shared_ptr<const PlanData> plan);
  void broadcast(const rpc::Command& command, std::string_view attachment = {});
  // With each rank's part of the tensors.
  void broadcast(const rpc::Command& command, const Tensors& tensors, int plan);
  void wait_for_all();
  void write(const Tensors& tensors, int plan);

  Crew& crew_;
  std::map<int, Loaded> plans_;
  int last_number_ = 0;
  std::deque<int64_t> steps_;
  int64_t unanswered_ = 0;
};

}  // namespace shardwright::internal
