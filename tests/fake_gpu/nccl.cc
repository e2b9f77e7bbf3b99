// A stand-in for NCCL's non-blocking communicators, after nccl.h and the user guide.
//
// Every call that may be asynchronous is: it returns ncclInProgress, and takes effect only as the
// caller polls. A lost peer is noticed only if it is on another host, as a socket's end would be.
// $FAKE_GPU_REFUSE=abort makes an abort hang.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "tests/fake_gpu/cudart.h"
#include "tests/fake_gpu/handles.h"
#include "tests/fake_gpu/nccl_kernel.h"

struct ncclComm {
  // What its kernels and the host share.
  struct Progress {
    std::atomic<ncclResult_t> error = ncclSuccess;
    std::atomic<bool> is_aborted = false;
    std::atomic<int64_t> finished = 0;
  };

  std::string name;  // The job's, and for each split that led to it, a number and a colour.
  int rank = 0;
  int device = 0;
  std::vector<fake_gpu::Link> links;
  int splits = 0;
  int64_t launched = 0;
  bool is_finalized = false;
  // While a call is in progress: takes it further, and gives its result or ncclInProgress.
  std::function<ncclResult_t()> pending;
  cudaStream_t held_stream = nullptr;
  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
};

namespace fake_gpu {
namespace {

using Kind = NcclCall::Kind;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Launch {
  cudaStream_t stream = nullptr;
  std::vector<NcclCall> calls;
};

auto& comms = Handles<ncclComm>::make("an NCCL communicator");
std::recursive_mutex mutex;
std::array<char, 256> last_error = {};
thread_local int group_depth = 0;
thread_local std::map<ncclComm_t, Launch> group;

ncclResult_t fail(ncclResult_t status, const std::string& why) {
  std::snprintf(last_error.data(), last_error.size(), "%s", why.c_str());
  return refuse(status, "NCCL: " + why);
}

void note(const char* event, const ncclComm& comm) {
  log(fmt::format("nccl {} {} {} {}", event, comm.name, comm.rank, visible_gpus()[comm.device]));
}

ncclResult_t need_ready(ncclComm_t handle) {
  const ncclComm& comm = *comms.at(handle);
  if (comm.pending)
    return fail(ncclInvalidArgument, "a call on a communicator that is in progress");
  if (comm.is_finalized) return fail(ncclInvalidArgument, "a call on a finalized communicator");
  return comm.progress->error;
}

Greeting greeting_of(const ncclComm& comm) {
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  const std::string id = variable("NCCL_HOSTID");
  return {comm.rank, visible_gpus()[comm.device],
          std::hash<std::string>()(id.empty() ? host.data() : id)};
}

ncclResult_t finish_init(ncclComm& comm, std::vector<Link> links) {
  comm.links = std::move(links);
  const Greeting& own = comm.links[comm.rank].peer;
  for (const Link& link : comm.links) {
    if (link.peer.rank != own.rank && link.peer.gpu == own.gpu && link.peer.host == own.host) {
      return fail(ncclInvalidUsage,
                  fmt::format("ranks {} and {} are on the same GPU", own.rank, link.peer.rank));
    }
  }
  return ncclSuccess;
}

ncclComm_t child_of(const ncclComm& parent, int colour, std::vector<Link> links) {
  if (colour == NCCL_SPLIT_NOCOLOR) return nullptr;
  std::erase_if(links, [&](const Link& link) { return link.peer.colour != colour; });
  std::ranges::stable_sort(links, {}, [](const Link& link) { return link.peer.key; });
  const auto own =
      std::ranges::find(links, parent.rank, [](const Link& link) { return link.peer.rank; });
  const auto rank = static_cast<int>(own - links.begin());
  ncclComm_t child = comms.add({fmt::format("{}.{}.{}", parent.name, parent.splits, colour), rank,
                                parent.device, std::move(links)});
  note("split", *child);
  return child;
}

// A communicator's kernels run in the order of their launches, whatever their streams.
Work kernel_for(ncclComm& comm, std::vector<NcclCall> calls) {
  return {"a kernel of NCCL",
          [calls = std::move(calls), rank = comm.rank, links = comm.links, turn = comm.launched++,
           progress = comm.progress, kernel = std::shared_ptr<NcclKernel>()]() mutable {
            if (!progress->is_aborted) {
              if (progress->finished < turn) return false;
              if (!kernel) kernel = std::make_shared<NcclKernel>(calls, rank, links);
              const Transfers::State state = kernel->advance();
              if (state == Transfers::State::kPeerLost &&
                  kernel->lost_peer().host != links[rank].peer.host) {
                progress->error = ncclRemoteError;
              }
              if (state != Transfers::State::kDone) return false;
            }
            ++progress->finished;
            return true;
          }};
}

void release(ncclComm& comm) {
  if (comm.held_stream != nullptr) release_stream(std::exchange(comm.held_stream, nullptr));
}

// The kernel is queued at the second poll.
void begin_launch(ncclComm& comm, Launch launch) {
  hold_stream(comm.held_stream = launch.stream);
  comm.pending = [&comm, launch = std::move(launch), polls = 0]() mutable {
    if (++polls < 2) return ncclInProgress;
    release(comm);
    const cudaError_t status = enqueue(launch.stream, kernel_for(comm, std::move(launch.calls)));
    return status == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
  };
}

ncclResult_t add_call(const NcclCall& call, ncclComm_t comm, cudaStream_t stream) {
  const Lock lock(mutex);
  FAKE_GPU_TRY(need_ready(comm));
  if (size_of(call.type) == 0 || call.op > ncclMin)
    return fail(ncclInvalidArgument, "that type or operation is not imitated");
  if (call.peer < 0 || call.peer >= std::ssize(comm->links))
    return fail(ncclInvalidArgument, fmt::format("there is no rank {}", call.peer));
  if (comm->device != current_device() || need_no_capture("NCCL") != cudaSuccess)
    return fail(ncclInvalidUsage, "the communicator's GPU is not current, or is capturing");
  if (group.contains(comm) && group[comm].stream != stream)
    return fail(ncclInvalidUsage, "two streams in a communicator's group are not imitated");
  group[comm].stream = stream;
  group[comm].calls.push_back(call);
  ncclGroupStart();
  return ncclGroupEnd();
}

}  // namespace
}  // namespace fake_gpu

