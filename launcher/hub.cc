#include "launcher/hub.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <grpc/support/log.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <random>

#include "core/error.h"
#include "launcher/wire.h"
#include "launcher/worker_log.h"
#include "proto/worker.grpc.pb.h"

namespace shardwright::internal {
namespace {

using Stream = grpc::ServerReaderWriter<rpc::Command, rpc::Report>;
using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollInterval(50);
// A larger attachment may not fit the stream's buffers, and then waits for the worker to read.
constexpr size_t kBufferedBytes = size_t{256} << 10;
constexpr std::chrono::seconds kJoinTimeout(120);
// A rank's death can make its peers fail before its own stream is seen to end. So any other cause
// waits this long for a death to explain it.
constexpr std::chrono::milliseconds kBlameDelay(200);

std::string make_token() {
  std::random_device random("/dev/urandom");
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

// Takes a time that does not depend on where they differ.
bool same_secret(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

std::string describe(const WorkerInfo& worker) {
  return fmt::format("rank {} (pid {} on {})", worker.rank, worker.pid, worker.host);
}

std::string describe_death(const WorkerInfo& worker) {
  const std::string error = last_error_in(worker.log);
  return describe(worker) +
         (error.empty() ? " died with no error of its own: it was killed, or memory ran out"
                        : " died, and its log ends: " + error);
}

grpc::Status unauthenticated() {
  return {grpc::StatusCode::UNAUTHENTICATED, "this call needs the job's token"};
}

}  // namespace

// Each worker's stream is read by the gRPC thread that serves it, and written by Hub's caller.
class Hub::Service final : public rpc::Coordinator::Service {
 public:
  explicit Service(HubOptions options) : options_(std::move(options)), links_(options_.ranks) {
    endpoint_.token = make_token();
    listen();
  }

  ~Service() override {
    fail("the job has ended");
    server_->Shutdown(std::chrono::system_clock::now());
  }

  grpc::Status GetStatus(grpc::ServerContext* context, const rpc::StatusRequest* /*request*/,
                         rpc::Status* status) override {
    if (!has_token(*context)) return unauthenticated();
    status->set_json(options_.status());
    return grpc::Status::OK;
  }

  grpc::Status Work(grpc::ServerContext* context, Stream* stream) override {
    if (!has_token(*context)) return unauthenticated();
    rpc::Report first;
    Link* link = stream->Read(&first) ? admit(first.hello(), context, stream) : nullptr;
    if (link == nullptr)
      return {grpc::StatusCode::FAILED_PRECONDITION, "the job refused this rank"};
    while (auto letter = read_letter<rpc::Report>(*stream)) deliver(*link, std::move(*letter));
    close(*link);
    return grpc::Status::OK;
  }

 private:
  friend class Hub;

  struct Link {
    std::optional<WorkerInfo> worker;
    grpc::ServerContext* context = nullptr;
    std::deque<Letter<rpc::Report>> reports;
    std::mutex writing;  // Keeps `stream` alive during a write.
    Stream* stream = nullptr;
  };

  void listen() {
    // gRPC would print its own account of a port that is taken, beside the error below.
    const bool may_be_taken = options_.port != 0;
    if (may_be_taken) gpr_set_log_function([](gpr_log_func_args* /*entry*/) {});
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
                  .AddListeningPort(fmt::format("127.0.0.1:{}", options_.port),
                                    grpc::InsecureServerCredentials(), &port)
                  .RegisterService(this)
                  .BuildAndStart();
    if (may_be_taken) gpr_set_log_function(nullptr);
    if (!server_) {
      throw ValueError(fmt::format("cannot listen on 127.0.0.1:{}: the port is in use or reserved",
                                   options_.port));
    }
    endpoint_.address = fmt::format("127.0.0.1:{}", port);
  }

  bool has_token(const grpc::ServerContext& context) const {
    const auto found = context.client_metadata().find(kAuthorizationKey);
    return found != context.client_metadata().end() &&
           same_secret({found->second.data(), found->second.size()},
                       authorization(endpoint_.token));
  }

  Link* admit(const rpc::Report::Hello& hello, grpc::ServerContext* context, Stream* stream) {
    const WorkerInfo worker{hello.rank(), hello.host(), hello.pid(), hello.log()};
    const Lock lock(mutex_);
    if (worker.rank < 0 || worker.rank >= options_.ranks || links_[worker.rank].worker) {
      return nullptr;
    }
    if (hello.version() != version()) {
      end(fmt::format("{} runs Shardwright {}, but its coordinator runs {}. They must be the same.",
                      describe(worker), hello.version(), version()));
    }
    if (failure_) return nullptr;
    Link& link = links_[worker.rank];
    link.worker = worker;
    link.context = context;
    link.stream = stream;
    ++joined_;
    blame_first_death();
    changed_.notify_all();
    return &link;
  }

  void deliver(Link& link, Letter<rpc::Report> letter) {
    if (letter.body.has_failure()) {
      suspect(fmt::format("{} failed: {}", describe(*link.worker), letter.attachment));
      return;
    }
    const Lock lock(mutex_);
    link.reports.push_back(std::move(letter));
    changed_.notify_all();
  }

  void close(Link& link) {
    {
      const Lock lock(mutex_);
      link.context = nullptr;
      if (!first_death_ && !dismissed_) first_death_ = link.worker;
      blame_first_death();
    }
    const Lock lock(link.writing);
    link.stream = nullptr;
  }

  void fail(const std::string& why) {
    const Lock lock(mutex_);
    end(why);
  }

  void suspect(const std::string& why) {
    Lock lock(mutex_);
    if (dismissed_) return;
    if (!first_suspect_) first_suspect_ = why + absentees();
    changed_.wait_for(lock, kBlameDelay, [&] { return failure_.has_value(); });
    end(*first_suspect_);
  }

  void poll_if_due() {
    if (Clock::now() < next_poll_) return;
    try {
      if (options_.poll) options_.poll();
    } catch (...) {
      fail("the job was interrupted, and its workers have stopped");
      throw;
    }
    next_poll_ = Clock::now() + kPollInterval;
  }

  // Returns with `mutex_` held, once `ready` holds. Throws if the job has failed.
  template <typename Ready>
  Lock wait(const Ready& ready) {
    while (true) {
      poll_if_due();
      Lock lock(mutex_);
      if (!changed_.wait_until(lock, next_poll_, [&] { return failure_ || ready(); })) continue;
      throw_if_failed();
      return lock;
    }
  }

  // The rest need `mutex_` to be held.

  // While a rank is missing, the first to be seen dying may be the victim of its death.
  void blame_first_death() {
    if (first_death_ && !failure_ && joined_ == options_.ranks) end(describe_death(*first_death_));
  }

  void end(const std::string& why) {
    if (failure_) return;
    failure_ = why;
    for (const Link& link : links_) {
      if (link.context != nullptr) link.context->TryCancel();
    }
    changed_.notify_all();
  }

  std::string absentees() const {
    std::vector<std::string> missing;
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (!links_[rank].worker) missing.push_back(fmt::format("rank {}", rank));
    }
    return missing.empty() ? "" : fmt::format("\nNot heard from: {}.", fmt::join(missing, ", "));
  }

  void throw_if_failed() const {
    if (failure_) throw Error(*failure_);
  }

  const HubOptions options_;
  Endpoint endpoint_;
  Clock::time_point next_poll_;  // Hub's caller's.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Link> links_;
  int joined_ = 0;
  bool dismissed_ = false;
  std::optional<WorkerInfo> first_death_;
  std::optional<std::string> first_suspect_;
  std::optional<std::string> failure_;

  std::unique_ptr<grpc::Server> server_;
};

Hub::Hub(HubOptions options) : service_(std::make_unique<Service>(std::move(options))) {}
Hub::~Hub() = default;

const Endpoint& Hub::endpoint() const { return service_->endpoint_; }
int Hub::ranks() const { return service_->options_.ranks; }

std::vector<WorkerInfo> Hub::wait_for_workers() {
  Service& service = *service_;
  const Clock::time_point deadline = Clock::now() + kJoinTimeout;
  const Lock lock =
      service.wait([&] { return service.joined_ == ranks() || Clock::now() > deadline; });
  if (service.joined_ < ranks()) {
    service.end(fmt::format("the workers did not start within {} seconds.{}", kJoinTimeout.count(),
                            service.absentees()));
  }
  service.throw_if_failed();
  std::vector<WorkerInfo> workers;
  for (const Service::Link& link : service.links_) workers.push_back(*link.worker);
  return workers;
}

void Hub::send(int rank, const rpc::Command& command, std::string_view attachment) {
  Service::Link& link = service_->links_[rank];
  const auto write = [&] {
    const Lock lock(link.writing);
    // A stream that has ended is the next `receive`'s to report.
    if (link.stream != nullptr) write_letter(*link.stream, command, attachment);
  };
  if (!service_->options_.poll || attachment.size() <= kBufferedBytes) return write();
  // A poll that throws cuts the stream, which ends the write.
  std::future<void> writing = std::async(std::launch::async, write);
  while (writing.wait_until(service_->next_poll_) == std::future_status::timeout) poll();
  writing.get();
}

Letter<rpc::Report> Hub::receive(int rank) {
  auto& reports = service_->links_[rank].reports;
  const Lock lock = service_->wait([&] { return !reports.empty(); });
  Letter<rpc::Report> letter = std::move(reports.front());
  reports.pop_front();
  return letter;
}

void Hub::poll() { service_->poll_if_due(); }

std::string Hub::name_of(int rank) const {
  const Lock lock(service_->mutex_);
  return describe(service_->links_[rank].worker.value_or(WorkerInfo{.rank = rank}));
}

std::optional<std::string> Hub::failure() const {
  const Lock lock(service_->mutex_);
  return service_->failure_;
}

void Hub::fail(const std::string& why) { service_->fail(why); }
void Hub::lose_process(const std::string& what) { service_->suspect(what); }

bool Hub::dismiss() {
  {
    const Lock lock(service_->mutex_);
    service_->dismissed_ = true;
    if (service_->failure_ || service_->joined_ < ranks()) return false;
  }
  rpc::Command command;
  command.mutable_exit();
  for (int rank = 0; rank < ranks(); ++rank) send(rank, command);
  return true;
}

}  // namespace shardwright::internal
