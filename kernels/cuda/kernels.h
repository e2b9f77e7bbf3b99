// How a GPU runs a call: as CUDA text that NVRTC compiles, or through a vendor's library.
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
class VendorLibrary {
 public:
  virtual ~VendorLibrary() = default;
  // The kernel does not keep the call. Throws Unsupported if the library has no way to run it.
  virtual std::shared_ptr<Kernel> prepare(const Call& call) = 0;
};

// The vendor's library for one library call. A source of the CUDA module defines
// `VendorEntry vendor_NAME() {`, which the build finds; see kernels/table.h.
struct VendorEntry {
  CallKind kind;
  // A device calls each such function once, so the entries that have the same one share a handle.
  std::unique_ptr<VendorLibrary> (*open)(Gpu& gpu);
  // Whether calls that differ only in their names and buffers, as those of equal layers do, get one
  // kernel.
  bool shares_kernels = true;
};

const std::vector<VendorEntry>& vendor_kernels();

// What libshardwright_cusolver.so exports.
extern "C" VendorLibrary* shardwright_open_cusolver(Gpu& gpu);

}  // namespace shardwright::internal
