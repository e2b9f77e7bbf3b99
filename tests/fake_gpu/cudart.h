// What the parts of the stand-in for the CUDA runtime need from each other, and NCCL from them.
#pragma once

#include <string>
#include <string_view>

#include "tests/fake_gpu/fake.h"
#include "tests/fake_gpu/scheduler.h"

// Returns the status of an expression, unless that is success.
#define FAKE_GPU_TRY(expression) \
  if (const auto status = (expression); status != decltype(status){}) return status

namespace fake_gpu {

// Refuses a call of the runtime, and keeps the status for cudaGetLastError.
cudaError_t fail(cudaError_t status, const std::string& why);

// Real CUDA would fall back to GPU 0, which on a host with several is another worker's.
cudaError_t need_current_device(std::string_view call);

// For a call that waits or allocates: fails it, and the capture, if this thread is capturing.
cudaError_t need_no_capture(std::string_view call);

// As `enqueue`, for work that may have to wait for another process.
cudaError_t enqueue(cudaStream_t stream, Work work);

// Between these, NCCL has yet to queue its kernels, so nothing else may be queued on the stream.
void hold_stream(cudaStream_t stream);
void release_stream(cudaStream_t stream);

// Takes from the current GPU's memory, for what the driver keeps there. It is given back when the
// result is destroyed, and the result is null if so much is not free.
std::shared_ptr<void> take_memory(size_t bytes);

// What a kernel's pointer really points at. It may be null, or in device or pinned memory.
void* kernel_pointer(void* address);

}  // namespace fake_gpu
