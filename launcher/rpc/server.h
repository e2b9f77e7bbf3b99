// What a coordinator's gRPC server and a worker's have in common. Only source files include this.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

// OK if the call carries the token, and otherwise its refusal.
grpc::Status check_token(const grpc::ServerContext& context, const std::string& token);

// Serves one service, with gRPC's health and reflection services. Those two need the token too.
class Server {
 public:
  // Listens on "HOST:PORT" of `endpoint`, where port 0 is any. One that is taken is a ValueError.
  // With a `patience`, it drops a client that has answered no ping for about that long.
  Server(const Endpoint& endpoint, grpc::Service& service, const std::string& service_name,
         Seconds patience = {});
  // Cancels the calls that are under way, and waits for their handlers.
  ~Server();

  int port() const;
  // Has the destructor give pending answers a moment to leave. Any thread may call it.
  void linger();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
