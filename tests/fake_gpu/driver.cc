// A stand-in for the driver, libcuda.so.1: it counts and describes the pretend GPUs.
#include <cuda.h>

#include <atomic>
#include <cstdio>

#include "tests/fake_gpu/fake.h"

namespace {

std::atomic<bool> initialised = false;

CUresult status_of(CUdevice device) {
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  const bool exists = device >= 0 && device < std::ssize(fake_gpu::visible_gpus());
  return exists ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  initialised = !fake_gpu::visible_gpus().empty();
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "an error";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(fake_gpu::visible_gpus().size());
  return status_of(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return status_of(ordinal);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "%s", fake_gpu::model().name.c_str());
  return status_of(device);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = fake_gpu::model().memory_bytes;
  return status_of(device);
}

// The runtime and the driver give their attributes the same numbers.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  if (status_of(device) != CUDA_SUCCESS) return status_of(device);
  const cudaError_t status =
      cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(which), device);
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// NVRTC asks for the driver's private functions, for its cache, and does without them if told to.
CUresult cuGetExportTable(const void** table, const CUuuid* /*id*/) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
