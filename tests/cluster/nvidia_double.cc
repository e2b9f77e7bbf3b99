// A test double of NCCL, and of as much of CUDA as our NCCL module calls. It moves host memory
// through files in $DOUBLE_FOLDER, as late as it may, and notes each communicator's life in
// "log" there. It ends the process if one of NCCL's rules for non-blocking communicators is broken.
// With $DOUBLE_ABORT_HANGS, an abort never returns.
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

using Clock = std::chrono::steady_clock;

// Each is done once this many transfers have been.
struct CUstream_st {
  int64_t after = 0;
};

struct CUevent_st {
  int64_t after = 0;
  Clock::time_point recorded;
};

struct ncclComm {
  std::string name;
  int rank = 0;
  int size = 0;
  int rounds = 0;
  std::map<std::pair<int, int>, int> messages;  // From one rank to another.
  std::function<bool()> in_progress;            // Until it has returned true.
};

namespace {

namespace fs = std::filesystem;
using Lock = std::lock_guard<std::recursive_mutex>;
using Shares = std::vector<std::string>;

constexpr int kGpus = 4;

std::recursive_mutex mutex;
std::deque<std::function<bool()>> transfers;  // Each returns whether it has finished.
std::map<int64_t, Clock::time_point> finish_times = {{0, {}}};
std::vector<std::function<bool()>> grouped;
int64_t queued = 0;
int gpu = -1;

fs::path path_of(const std::string& name) { return fs::path(std::getenv("DOUBLE_FOLDER")) / name; }

void note(const ncclComm& comm, const std::string& event) {
  std::ofstream(path_of("log"), std::ios::app) << event + " " + comm.name + " " +
                                                      std::to_string(comm.rank) + " " +
                                                      std::to_string(gpu) + "\n";
}

void require(bool rule, const char* what) {
  if (rule) return;
  std::cerr << "NCCL's rule is broken: " << what << '\n';
  _exit(3);
}

void put(const std::string& name, const void* data, size_t bytes) {
  if (fs::exists(path_of(name))) return;
  std::ofstream(path_of(name + ".new"))
      .write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
  fs::rename(path_of(name + ".new"), path_of(name));
}

std::optional<std::string> get(const std::string& name) {
  if (!fs::exists(path_of(name))) return std::nullopt;
  std::string bytes(fs::file_size(path_of(name)), '\0');
  std::ifstream(path_of(name)).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

// Gives this rank's bytes, and calls `use` with every rank's once they are there.
std::function<bool()> exchange(ncclComm* comm, const void* data, size_t bytes,
                               const std::function<void(const Shares&)>& use) {
  require(!comm->in_progress, "a call on a communicator that is in progress");
  const std::string round = comm->name + "-" + std::to_string(comm->rounds++) + "-";
  return [=] {
    put(round + std::to_string(comm->rank), data, bytes);
    Shares shares;
    for (int rank = 0; rank < comm->size; ++rank) {
      std::optional<std::string> share = get(round + std::to_string(rank));
      if (!share) return false;
      require(share->size() == bytes, "ranks that disagree on a count");
      shares.push_back(std::move(*share));
    }
    use(shares);
    return true;
  };
}

int64_t advance() {
  while (!transfers.empty() && transfers.front()()) {
    transfers.pop_front();
    finish_times[queued - std::ssize(transfers)] = Clock::now();
  }
  return queued - std::ssize(transfers);
}

ncclResult_t enqueue(cudaStream_t stream, std::function<bool()> work) {
  grouped.push_back(std::move(work));
  stream->after = queued + 1;
  return ncclSuccess;
}

size_t size_of(ncclDataType_t type) {
  const std::map<ncclDataType_t, size_t> sizes = {
      {ncclUint8, 1}, {ncclInt32, 4}, {ncclInt64, 8}, {ncclFloat32, 4}, {ncclFloat64, 8}};
  return sizes.at(type);
}

template <typename T>
void reduce_as(const Shares& shares, ncclRedOp_t op, size_t first, size_t count, void* to) {
  for (size_t i = 0; i < count; ++i) {
    T result = reinterpret_cast<const T*>(shares[0].data())[first + i];
    for (size_t rank = 1; rank < shares.size(); ++rank) {
      const T value = reinterpret_cast<const T*>(shares[rank].data())[first + i];
      result = op == ncclSum   ? result + value
               : op == ncclMax ? std::max(result, value)
                               : std::min(result, value);
    }
    static_cast<T*>(to)[i] = result;
  }
}

ncclResult_t reduce(const void* from, size_t all, void* to, size_t first, size_t count,
                    ncclDataType_t type, ncclRedOp_t op, ncclComm* comm, cudaStream_t stream) {
  const auto as = type == ncclFloat32   ? reduce_as<float>
                  : type == ncclFloat64 ? reduce_as<double>
                  : type == ncclInt32   ? reduce_as<int32_t>
                  : type == ncclInt64   ? reduce_as<int64_t>
                                        : reduce_as<uint8_t>;
  return enqueue(stream, exchange(comm, from, all * size_of(type),
                                  [=](const Shares& shares) { as(shares, op, first, count, to); }));
}

std::string message_name(ncclComm* comm, int from, int to) {
  return comm->name + "-" + std::to_string(from) + "-to-" + std::to_string(to) + "-" +
         std::to_string(comm->messages[{from, to}]++);
}

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) { return 0; }
int cuDeviceGetCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  *count = visible == nullptr ? kGpus
                              : 1 + static_cast<int>(std::ranges::count(std::string(visible), ','));
  return 0;
}
int cuDeviceGetName(char* name, int size, int /*gpu*/) {
  return std::snprintf(name, size, "Double") < 0;
}
int cuDriverGetVersion(int* version) { return (*version = 13000) == 0; }

