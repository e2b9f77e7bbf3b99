// What a worker does for each command.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "launcher/uplink.h"
#include "proto/worker.pb.h"
#include "runtime/data_source.h"
#include "runtime/executor.h"

namespace shardwright::internal {

class Rank {
 public:
  Rank(int rank, Uplink& uplink) : rank_(rank), uplink_(uplink) {}

  // Carries out any command but Exit, and answers it as proto/worker.proto says.
  void obey(const rpc::Command& command, std::string_view attachment);

 private:
  void carry_out(const rpc::Command& command, std::string_view attachment, rpc::Report& answer);
  void load(std::string_view bytes, rpc::Report& answer);
  void start(int threads, const std::string& nccl_id);
  void load_side(int number, std::string_view bytes);
  void write(int plan);
  void step(const rpc::Command::Step& step, rpc::Report& answer);
  void read(const rpc::Command::Read& read);
  void restore(const rpc::Command::Restore& restore);
  Executor& executor(int plan = 0);
  Reader received() const;

  int rank_;
  Uplink& uplink_;
  std::shared_ptr<const PlanData> plan_;  // Only ever a checked one.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> communicator_;
  std::optional<Executor> executor_;
  std::map<int, Executor> sides_;
  StepReaders data_;
  std::map<std::string, Piece> received_;  // For the next Write or Step.
};

}  // namespace shardwright::internal
