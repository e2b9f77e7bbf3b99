// NCCL's collectives, on a stream of their own that events order with the compute stream.
#include <array>
#include <atomic>
#include <cstring>
#include <deque>

#include "comm/collective.h"
#include "comm/nccl/module.h"
#include "comm/nccl/session.h"
#include "core/device/cuda_handles.h"

namespace shardwright::internal {
namespace {

using Kind = Collective::Kind;

// The stream outranks the compute stream, so that a collective gets SMs while a long kernel runs.
constexpr int kStreamPriority = -1;

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return ncclUint8;
    case DType::kInt8:
      return ncclInt8;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUInt64:
      return ncclUint64;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUInt16:  // These are only gathered, so any type of their size serves.
    case DType::kInt16:
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      break;
  }
  return ncclFloat64;
}

ncclRedOp_t nccl_op(const Collective& c) {
  if (c.combiner == Combiner::kMin) return ncclMin;
  // A sum of bools is "or".
  return c.combiner == Combiner::kMax || c.dtype == DType::kBool ? ncclMax : ncclSum;
}

void enqueue(const Collective& c, ncclComm_t comm, cudaStream_t stream) {
  const ncclDataType_t type = nccl_type(c.dtype);
  switch (c.kind) {
    case Kind::kAllReduce:
      return check(ncclAllReduce(c.send, c.receive, c.count, type, nccl_op(c), comm, stream));
    case Kind::kAllGather:
      return check(ncclAllGather(c.send, c.receive, c.count, type, comm, stream));
    case Kind::kReduceScatter:
      return check(ncclReduceScatter(c.send, c.receive, c.count, type, nccl_op(c), comm, stream));
    case Kind::kExchange:
      break;
  }
  for (const Message& m : c.sends) {
    check(ncclSend(m.data, m.bytes, ncclUint8, m.peer, comm, stream));
  }
  for (const Message& m : c.receives) {
    check(ncclRecv(m.data, m.bytes, ncclUint8, m.peer, comm, stream));
  }
}

class NcclCommunicator final : public Communicator {
 public:
  // The device's GPU must be the current one.
  NcclCommunicator(const ncclUniqueId& id, int rank, int size, Device& device)
      : rank_(rank),
        size_(size),
        device_(device),
        ordinal_(device.native_stream().ordinal),
        compute_(static_cast<cudaStream_t>(device.native_stream().handle)),
        session_(id, rank, size, ordinal_) {
    device_.watch([this] {
      session_.poll();
      retire_finished();
    });
  }

  ~NcclCommunicator() override {
    device_.watch({});
    if (cudaStreamQuery(stream_.get()) != cudaSuccess) session_.abort("the rank left early");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void connect(const Groups& groups) override {
    check_groups(groups, rank_, size_);
    groups_ = groups;
    session_.run(NcclSession::kWorld, [](ncclComm_t /*comm*/) {});
    // Each communicator costs device memory. A group of all the ranks therefore reuses the world
    // communicator, and every rank decides so alike.
    for (size_t i = comms_.size(); i < groups.size(); ++i) {
      const std::vector<int>& group = groups[i];
      comms_.push_back(group.size() == size_ ? NcclSession::kWorld : session_.split(group.front()));
    }
  }

  int64_t start(const Collective& c) override { return start_together(std::array{&c}); }

  // NCCL fuses the calls between ncclGroupStart and ncclGroupEnd into one launch.
  int64_t start_together(std::span<const Collective* const> collectives) override {
    for (const Collective* c : collectives) {
      check_collective(*c, groups_, rank_, size_);
      const bool reduces = c->kind == Kind::kAllReduce || c->kind == Kind::kReduceScatter;
      if (reduces && is_integer(c->dtype) && size_of(c->dtype) == 2) {
        throw ValueError("NCCL reduces no 16-bit integers, so it cannot start: " + describe(*c));
      }
    }
    const Collective& first = *collectives.front();
    use_gpu(ordinal_);
    check(cudaEventRecord(ready_.get(), compute_), "mark the compute stream");
    check(cudaStreamWaitEvent(stream_.get(), ready_.get(), 0), "wait for the compute stream");
    session_.run(first.kind == Kind::kExchange ? NcclSession::kWorld : comms_[first.group],
                 [&](ncclComm_t comm) {
                   for (const Collective* c : collectives) enqueue(*c, comm, stream_.get());
                 });
    if (spare_.empty()) retire_finished();
    if (spare_.empty()) spare_.push_back(make_event());
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    check(cudaEventRecord(pending_.back().get(), stream_.get()), "mark a collective");
    return finished_ + std::ssize(pending_);
  }

  void wait(int64_t ticket) override {
    check_ticket(ticket, finished_ + std::ssize(pending_));
    session_.poll();
    if (ticket <= std::max<int64_t>(awaited_, finished_)) return;
    awaited_ = ticket;
    read_clock();
    check(cudaStreamWaitEvent(compute_, pending_[ticket - finished_ - 1].get(), 0),
          "wait for a collective");
    read_clock();
  }

  int64_t finished() const override { return finished_; }

  double take_device_wait_ms() override {
    double total = 0;
    for (size_t i = 0, count = std::exchange(readings_, 0); i < count; i += 2) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, clocks_[i].get(), clocks_[i + 1].get()),
            "read its GPU's clock");
      total += milliseconds;
    }
    return total;
  }

  void abort() override { session_.abort(fmt::format("rank {} aborted its communication", rank_)); }

 private:
  void retire_finished() {
    while (!pending_.empty() && cudaEventQuery(pending_.front().get()) == cudaSuccess) {
      spare_.push_back(std::move(pending_.front()));
      pending_.pop_front();
      ++finished_;
    }
  }

  void read_clock() {
    if (readings_ == clocks_.size()) clocks_.push_back(make_event(cudaEventDefault));
    check(cudaEventRecord(clocks_[readings_++].get(), compute_), "read its GPU's clock");
  }

  int rank_;
  int size_;
  Device& device_;
  int ordinal_;
  cudaStream_t compute_;
  Stream stream_ = make_stream(kStreamPriority);
  Event ready_ = make_event();
  int64_t awaited_ = 0;
  std::atomic<int64_t> finished_ = 0;
  std::deque<Event> pending_;  // The ends of the collectives after ticket `finished_`.
  std::vector<Event> spare_;
  std::vector<Event> clocks_;  // Timing events, recorded before and after each wait.
  size_t readings_ = 0;
  Groups groups_;
  std::vector<int> comms_;  // For each group, its number in the session.
  NcclSession session_;
};

std::string version() {
  int code = 0;
  check(ncclGetVersion(&code));
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::string make_id() {
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  return {id.internal, sizeof(id.internal)};
}

std::unique_ptr<Communicator> make_communicator(const std::string& id, int rank, int size,
                                                Device& device) {
  ncclUniqueId unique;
  if (id.size() != sizeof(unique.internal)) {
    throw ValueError(
        fmt::format("an NCCL id has {} bytes, not {}", sizeof(unique.internal), id.size()));
  }
  if (device.kind() != DeviceKind::kCuda) throw ValueError("NCCL needs a CUDA device");
  std::memcpy(unique.internal, id.data(), id.size());
  use_gpu(device.native_stream().ordinal);
  return std::make_unique<NcclCommunicator>(unique, rank, size, device);
}

}  // namespace

const NcclModule shardwright_nccl_module = {version, make_id, make_communicator};

}  // namespace shardwright::internal
