// A worker's or a task's end of its stream to the coordinator.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/rpc/wire.h"

namespace shardwright::internal {

// Any thread may send while one receives. The stream ends if the coordinator has answered no ping
// for `patience`, unless that is 0.
template <typename Up, typename Down>
class ClientStream {
 public:
  explicit ClientStream(const Endpoint& endpoint, Seconds patience = {});
  ~ClientStream();

  // If the stream has ended, this does nothing, and `receive` reports it. Only a worker's messages
  // have attachments.
  void send(const Up& report, std::string_view attachment = {});
  // Waits for the next command. Nothing once the stream has ended.
  std::optional<Envelope<Down>> receive();

  struct Ending {
    std::string why;
    bool refused = false;  // Whether the server refused this client, so that a retry is no use.
  };
  // Call it once, after `receive` has returned nothing.
  Ending finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

using WorkerStream = ClientStream<rpc::Report, rpc::Command>;
using TaskStream = ClientStream<rpc::TaskReport, rpc::TaskCommand>;

}  // namespace shardwright::internal
