#include "launcher/uplink.h"

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <mutex>

#include "launcher/wire.h"
#include "proto/worker.grpc.pb.h"

namespace shardwright::internal {
namespace {

// One call to a coordinator.
struct Client {
  explicit Client(const Endpoint& endpoint) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    stub = rpc::Coordinator::NewStub(grpc::CreateCustomChannel(
        "ipv4:" + endpoint.address, grpc::InsecureChannelCredentials(), arguments));
    context.AddMetadata(kAuthorizationKey, authorization(endpoint.token));
  }

  std::unique_ptr<rpc::Coordinator::Stub> stub;
  grpc::ClientContext context;
};

}  // namespace

struct Uplink::State {
  explicit State(const Endpoint& endpoint)
      : client(endpoint), stream(client.stub->Work(&client.context)) {}

  Client client;
  std::unique_ptr<grpc::ClientReaderWriter<rpc::Report, rpc::Command>> stream;
  std::mutex writing;  // gRPC forbids a write during or after Finish.
  bool finished = false;
};

Uplink::Uplink(const Endpoint& endpoint) : state_(std::make_unique<State>(endpoint)) {}
Uplink::~Uplink() { state_->client.context.TryCancel(); }

void Uplink::send(const rpc::Report& report, std::string_view attachment) {
  const std::lock_guard lock(state_->writing);
  if (!state_->finished) write_letter(*state_->stream, report, attachment);
}

std::optional<Letter<rpc::Command>> Uplink::receive() {
  return read_letter<rpc::Command>(*state_->stream);
}

std::string Uplink::finish() {
  const std::lock_guard lock(state_->writing);
  state_->finished = true;
  return state_->stream->Finish().error_message();
}

std::optional<std::string> fetch_status(const Endpoint& endpoint) {
  Client client(endpoint);
  client.context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(2));
  rpc::Status status;
  if (!client.stub->GetStatus(&client.context, {}, &status).ok()) return std::nullopt;
  return status.json();
}

}  // namespace shardwright::internal
