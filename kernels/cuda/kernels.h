// The ways in which a GPU runs a call.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/cuda/gpu.h"

namespace shardwright::internal {

// Through NVRTC, for calls that `cuda_source` takes. The kernels do not keep the calls.
std::vector<std::shared_ptr<Kernel>> prepare_compiled(Gpu& gpu, std::span<const Call* const> calls);

// See Device::record.
std::shared_ptr<Kernel> record_graph(Gpu& gpu, const std::function<void()>& launches);

// A library has no way to run a call that is itself valid. The message says why. The device then
// runs the call in another way; see fallback.h.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// A library's handle on one GPU. It outlives its kernels.
class Library {
 public:
  virtual ~Library() = default;
  // The kernel does not keep the call. Throws Unsupported if the library has no way to run it.
  virtual std::shared_ptr<Kernel> prepare(const Call& call) = 0;
};

// For kMatMul.
std::unique_ptr<Library> open_cublas(Gpu& gpu);

// For kAttention, kAttentionGrad and kConvolve.
std::unique_ptr<Library> open_cudnn(Gpu& gpu);

// For kLapack. It is in a module of its own, so that only a job that needs cuSOLVER loads it.
extern "C" Library* shardwright_open_cusolver(Gpu& gpu);

}  // namespace shardwright::internal
