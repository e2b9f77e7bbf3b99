#include "launcher/worker/monitor.h"

#include <fmt/format.h>
#include <unistd.h>

#include "launcher/os/host.h"
#include "launcher/rpc/network.h"
#include "launcher/rpc/server.h"
#include "launcher/rpc/wire.h"
#include "launcher/worker/gauges.h"
#include "proto/monitor.grpc.pb.h"

namespace shardwright::internal {

class Monitor::Service final : public rpc::Worker::Service {
 public:
  using Context = grpc::ServerContext;

  Service(Endpoint endpoint, int rank, Gauges& gauges)
      : token_(endpoint.token), rank_(rank), gauges_(gauges) {
    const std::string host = address_towards(endpoint.address);
    endpoint.address = host + ":0";
    server_.emplace(endpoint, *this, rpc::Worker::service_full_name());
    address_ = fmt::format("{}:{}", host, server_->port());
  }

  ~Service() override { gauges_.close(); }

  grpc::Status GetStatus(Context* context, const rpc::WorkerRequest* /*request*/,
                         rpc::WorkerStatus* status) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    status->set_rank(rank_);
    status->set_host(as_utf8(host_name()));
    status->set_pid(getpid());
    status->set_version(version());
    *status->mutable_activity() = gauges_.current_activity();
    *status->mutable_memory() = gauges_.memory();
    if (auto step = gauges_.last_step()) *status->mutable_last_step() = std::move(*step);
    status->set_unix_microseconds(Gauges::WallClock::now().time_since_epoch() /
                                  std::chrono::microseconds(1));
    return grpc::Status::OK;
  }

  grpc::Status StreamMetrics(Context* context, const rpc::WorkerRequest* /*request*/,
                             grpc::ServerWriter<rpc::StepMetrics>* writer) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    server_->linger();
    gauges_.follow_steps([&](const rpc::StepMetrics& metrics) { return writer->Write(metrics); },
                         [&] { return context->IsCancelled(); });
    return grpc::Status::OK;
  }

  grpc::Status GetMemory(Context* context, const rpc::WorkerRequest* /*request*/,
                         rpc::Memory* memory) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    *memory = gauges_.memory();
    return grpc::Status::OK;
  }

  grpc::Status GetActivity(Context* context, const rpc::WorkerRequest* /*request*/,
                           rpc::Activity* activity) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    *activity = gauges_.current_activity();
    return grpc::Status::OK;
  }

  grpc::Status Trace(Context* context, const rpc::TraceRequest* request,
                     rpc::Timeline* timeline) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    server_->linger();
    auto recorded = gauges_.trace(*request, [&] { return context->IsCancelled(); });
    if (!recorded) return {grpc::StatusCode::ABORTED, "it is recording another trace"};
    *timeline = std::move(*recorded);
    return grpc::Status::OK;
  }

 private:
  friend class Monitor;

  std::string token_;
  int rank_;
  Gauges& gauges_;
  std::string address_;
  std::optional<Server> server_;
};

Monitor::Monitor(const Endpoint& coordinator, int rank, Gauges& gauges)
    : service_(std::make_unique<Service>(coordinator, rank, gauges)) {}
Monitor::~Monitor() = default;

const std::string& Monitor::address() const { return service_->address_; }

}  // namespace shardwright::internal
