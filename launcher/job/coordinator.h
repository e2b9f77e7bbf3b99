// Drives the workers of one job through a plan.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "core/graph/ir.h"
#include "launcher/rpc/worker_group.h"
#include "parallel/plan/plan_data.h"
#include "runtime/data/data_source.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

struct RankReport {
  StepStats stats;
  int64_t peak_resident_bytes = 0;
};

struct StepReport {
  int64_t step = 0;
  double loss = 0;  // The loss, the norm and the rate are 0 for a forward-only plan.
  double grad_norm = 0;
  double lr = 0;
  bool updated = false;  // False after a step that was not finite, or had no `update`.
  Seconds took = {};     // Both times are by the reporting rank's clock.
  double ended_unix_seconds = 0;
  std::vector<RankReport> ranks;  // Only if it was profiled, or its feeds were sent.
};

// For a training step that did not update: "the loss is not finite at step 3 (loss nan, ...)".
std::string describe_bad_step(const StepReport& report);
// Throws an Error with the text of `describe_bad_step`, unless the training step updated.
void require_finite(const StepReport& report);

struct StepRequest {
  int64_t step = 0;
  const Arrays* feeds = nullptr;  // Null for those that the workers read themselves.
  bool update = true;
  std::optional<double> lr = std::nullopt;
  int plan = 0;
  bool profile = false;
  // How many updates the optimizer has made. By default, one in each earlier step.
  std::optional<int64_t> updates_done = std::nullopt;
};

// A range of training steps that the workers run with no word from the coordinator, on data that
// they read themselves.
struct Grant {
  int64_t first = 1;
  int64_t last = 0;
  int64_t updates_done = 0;    // Before `first`.
  int64_t skip_bad_steps = 0;  // One more bad step than this in a row ends the grant.
  int64_t bad_in_a_row = 0;    // Just before `first`.
  bool profile = false;
  // Polled by `next_step`. Once it is true, the steps that have begun are the last.
  std::function<bool()> should_end = {};
};

// A rank could not read a step's data, so no rank ran that step.
class BadData : public Error {
 public:
  using Error::Error;
};

// Used from one thread at a time. Each call throws an Error if the job has failed. A call that a
// worker may decline throws too if one does, and then the job goes on.
class Coordinator {
 public:
  // Each worker checks the plan; then they connect and compile it.
  Coordinator(WorkerGroup& worker_group, std::shared_ptr<const PlanData> plan);

  // Sends an evaluation plan to the workers, and returns the number by which other calls name it.
  // The training plan's number is 0. May be declined.
  int add_evaluation_plan(std::shared_ptr<const PlanData> plan);
  void forget(int evaluation_plan);

  // From now on, steps with no feeds read them from `source`. May be declined.
  void use_data(const DataSource& source);

  // Sends the graph's given values: all of them to the training plan, and only the constants to an
  // evaluation plan.
  void write_given(const Ir& graph, int plan = 0);
  void write_parameters(const Arrays& values);

  // Queues a step behind those that are not finished, so that workers need not wait for it.
  void start_step(const StepRequest& request);
  void start_step(int64_t step) { start_step(StepRequest{.step = step}); }
  // Waits for the oldest queued step. While any step is unfinished, only `start_step` and this may
  // be called.
  StepReport finish_step();

  void start_steps(Grant grant);
  // Returns the granted steps' reports in order, and then nothing, once every rank is idle. Until
  // then only this and `finish_save` may be called. If it throws BadData, the job is still settled.
  std::optional<StepReport> next_step();

  // Gathers whole parameters, gradients or outputs from the ranks' shards.
  Arrays read(PortKind kind, const PortNames& names = {}, int plan = 0);

  // Returns when every rank's share of a checkpoint is on the disk. It is not yet committed. May be
  // declined.
  void save(const std::filesystem::path& folder);
  // `save` in two parts. Any thread may call `finish_save`, which must come before the next save.
  // With `copy`, each rank copies its shards at once, and steps go on while the copy is written.
  void start_save(const std::filesystem::path& folder, bool copy);
  void finish_save();
  // Loads a checkpoint that suits the plan. Declined, with nothing changed, if any part is damaged.
  void restore(const std::filesystem::path& folder, bool with_state);
  // Loads a checkpoint with its optimizer state, without the trial reading that `restore` makes
  // first. If it is declined, the weights are partly overwritten, and another checkpoint must be
  // loaded.
  void resume(const std::filesystem::path& folder);

  // Whether every command has been answered. After an exception, only then can the job go on.
  bool settled() const { return unanswered_ == 0; }

 private:
  using Tensors = std::vector<std::pair<std::string_view, const Array*>>;

  struct Loaded {
    std::shared_ptr<const PlanData> data;
    // The box of each tensor that each rank needs. It is filled in when the first tensor is sent.
    std::vector<std::map<std::string, Box, std::less<>>> needs = {};
  };

  // The grant that is under way. Its counts follow the reports that have been given out.
  struct Stepping {
    Grant grant;
    int64_t sent_through = 0;  // The last step that the workers may run.
    bool held = false;
    std::map<int, std::deque<StepReport>> arrived = {};  // By rank.
  };

  void send_grant();
  void hold_if_asked();
  // The next report of that rank, or its answer to the grant.
  std::variant<StepReport, Envelope<rpc::Report>> receive_step(int rank);
  void end_grant(const Envelope<rpc::Report>& reporters_answer);
  std::string on_host_of(int rank) const;
  void broadcast(const rpc::Command& command, std::string_view attachment = {});
  // Sends every rank the command, with its own shards of the tensors.
  void broadcast(const rpc::Command& command, const Tensors& tensors, int plan);
  void wait_for_all();
  void write(const Tensors& tensors, int plan);

  WorkerGroup& worker_group_;
  std::map<int, Loaded> plans_;
  int last_number_ = 0;
  int reporter_;
  std::optional<Stepping> stepping_;
  int64_t grants_sent_ = 0;
  int64_t unanswered_ = 0;
};

}  // namespace shardwright::internal