using namespace fake_gpu;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.data(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  // A real id is not text either.
  std::ranges::fill(id->internal, '\xff');
  std::snprintf(id->internal, sizeof(id->internal), "%x-%x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Lock lock(mutex);
  if (config == nullptr || config->magic != 0xcafebeef || config->blocking != 0)
    return fail(ncclInvalidArgument, "only non-blocking communicators are safe to abort");
  if (rank < 0 || rank >= size || id.internal[sizeof(id.internal) - 1] != '\xff')
    return fail(ncclInvalidArgument, "the rank is out of range, or the id is not whole");
  if (need_current_device("ncclCommInitRankConfig") != cudaSuccess) return ncclUnhandledCudaError;
  ncclComm& comm = *(*handle = comms.add({id.internal, rank, current_device()}));
  note("init", comm);
  log(fmt::format("nccl environment NCCL_ALGO={} NCCL_NVLS_ENABLE={}", variable("NCCL_ALGO"),
                  variable("NCCL_NVLS_ENABLE")));
  comm.pending = [&comm,
                  meeting = std::make_shared<Rendezvous>(comm.name, size, greeting_of(comm))] {
    std::optional<std::vector<Link>> links = meeting->advance();
    return links ? finish_init(comm, std::move(*links)) : ncclInProgress;
  };
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* child,
                           ncclConfig_t* /*config*/) {
  const Lock lock(mutex);
  FAKE_GPU_TRY(need_ready(parent));
  *child = nullptr;
  Greeting greeting = greeting_of(*parent);
  greeting.colour = colour;
  greeting.key = key;
  const auto meeting = std::make_shared<Rendezvous>(
      fmt::format("{}.{}", parent->name, ++parent->splits), parent->links.size(), greeting);
  parent->pending = [=] {
    std::optional<std::vector<Link>> links = meeting->advance();
    if (links) *child = child_of(*parent, colour, std::move(*links));
    return links ? ncclSuccess : ncclInProgress;
  };
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Lock lock(mutex);
  ncclComm& comm = *comms.at(handle);
  if (comm.pending && comm.progress->error == ncclSuccess) {
    *state = comm.pending();
    if (*state == ncclInProgress) return ncclSuccess;
    comm.pending = nullptr;
    if (*state != ncclSuccess) comm.progress->error = *state;
  }
  *state = comm.progress->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Lock lock(mutex);
  FAKE_GPU_TRY(need_ready(comm));
  comm->is_finalized = true;
  comm->pending = [=] {
    return comm->progress->finished == comm->launched ? ncclSuccess : ncclInProgress;
  };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  const Lock lock(mutex);
  const std::shared_ptr<ncclComm> comm = comms.remove(handle);
  if (comm->pending || comm->progress->finished < comm->launched)
    undefined_behaviour("ncclCommDestroy before the work has finished, which may block for ever");
  note("destroy", *comm);
  return ncclSuccess;
}

// Its kernels then end at once, and leave their results unwritten.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  const Lock lock(mutex);
  const std::shared_ptr<ncclComm> comm = comms.remove(handle);
  note("abort", *comm);
  while (is_told_to_refuse("abort")) pause();
  release(*comm);
  comm->progress->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Lock lock(mutex);
  if (group_depth == 0) return fail(ncclInvalidUsage, "ncclGroupEnd with no ncclGroupStart");
  if (--group_depth > 0 || group.empty()) return ncclSuccess;
  for (auto& [comm, launch] : std::exchange(group, {}))
    begin_launch(*comms.at(comm), std::move(launch));
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add_call({Kind::kAllReduce, from, to, count, type, op}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add_call({Kind::kReduceScatter, from, to, count, type, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call({Kind::kAllGather, from, to, count, type}, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_call({Kind::kSend, from, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_call({Kind::kReceive, nullptr, to, count, type, ncclSum, peer}, comm, stream);
}
