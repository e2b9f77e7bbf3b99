#include "launcher/rpc/client_stream.h"

#include <mutex>

#include "launcher/rpc/channel.h"
#include "proto/worker.grpc.pb.h"

namespace shardwright::internal {

template <typename Up, typename Down>
struct ClientStream<Up, Down>::State {
  static constexpr bool kOfWorker = std::is_same_v<Up, rpc::Report>;

  State(const Endpoint& endpoint, Seconds patience)
      : stub(connect_channel(endpoint, patience)), context(endpoint) {
    if constexpr (kOfWorker) {
      stream = stub.Work(&context);
    } else {
      stream = stub.Attend(&context);
    }
  }

  rpc::Coordinator::Stub stub;
  CallContext context;
  std::unique_ptr<grpc::ClientReaderWriter<Up, Down>> stream;
  std::mutex writing;  // gRPC forbids a write during or after Finish.
  bool finished = false;
};

template <typename Up, typename Down>
ClientStream<Up, Down>::ClientStream(const Endpoint& endpoint, Seconds patience)
    : state_(std::make_unique<State>(endpoint, patience)) {}

template <typename Up, typename Down>
ClientStream<Up, Down>::~ClientStream() {
  state_->context.TryCancel();
}

template <typename Up, typename Down>
void ClientStream<Up, Down>::send(const Up& report, std::string_view attachment) {
  const std::lock_guard lock(state_->writing);
  if (state_->finished) return;
  if constexpr (State::kOfWorker) {
    write_envelope(*state_->stream, report, attachment);
  } else {
    state_->stream->Write(report);
  }
}

template <typename Up, typename Down>
std::optional<Envelope<Down>> ClientStream<Up, Down>::receive() {
  if constexpr (State::kOfWorker) {
    return read_envelope<Down>(*state_->stream);
  } else {
    Envelope<Down> envelope;
    return state_->stream->Read(&envelope.body) ? std::optional(envelope) : std::nullopt;
  }
}

template <typename Up, typename Down>
typename ClientStream<Up, Down>::Ending ClientStream<Up, Down>::finish() {
  const std::lock_guard lock(state_->writing);
  state_->finished = true;
  const grpc::Status status = state_->stream->Finish();
  return {status.error_message(), status.error_code() == grpc::StatusCode::FAILED_PRECONDITION};
}

template class ClientStream<rpc::Report, rpc::Command>;
template class ClientStream<rpc::TaskReport, rpc::TaskCommand>;

}  // namespace shardwright::internal
