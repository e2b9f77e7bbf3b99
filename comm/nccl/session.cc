#include "comm/nccl/session.h"

#include "core/device/cuda_handles.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm, &state));
  check(state);
  return state;
}

}  // namespace

void check(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Error(
      fmt::format("NCCL failed: {}. {}", ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

NcclSession::NcclSession(const ncclUniqueId& id, int rank, int size, int ordinal)
    : rank_(rank), ordinal_(ordinal), comms_(1, nullptr) {
  guarded([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    check(ncclCommInitRankConfig(&comms_[kWorld], size, id, rank, &config));
  });
}

NcclSession::~NcclSession() {
  try {
    if (std::uncaught_exceptions() > 0) throw Error("the rank failed");
    const auto deadline = Backoff::Clock::now() + 10s;
    for (int number = static_cast<int>(comms_.size()) - 1; number >= 0; --number) {
      settle(number, deadline);
      guarded([&] { check(ncclCommFinalize(comms_[number])); });
      settle(number, deadline);
      guarded([&] {
        ncclCommDestroy(comms_.back());
        comms_.pop_back();
      });
    }
  } catch (const std::exception& error) {
    abort(error.what());
  }
}

int NcclSession::split(int colour) {
  settle(kWorld);
  // With no configuration of its own, the child is non-blocking like its parent. It is the parent
  // that reports the split's progress.
  guarded([&] { check(ncclCommSplit(comms_[kWorld], colour, rank_, &child_, nullptr)); });
  settle(kWorld);
  int number = 0;
  guarded([&] {
    number = static_cast<int>(comms_.size());
    comms_.push_back(child_);
  });
  return number;
}

void NcclSession::run(int number, const std::function<void(ncclComm_t)>& calls) {
  settle(number);
  guarded([&] {
    check(ncclGroupStart());
    try {
      calls(comms_[number]);
    } catch (const Error&) {
      ncclGroupEnd();
      throw;
    }
    check(ncclGroupEnd());
  });
  settle(number);
}

void NcclSession::poll() {
  guarded([&] {
    for (ncclComm_t comm : comms_) state_of(comm);
  });
}

void NcclSession::abort(const std::string& why) {
  const std::lock_guard lock(mutex_);
  abort_locked(why);
}

void NcclSession::guarded(const std::function<void()>& work) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw Error(failure_);
  try {
    use_gpu(ordinal_);
    work();
  } catch (const Error& error) {
    abort_locked(error.what());
    throw;
  }
}

// Nothing else may be called on a communicator, or queued on its stream, while it is in progress.
void NcclSession::settle(int number, Backoff::Clock::time_point deadline) {
  for (const Backoff backoff(1ms);; backoff.pause()) {
    ncclResult_t state = ncclSuccess;
    guarded([&] { state = state_of(comms_[number]); });
    if (state == ncclSuccess) return;
    if (Backoff::Clock::now() > deadline) throw Error("the other ranks did not arrive");
  }
}

void NcclSession::abort_locked(const std::string& why) {
  if (!failure_.empty()) return;
  failure_ = why;
  cudaSetDevice(ordinal_);
  // The aborts form one NCCL group, because each waits for its stream, where another communicator's
  // kernel may be stuck.
  ncclGroupStart();
  for (ncclComm_t comm : comms_) ncclCommAbort(comm);
  ncclGroupEnd();
  comms_.clear();
}

}  // namespace shardwright::internal
