#include "launcher/rpc/coordinator_server.h"

#include <fmt/format.h>

#include <mutex>

#include "core/io/files.h"
#include "launcher/os/process.h"
#include "launcher/os/signals.h"
#include "launcher/rpc/server.h"
#include "launcher/rpc/tls.h"
#include "launcher/rpc/wire.h"
#include "proto/worker.grpc.pb.h"

namespace shardwright::internal {
namespace {

using Context = grpc::ServerContext;

// gRPC replaces a status text that is longer than this with an error of its own.
constexpr size_t kLongestStatusText = 2000;

}  // namespace

// Each stream is read by the gRPC thread that serves it, and written by whichever thread calls the
// WorkerGroup or the Tasks.
class CoordinatorServer::Service final : public rpc::Coordinator::Service {
 public:
  explicit Service(CoordinatorServerOptions options)
      : options_(std::move(options)), tasks_(options_.tasks) {
    raise_open_file_limit();  // Each worker takes a socket.
    endpoint_.address = fmt::format("{}:{}", options_.host, options_.port);
    endpoint_.token = options_.token.empty() ? random_name() + random_name() : options_.token;
    if (options_.tls) add_certificate(endpoint_);
    server_.emplace(endpoint_, *this, rpc::Coordinator::service_full_name(), options_.patience);
    for (const std::string& host :
         options_.host == kEveryAddress ? own_addresses() : std::vector{options_.host}) {
      endpoint_.other_addresses.push_back(fmt::format("{}:{}", host, server_->port()));
    }
    endpoint_.address = endpoint_.other_addresses.front();
    endpoint_.other_addresses.erase(endpoint_.other_addresses.begin());
  }

  ~Service() override { fail("the job has ended"); }

  grpc::Status GetStatus(Context* context, const rpc::StatusRequest* /*request*/,
                         rpc::Status* status) override {
    if (auto refusal = check_token(*context, endpoint_.token); !refusal.ok()) return refusal;
    status->set_json(options_.hooks.status(views()));
    return grpc::Status::OK;
  }

  grpc::Status Save(Context* context, const rpc::SaveRequest* /*request*/,
                    rpc::SaveAnswer* answer) override {
    return save(*context, /*stop=*/false, *answer);
  }

  grpc::Status Stop(Context* context, const rpc::SaveRequest* /*request*/,
                    rpc::SaveAnswer* answer) override {
    return save(*context, /*stop=*/true, *answer);
  }

  grpc::Status Work(Context* context,
                    grpc::ServerReaderWriter<rpc::Command, rpc::Report>* stream) override {
    if (auto refusal = check_token(*context, endpoint_.token); !refusal.ok()) return refusal;
    rpc::Report first;
    const bool spoke = stream->Read(&first);
    const rpc::Report::Hello& hello = first.hello();
    const int rank = hello.rank();
    const std::shared_ptr<WorkerGroup> worker_group = group_of_attempt(hello.attempt());
    const auto write = [stream](const rpc::Command& command, std::string_view attachment) {
      write_envelope(*stream, command, attachment);
    };
    if (!spoke || !worker_group ||
        !worker_group->join(
            {rank, hello.host(), hello.pid(), hello.log(), hello.address(), hello.machine()},
            hello.version(), {write, [context] { context->TryCancel(); }})) {
      return {grpc::FAILED_PRECONDITION, "the job refused this rank"};
    }
    while (auto envelope = read_envelope<rpc::Report>(*stream, [&] { worker_group->hear(rank); })) {
      if (envelope->body.has_signal()) {
        signalled(envelope->body.signal(), worker_group->name_of(rank));
      } else {
        worker_group->deliver(rank, std::move(*envelope));
      }
    }
    worker_group->leave(rank);
    return grpc::Status::OK;
  }

  grpc::Status Attend(
      Context* context,
      grpc::ServerReaderWriter<rpc::TaskCommand, rpc::TaskReport>* stream) override {
    if (auto refusal = check_token(*context, endpoint_.token); !refusal.ok()) return refusal;
    rpc::TaskReport report;
    if (!stream->Read(&report) || tasks_.count() == 0 || report.hello().launch() != options_.launch)
      return {grpc::FAILED_PRECONDITION, "the coordinator belongs to another job"};
    const int task = report.hello().task();
    const std::string name = fmt::format("task {} (on {})", task, report.hello().host());
    if (report.hello().version() != version()) {
      const std::string why = describe_other_version(name, report.hello().version());
      fail(why);
      return {grpc::FAILED_PRECONDITION, why};
    }
    const auto write = [stream](const rpc::TaskCommand& command, std::string_view /*attachment*/) {
      stream->Write(command);
    };
    if (!tasks_.join(task, {write}))
      return {grpc::UNAVAILABLE, "the job already has a task of this number"};
    while (stream->Read(&report)) {
      if (report.has_signal()) signalled(report.signal(), name);
      if (report.has_roll_call()) tasks_.answer(task, report.roll_call());
      if (const auto worker_group = group_of_attempt(report.loss().attempt());
          worker_group && report.has_loss())
        worker_group->lose_process(report.loss().account());
    }
    if (const Tasks::Departure gone = tasks_.leave(task); !gone.was_dismissed)
      lose_task(name, gone.attempt);
    return grpc::Status::OK;
  }

