// The runtime's devices and errors.
#include <fmt/format.h>

#include <cstdio>
#include <map>
#include <utility>

#include "tests/fake_gpu/cudart.h"

namespace fake_gpu {
namespace {

thread_local int current = -1;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t need_device(int ordinal) {
  if (ordinal >= 0 && ordinal < std::ssize(visible_gpus())) return cudaSuccess;
  return fail(visible_gpus().empty() ? cudaErrorNoDevice : cudaErrorInvalidDevice,
              fmt::format("there is no GPU {}", ordinal));
}

}  // namespace

int current_device() { return current; }

cudaError_t fail(cudaError_t status, const std::string& why) {
  return last_error = refuse(status, why);
}

cudaError_t need_current_device(std::string_view call) {
  if (current >= 0) return cudaSuccess;
  return fail(cudaErrorDeviceUninitialized,
              fmt::format("{} on a thread that has not called cudaSetDevice", call));
}

}  // namespace fake_gpu

using namespace fake_gpu;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaSetDevice(int ordinal) {
  FAKE_GPU_TRY(need_device(ordinal));
  current = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = current;
  return need_current_device("cudaGetDevice");
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int ordinal) {
  FAKE_GPU_TRY(need_device(ordinal));
  const Model& card = model();
  const std::map<cudaDeviceAttr, int> attributes = {
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiprocessors},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.shared_bytes_per_multiprocessor},
      // The system keeps 1 KiB of each block's shared memory.
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.shared_bytes_per_multiprocessor - 1024},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxRegistersPerBlock, 64 << 10},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrWarpSize, 32}};
  if (!attributes.contains(which))
    return fail(cudaErrorInvalidValue, fmt::format("attribute {} is not imitated", int{which}));
  *value = attributes.at(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  FAKE_GPU_TRY(need_device(ordinal));
  const Model& card = model();
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "%s", card.name.c_str());
  properties->major = card.major;
  properties->minor = card.minor;
  properties->multiProcessorCount = card.multiprocessors;
  properties->sharedMemPerMultiprocessor = card.shared_bytes_per_multiprocessor;
  properties->totalGlobalMem = card.memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  FAKE_GPU_TRY(need_current_device("cudaDeviceSynchronize"));
  FAKE_GPU_TRY(need_no_capture("cudaDeviceSynchronize"));
  wait_for_all();
  return cudaSuccess;
}
