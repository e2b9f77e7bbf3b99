// The Open MPI transport, for host memory. MPI progresses only inside its own calls, so a thread of
// ours makes them while the rank computes. It uses the non-blocking forms, since the others spin
// and cannot be interrupted.
#include <fmt/format.h>
#include <mpi.h>

#include <atomic>
#include <cstring>
#include <ctime>
#include <limits>

#include "comm/collective.h"
#include "comm/serial_queue.h"
#include "comm/transports.h"
#include "core/base/backoff.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;
using Clock = Backoff::Clock;
using Kind = Collective::Kind;

constexpr auto kLongestSleep = 500us;
constexpr auto kBusyPoll = 20us;  // A poll that works for this long has moved some bytes.
constexpr auto kFarewellTimeout = 10s;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error("MPI failed: " + text.substr(0, length));
}

std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// MPI gives a user's operation no context. It calls it on the thread that polls.
thread_local const Collective* running_reduction = nullptr;

// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature.
void fold_for_mpi(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  fold(running_reduction->dtype, running_reduction->combiner, static_cast<std::byte*>(from),
       static_cast<std::byte*>(into), *count);
}

// MPI computes only on float32 and float64. Of any other type it needs only the size.
MPI_Datatype mpi_type(DType dtype) {
  if (dtype == DType::kFloat32) return MPI_FLOAT;
  if (dtype == DType::kFloat64) return MPI_DOUBLE;
  const int64_t bytes = size_of(dtype);
  if (bytes <= 2) return bytes == 1 ? MPI_UINT8_T : MPI_UINT16_T;
  return bytes == 4 ? MPI_UINT32_T : MPI_UINT64_T;
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(int64_t chunk_bytes) : chunk_bytes_(chunk_bytes) {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    if (provided < MPI_THREAD_SERIALIZED) throw Error("this MPI library does not allow threads");
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
    check(MPI_Comm_size(MPI_COMM_WORLD, &size_));
    check(MPI_Comm_dup(MPI_COMM_WORLD, &farewell_));
    check(MPI_Op_create(fold_for_mpi, /*commute=*/1, &fold_));
  }

  ~MpiCommunicator() override {
    if (aborted_ || std::uncaught_exceptions() > 0 || !queue_.settled()) {
      stop();
      return;
    }
    // MPI_Finalize waits without limit for ranks that may never come.
    queue_.push([this] { barrier(farewell_, Clock::now() + kFarewellTimeout); });
    queue_.drain();
    if (queue_.settled()) MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void connect(const Groups& groups) override {
    check_groups(groups, rank_, size_);
    groups_ = groups;
    wait(queue_.push([this] {
      // MPI_Comm_split cannot be interrupted, so a barrier that can first waits for every rank.
      barrier(MPI_COMM_WORLD);
      for (size_t i = comms_.size(); i < groups_.size(); ++i) {
        check(MPI_Comm_split(MPI_COMM_WORLD, groups_[i].front(), rank_, &comms_.emplace_back()));
      }
    }));
  }

  int64_t start(const Collective& collective) override {
    check_collective(collective, groups_, rank_, size_);
    return queue_.push([this, collective] { run(collective); });
  }

  void wait(int64_t ticket) override {
    queue_.wait(ticket);
    throw_if_aborted();
  }

  void abort() override { stop(); }

 private:
  void stop() {
    aborted_ = true;
    queue_.drain();
  }

  void throw_if_aborted() const {
    if (aborted_) throw Error(fmt::format("rank {} aborted its communication", rank_));
  }

  MPI_Request* request() { return &requests_.emplace_back(); }

  // Waits for every request made since the last time.
  void complete(Clock::time_point deadline = Clock::time_point::max()) {
    for (Backoff backoff(kLongestSleep);; backoff.pause()) {
      const auto before = thread_time();
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                        MPI_STATUSES_IGNORE));
      if (done != 0) break;
      // A long message moves one fragment at a time, and each needs a poll at both ends.
      if (thread_time() - before > kBusyPoll) backoff = Backoff(kLongestSleep);
      throw_if_aborted();
      if (Clock::now() > deadline) throw Error("the other ranks did not arrive");
    }
    requests_.clear();
  }

  void barrier(MPI_Comm comm, Clock::time_point deadline = Clock::time_point::max()) {
    check(MPI_Ibarrier(comm, request()));
    complete(deadline);
  }

  void run(const Collective& c) {
    throw_if_aborted();
    if (c.kind == Kind::kExchange) return exchange(c);
    running_reduction = &c;
    const int64_t width = size_of(c.dtype);
    const int64_t chunk = std::max<int64_t>(chunk_bytes_ / width, 1);
    for (int64_t at = 0; at < c.count; at += chunk) {
      const int count = static_cast<int>(std::min(chunk, c.count - at));
      if (c.kind == Kind::kAllGather) {
        all_gather(c, at * width, count);
      } else if (c.kind == Kind::kAllReduce) {
        check(MPI_Iallreduce(c.send == c.receive ? MPI_IN_PLACE : c.send + at * width,
                             c.receive + at * width, count, mpi_type(c.dtype), op_of(c),
                             comms_[c.group], request()));
      } else {
        reduce_scatter(c, at * width, count);
      }
      complete();
    }
  }

  // MPI has no 16-bit floats, and its maximum drops NaN.
  MPI_Op op_of(const Collective& c) const {
    const bool built_in =
        c.combiner == Combiner::kSum && (c.dtype == DType::kFloat32 || c.dtype == DType::kFloat64);
    return built_in ? MPI_SUM : fold_;
  }

  // This is a pairwise exchange: each member trades a piece with every other one in turn. MPI's
  // reduce-scatter needs contiguous pieces, and its reduce moves 8 KiB for each poll.
  void reduce_scatter(const Collective& c, int64_t offset, int count) {
    const auto members = static_cast<int>(groups_[c.group].size());
    const auto own = static_cast<int>(position_in(groups_[c.group], rank_));
    const auto piece = [&](int member) {
      return c.send + member * c.count * size_of(c.dtype) + offset;
    };
    const int64_t bytes = count * size_of(c.dtype);
    if (std::ssize(arrived_) < bytes) arrived_.resize(bytes);
    std::byte* to = c.receive + offset;
    if (to != piece(own)) std::memmove(to, piece(own), bytes);
    MPI_Datatype type = mpi_type(c.dtype);
    for (int apart = 1; apart < members; ++apart) {
      const int next = (own + apart) % members;
      check(MPI_Irecv(arrived_.data(), count, type, (own + members - apart) % members, /*tag=*/0,
                      comms_[c.group], request()));
      check(MPI_Isend(piece(next), count, type, next, /*tag=*/0, comms_[c.group], request()));
      complete();
      check(MPI_Reduce_local(arrived_.data(), to, count, type, op_of(c)));
    }
  }

  void all_gather(const Collective& c, int64_t offset, int count) {
    const int64_t block_bytes = c.count * size_of(c.dtype);
    std::memmove(c.receive + position_in(groups_[c.group], rank_) * block_bytes + offset,
                 c.send + offset, count * size_of(c.dtype));
    // The members' pieces lie a block apart, and only a type's extent can say so in 64 bits.
    MPI_Datatype piece = MPI_DATATYPE_NULL;
    MPI_Datatype spaced = MPI_DATATYPE_NULL;
    check(MPI_Type_contiguous(count, mpi_type(c.dtype), &piece));
    check(MPI_Type_create_resized(piece, 0, block_bytes, &spaced));
    check(MPI_Type_commit(&spaced));
    check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, c.receive + offset, 1, spaced,
                         comms_[c.group], request()));
    // MPI keeps a type for as long as a request uses it.
    check(MPI_Type_free(&spaced));
    check(MPI_Type_free(&piece));
  }

  // All the pieces are posted at once, so no message waits for another peer's. Sends are
  // synchronous, so a plan that needs buffering fails at every size and not only at large ones.
  void exchange(const Collective& c) {
    const auto post = [&](const std::vector<Message>& messages, auto function) {
      for (const Message& message : messages) {
        for (int64_t at = 0; at < message.bytes; at += chunk_bytes_) {
          const int bytes = static_cast<int>(std::min(chunk_bytes_, message.bytes - at));
          check(function(message.data + at, bytes, MPI_BYTE, message.peer, /*tag=*/0,
                         MPI_COMM_WORLD, request()));
        }
      }
    };
    post(c.receives, MPI_Irecv);
    post(c.sends, MPI_Issend);
    complete();
  }

  int64_t chunk_bytes_;
  int rank_ = 0;
  int size_ = 0;
  Groups groups_;
  std::vector<MPI_Comm> comms_;
  MPI_Comm farewell_ = MPI_COMM_NULL;  // Only for the final barrier, so that it matches no other.
  MPI_Op fold_ = MPI_OP_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<std::byte> arrived_;  // A peer's piece of a reduce-scatter.
  std::atomic<bool> aborted_ = false;
  SerialQueue queue_;  // It is last, so that its thread ends before the rest is destroyed.
};

}  // namespace

std::string mpi_version() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  check(MPI_Get_library_version(text.data(), &length));
  return text.substr(0, text.find_first_of(std::string_view(",\n\0", 3)));
}

std::unique_ptr<Communicator> make_mpi_communicator(int64_t chunk_bytes) {
  if (chunk_bytes < 1 || chunk_bytes > std::numeric_limits<int>::max()) {
    throw ValueError(fmt::format("an MPI chunk has 1 to 2^31 - 1 bytes, not {}", chunk_bytes));
  }
  int initialised = 0;
  check(MPI_Initialized(&initialised));
  if (initialised != 0) throw Error("a process can make only one MPI communicator");
  return std::make_unique<MpiCommunicator>(chunk_bytes);
}

}  // namespace shardwright::internal