  grpc::Status Gather(Context* context, const rpc::Contribution* given,
                      rpc::Gathered* gathered) override {
    if (auto refusal = check_token(*context, endpoint_.token); !refusal.ok()) return refusal;
    if (tasks_.count() == 0) return {grpc::FAILED_PRECONDITION, "the job has no tasks"};
    std::optional<std::string> data = tasks_.gather(given->attempt(), given->round(), given->data(),
                                                    [&] { return context->IsCancelled(); });
    if (!data) return grpc::Status::CANCELLED;
    gathered->set_data(std::move(*data));
    return grpc::Status::OK;
  }

 private:
  friend class CoordinatorServer;

  grpc::Status save(Context& context, bool stop, rpc::SaveAnswer& answer) {
    if (auto refusal = check_token(context, endpoint_.token); !refusal.ok()) return refusal;
    if (!options_.hooks.save) return {grpc::ABORTED, "the job has no folder for checkpoints"};
    server_->linger();
    const SaveOutcome outcome = options_.hooks.save(stop, [&] { return context.IsCancelled(); });
    if (!outcome.error.empty()) return {grpc::ABORTED, outcome.error.substr(0, kLongestStatusText)};
    answer.set_step(outcome.step);
    answer.set_checkpoint(as_utf8(outcome.checkpoint));
    return grpc::Status::OK;
  }

  void signalled(int signal, const std::string& who) {
    const std::string what = fmt::format("{} to {}", signal_name(signal), who);
    if (options_.hooks.signalled) return options_.hooks.signalled(what);
    fail(what + " ended the job");
  }

  std::shared_ptr<WorkerGroup> group_of_attempt(int attempt) const {
    const std::lock_guard lock(mutex_);
    return worker_group_ && worker_group_->options().attempt == attempt ? worker_group_ : nullptr;
  }

  std::vector<WorkerView> views() const {
    const std::lock_guard lock(mutex_);
    return worker_group_ ? worker_group_->views() : std::vector<WorkerView>();
  }

  void fail(const std::string& why) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = why;
    if (worker_group_) worker_group_->fail(why);
  }

  void lose_task(const std::string& name, int attempt) {
    if (options_.is_elastic) {
      if (const auto worker_group = group_of_attempt(attempt))
        worker_group->lose_process(name + " has died or cannot be reached");
      return;
    }
    const std::string why = name +
                            " has died or cannot be reached, and only its scheduler can "
                            "start it again";
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = why;
    if (worker_group_) worker_group_->lose_for_good(why);
  }

  const CoordinatorServerOptions options_;
  Endpoint endpoint_;
  Tasks tasks_;

  mutable std::mutex mutex_;
  std::shared_ptr<WorkerGroup> worker_group_;
  std::optional<std::string> failure_;

  std::optional<Server> server_;
};

CoordinatorServer::CoordinatorServer(CoordinatorServerOptions options)
    : service_(std::make_unique<Service>(std::move(options))) {}
CoordinatorServer::~CoordinatorServer() = default;

const Endpoint& CoordinatorServer::endpoint() const { return service_->endpoint_; }
Tasks& CoordinatorServer::tasks() { return service_->tasks_; }

std::shared_ptr<WorkerGroup> CoordinatorServer::new_worker_group(WorkerGroupOptions options) {
  const std::lock_guard lock(service_->mutex_);
  if (service_->failure_) throw Error(*service_->failure_);
  std::shared_ptr<WorkerGroup>& worker_group = service_->worker_group_;
  if (worker_group) worker_group->fail("the job has started other workers");
  options.attempt = worker_group ? worker_group->options().attempt + 1 : 0;
  return worker_group = std::make_shared<WorkerGroup>(std::move(options));
}

std::vector<WorkerView> CoordinatorServer::views() const { return service_->views(); }
void CoordinatorServer::fail(const std::string& why) { service_->fail(why); }

void CoordinatorServer::throw_if_failed() const {
  const std::lock_guard lock(service_->mutex_);
  if (service_->failure_) throw Error(*service_->failure_);
}

}  // namespace shardwright::internal
