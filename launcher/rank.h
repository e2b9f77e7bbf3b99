// What a worker does for each command.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "launcher/uplink.h"
#include "runtime/data.h"
#include "runtime/executor.h"

namespace shardwright::internal {

class Rank {
 public:
  Rank(int rank, Uplink& uplink) : rank_(rank), uplink_(uplink) {}

  // Carries out any command but Exit, and answers it as proto/worker.proto says.
  void obey(const rpc::Command& command, std::string_view attachment);

 private:
  void load(std::string_view bytes, rpc::Report& answer);
  void start(int threads, const std::string& nccl_id);
  void step(int64_t step, bool update, rpc::Report& answer);
  void read(PortKind kind);
  Executor& executor();

  int rank_;
  Uplink& uplink_;
  std::shared_ptr<const PlanData> plan_;  // Only ever a checked one.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> communicator_;
  std::optional<Executor> executor_;
  std::optional<TokenData> data_;
  Arrays received_;  // For the next Write or Step.
};

}  // namespace shardwright::internal
