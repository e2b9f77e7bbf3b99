// The client's side of a call to one of a job's servers. Only source files include this.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

// Call it before any other use of gRPC. It throws an Error in a child that was forked while its
// parent used gRPC: the child lacks gRPC's threads, so every call would wait for ever.
void claim_grpc();

// With a `patience`, calls end once the server has answered no ping for about that long.
std::shared_ptr<grpc::Channel> open_channel(const Endpoint& endpoint, Seconds patience = {});

// Opens a channel, and returns once it has connected or ten seconds have passed. Of a large job's
// thousands of connections, one can fail for a passing reason, and a call that is made at once
// fails with it.
std::shared_ptr<grpc::Channel> connect_channel(const Endpoint& endpoint, Seconds patience = {});

// A call that carries the token, and fails after `limit` unless that is 0.
struct CallContext : grpc::ClientContext {
  explicit CallContext(const Endpoint& endpoint, Seconds limit = {});
};

}  // namespace shardwright::internal