cudaError_t cudaSetDevice(int ordinal) {
  const Lock lock(mutex);
  gpu = ordinal;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock(mutex);
  return advance() >= stream->after ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  stream->after = std::max(stream->after, event->after);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream->after, Clock::now()};
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock(mutex);
  return queued - std::ssize(transfers) >= event->after ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(mutex);
  require(cudaEventQuery(end) == cudaSuccess, "the time of an event that has not happened");
  const auto time = [](cudaEvent_t event) {
    return std::max(event->recorded, finish_times[event->after]);
  };
  *milliseconds = std::chrono::duration<float, std::milli>(time(end) - time(start)).count();
  return cudaSuccess;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = 20001;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "job%d", getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Lock lock(mutex);
  require(config->blocking == 0, "a blocking communicator, which cannot be aborted safely");
  *comm = new ncclComm{id.internal, rank, size};
  note(**comm, "init");
  (*comm)->in_progress = exchange(*comm, "", 0, [](const Shares& /*shares*/) {});
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int /*key*/, ncclComm_t* child,
                           ncclConfig_t* /*config*/) {
  const Lock lock(mutex);
  const auto own = std::make_shared<std::string>(1, static_cast<char>(colour));
  const std::string name =
      comm->name + "." + std::to_string(comm->rounds) + "." + std::to_string(colour);
  comm->in_progress = exchange(comm, own->data(), 1, [=](const Shares& colours) {
    *child = new ncclComm{
        name, static_cast<int>(std::count(colours.begin(), colours.begin() + comm->rank, *own)),
        static_cast<int>(std::ranges::count(colours, *own))};
    note(**child, "split");
  });
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock(mutex);
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *state = comm->in_progress ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Lock lock(mutex);
  comm->in_progress = [] { return advance() == queued; };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Lock lock(mutex);
  require(!comm->in_progress, "destroying a communicator that is in progress");
  note(*comm, "destroy");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Lock lock(mutex);
  note(*comm, "abort");
  while (std::getenv("DOUBLE_ABORT_HANGS") != nullptr) pause();
  transfers.clear();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  const Lock lock(mutex);
  if (grouped.empty()) return ncclSuccess;
  ++queued;
  transfers.emplace_back([parts = std::exchange(grouped, {})]() mutable {
    std::erase_if(parts, [](const std::function<bool()>& part) { return part(); });
    return parts.empty();
  });
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, count, to, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, count * comm->size, to, count * comm->rank, count, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(stream, exchange(comm, from, count * size_of(type), [=](const Shares& shares) {
                   char* next = static_cast<char*>(to);
                   for (const std::string& share : shares)
                     next = std::ranges::copy(share, next).out;
                 }));
}

ncclResult_t ncclSend(const void* from, size_t bytes, ncclDataType_t /*type*/, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue(stream, [=, name = message_name(comm, comm->rank, peer)] {
    put(name, from, bytes);
    return get(name + ".taken").has_value();
  });
}

ncclResult_t ncclRecv(void* to, size_t bytes, ncclDataType_t /*type*/, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue(stream, [=, name = message_name(comm, peer, comm->rank)] {
    const std::optional<std::string> message = get(name);
    if (!message) return false;
    require(message->size() == bytes, "a send and a receive that disagree on a count");
    std::memcpy(to, message->data(), bytes);
    put(name + ".taken", "", 0);
    return true;
  });
}
}
