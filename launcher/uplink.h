// A worker's end of its stream to the coordinator.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/endpoint.h"

namespace shardwright::rpc {
class Command;
class Report;
}  // namespace shardwright::rpc

namespace shardwright::internal {

template <typename Body>
struct Letter;

// One thread may send while another receives.
class Uplink {
 public:
  explicit Uplink(const Endpoint& endpoint);
  ~Uplink();

  // A stream that has ended is `receive`'s to report.
  void send(const rpc::Report& report, std::string_view attachment = {});
  // Waits for the next command. Nothing once the stream has ended.
  std::optional<Letter<rpc::Command>> receive();

  // Why it ended. Call it once, after that.
  std::string finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
