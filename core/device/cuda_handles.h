// The CUDA runtime's errors and handles. Only the modules include this.
#pragma once

#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "core/base/error.h"

namespace shardwright::internal {

// Throws "CUDA could not <what>: <why>".
inline void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a library's next call would report it again.
  throw Error(fmt::format("CUDA could not {}: {}", what, cudaGetErrorString(status)));
}

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};

// Owns a library's handle, which is a pointer.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// The current GPU belongs to a thread, so each entry from outside sets it.
inline void use_gpu(int ordinal) { check(cudaSetDevice(ordinal), "select its GPU"); }

// A lower `priority` goes first, and is clamped to the GPU's range.
inline Stream make_stream(int priority) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "make a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return Event(event);
}

}  // namespace shardwright::internal
