// The runtime's streams, events and graphs. A graph is captured from one stream, and is a chain.
#include <fmt/format.h>

#include <optional>
#include <utility>

#include "tests/fake_gpu/cudart.h"
#include "tests/fake_gpu/handles.h"

struct CUgraph_st {
  std::vector<fake_gpu::Work> nodes;
};

struct CUgraphExec_st {
  std::vector<fake_gpu::Work> nodes;
  int device = 0;
  std::shared_ptr<void> memory;
};

struct CUstream_st {
  int device = 0;
  std::shared_ptr<fake_gpu::Queue> queue = fake_gpu::make_queue();
  std::optional<CUgraph_st> capture;
  bool capture_failed = false;
  int holds = 0;
};

struct CUevent_st {
  int device = 0;
  bool is_timed = false;
  std::optional<fake_gpu::Mark> mark;
};

namespace fake_gpu {
namespace {

// About what the driver keeps on the GPU for a kernel in a graph.
constexpr size_t kNodeBytes = 10'000;

auto& streams = Handles<CUstream_st>::make("a stream");
auto& events = Handles<CUevent_st>::make("an event");
auto& graphs = Handles<CUgraph_st>::make("a graph");
auto& executables = Handles<CUgraphExec_st>::make("an executable graph");

thread_local CUstream_st* capturing = nullptr;

// The default stream would need its implicit ordering with others, which is not imitated.
CUstream_st& find_stream(cudaStream_t stream) {
  if (stream == nullptr) undefined_behaviour("work on the default stream, which nothing orders");
  return *streams.at(stream);
}

cudaError_t need_open(const CUstream_st& stream, const std::string& what) {
  FAKE_GPU_TRY(need_current_device(what));
  if (stream.device != current_device())
    return fail(cudaErrorInvalidResourceHandle, what + " on a stream of another GPU");
  if (stream.holds > 0)
    undefined_behaviour(what + " on a stream where a call of NCCL is still in progress");
  if (stream.capture_failed)
    return fail(cudaErrorStreamCaptureInvalidated, what + " in a capture that has failed");
  return cudaSuccess;
}

// For the calls that a capturing stream cannot take.
cudaError_t need_not_captured(CUstream_st& stream, cudaError_t status, std::string_view call) {
  if (!stream.capture) return cudaSuccess;
  stream.capture_failed = true;
  return fail(status, fmt::format("{} inside a capture", call));
}

}  // namespace

cudaError_t need_no_capture(std::string_view call) {
  if (capturing == nullptr) return cudaSuccess;
  return need_not_captured(*capturing, cudaErrorStreamCaptureUnsupported, call);
}

cudaError_t enqueue(cudaStream_t handle, Work work) {
  CUstream_st& stream = find_stream(handle);
  FAKE_GPU_TRY(need_open(stream, work.name));
  if (stream.capture) {
    stream.capture->nodes.push_back(std::move(work));
  } else {
    push(stream.queue, std::move(work));
  }
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work) {
  return enqueue(stream, {name, [work = std::move(work)] {
                            work();
                            return true;
                          }});
}

void hold_stream(cudaStream_t stream) { ++find_stream(stream).holds; }
void release_stream(cudaStream_t stream) { --find_stream(stream).holds; }

}  // namespace fake_gpu

using namespace fake_gpu;

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  FAKE_GPU_TRY(need_current_device("cudaStreamCreateWithPriority"));
  if (flags > cudaStreamNonBlocking) return fail(cudaErrorInvalidValue, "unknown stream flags");
  *stream = streams.add({.device = current_device()});
  return cudaSuccess;
}

