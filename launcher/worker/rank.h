// What a worker does for each command.
#pragma once

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "launcher/rpc/client_stream.h"
#include "launcher/worker/gauges.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/read_ahead.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

// A worker's place in its job.
struct RankPosition {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;              // Among the workers of its host.
  int siblings = 1;                // The workers that share its cores, itself included.
  bool device_by_default = false;  // Whether nobody asked for the job's kind of device.
};

class Rank {
 public:
  Rank(RankPosition position, WorkerStream& client_stream, Gauges& gauges)
      : position_(position), client_stream_(client_stream), gauges_(gauges) {}

  // Carries out any command but Exit and Hold, and answers it as proto/worker.proto says.
  void obey(const rpc::Command& command, std::string_view attachment);

  // Ends the collectives that a GPU is in, which would otherwise never end. Any thread may call it.
  void abort();
  // Ensures that no further step of that grant begins, on any rank. Any thread may call it.
  void hold(int64_t grant) { held_grant_ = grant; }

 private:
  void carry_out(const rpc::Command& command, std::string_view attachment, rpc::Report& answer);
  void load(std::string_view bytes, rpc::Report& answer);
  void connect(bool cuda, int threads, const std::string& nccl_id);
  void start(const rpc::Command::Start& start);
  void load_evaluation(int number, std::string_view bytes);
  void write(const rpc::Command::Write& write);
  void step(const rpc::Command::Step& step, rpc::Report& answer);
  void run_grant(const rpc::Command::Grant& grant);
  // Runs a step whose feeds are in place. `stats` has what it has cost since it `began`.
  rpc::Report::Outcome run_fed(const rpc::Command::Step& step, StepStats stats,
                               Clock::time_point began);
  void save(const std::string& folder, const PieceSource& pieces);
  void read(const rpc::Command::Read& read);
  void save_apart(const rpc::Command::Save& save);
  void restore(const rpc::Command::Restore& restore);
  void examine(bool cuda, rpc::Report& answer);
  void measure(const rpc::Command::Measure& measure, rpc::Report& answer);
  Executor& executor(int plan = 0);
  Reader received() const;
  void enter(ActivityKind kind) { gauges_.activity()->enter(kind); }

  RankPosition position_;
  WorkerStream& client_stream_;
  Gauges& gauges_;
  std::shared_ptr<const PlanData> plan_;  // The training plan, once it has passed its check.
  std::mutex connecting_;                 // Guards `device_` and `communicator_` against `abort`.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> communicator_;
  std::vector<std::vector<int>> measured_groups_;
  std::optional<Executor> executor_;
  std::map<int, Executor> evaluations_;
  std::optional<ReadAhead> data_;
  std::map<std::string, Piece> received_;  // For the next Write or Step.
  std::atomic<int64_t> held_grant_ = 0;
  bool has_trained_ = false;
  std::future<void> saving_;
};

}  // namespace shardwright::internal