// Its work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (streams.remove(stream)->capture) undefined_behaviour("a stream destroyed while it captures");
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  FAKE_GPU_TRY(need_no_capture("cudaStreamQuery"));
  const Mark end = mark_end(find_stream(handle).queue);
  if (is_reached(end)) return cudaSuccess;
  ask_for(end);
  return cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  FAKE_GPU_TRY(need_no_capture("cudaStreamSynchronize"));
  wait_for(mark_end(find_stream(handle).queue));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  CUstream_st& stream = find_stream(handle);
  FAKE_GPU_TRY(need_open(stream, "cudaStreamWaitEvent"));
  FAKE_GPU_TRY(need_not_captured(stream, cudaErrorStreamCaptureIsolation, "a wait for an event"));
  // An event that was never recorded holds nothing back.
  if (const std::optional<Mark>& mark = events.at(event)->mark) push_wait(stream.queue, *mark);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  FAKE_GPU_TRY(need_current_device("cudaEventCreateWithFlags"));
  *event = events.add({current_device(), (flags & cudaEventDisableTiming) == 0});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  events.remove(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  CUevent_st& event = *events.at(handle);
  CUstream_st& stream = find_stream(stream_handle);
  FAKE_GPU_TRY(need_open(stream, "cudaEventRecord"));
  FAKE_GPU_TRY(need_not_captured(stream, cudaErrorStreamCaptureUnsupported, "an event"));
  if (event.device != stream.device)
    return fail(cudaErrorInvalidResourceHandle, "an event on a stream of another GPU");
  event.mark = mark_end(stream.queue);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  FAKE_GPU_TRY(need_no_capture("cudaEventQuery"));
  const std::optional<Mark>& mark = events.at(event)->mark;
  return !mark || is_reached(*mark) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  FAKE_GPU_TRY(need_no_capture("cudaEventSynchronize"));
  if (const std::optional<Mark>& mark = events.at(event)->mark) wait_for(*mark);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t handle : {start, end}) {
    const CUevent_st& event = *events.at(handle);
    if (!event.is_timed || !event.mark)
      return fail(cudaErrorInvalidResourceHandle, "the time of an event that has none");
    if (!is_reached(*event.mark))
      return fail(cudaErrorNotReady, "the time of an event that has not happened");
  }
  *milliseconds = static_cast<float>(*end->mark->milliseconds - *start->mark->milliseconds);
  return cudaSuccess;
}

// Every mode is taken as thread-local, which forbids the unsafe calls on the capturing thread.
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  CUstream_st& stream = find_stream(handle);
  FAKE_GPU_TRY(need_open(stream, "cudaStreamBeginCapture"));
  if (stream.capture) return fail(cudaErrorIllegalState, "the stream is already capturing");
  stream.capture.emplace();
  capturing = &stream;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  const CUstream_st& stream = find_stream(handle);
  *status = !stream.capture         ? cudaStreamCaptureStatusNone
            : stream.capture_failed ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  CUstream_st& stream = find_stream(handle);
  *graph = nullptr;
  if (!stream.capture) return fail(cudaErrorIllegalState, "the stream is not capturing");
  if (capturing != &stream)
    return fail(cudaErrorStreamCaptureWrongThread, "another thread began the capture");
  capturing = nullptr;
  CUgraph_st captured = *std::exchange(stream.capture, std::nullopt);
  if (std::exchange(stream.capture_failed, false))
    return fail(cudaErrorStreamCaptureInvalidated, "the capture has failed");
  *graph = graphs.add(std::move(captured));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  graphs.remove(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  FAKE_GPU_TRY(need_current_device("cudaGraphInstantiate"));
  const std::vector<Work>& nodes = graphs.at(graph)->nodes;
  std::shared_ptr<void> memory = take_memory(nodes.size() * kNodeBytes);
  if (!memory) return fail(cudaErrorMemoryAllocation, "there is no room for a graph");
  log(fmt::format("graph instantiate {}", nodes.size()));
  *executable = executables.add({nodes, current_device(), std::move(memory)});
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  executables.remove(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream) {
  const CUgraphExec_st& executable = *executables.at(handle);
  FAKE_GPU_TRY(need_no_capture("cudaGraphLaunch"));
  if (executable.device != find_stream(stream).device)
    return fail(cudaErrorInvalidValue, "a graph on a stream of another GPU");
  log(fmt::format("graph launch {}", executable.nodes.size()));
  for (const Work& node : executable.nodes) FAKE_GPU_TRY(enqueue(stream, node));
  return cudaSuccess;
}
