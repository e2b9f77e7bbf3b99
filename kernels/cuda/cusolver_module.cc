// cuSOLVER is in a module of its own, so that only a job that factorises a matrix loads it.
#include "core/io/shared_library.h"
#include "kernels/cuda/kernels.h"

namespace shardwright::internal {
namespace {

std::unique_ptr<VendorLibrary> open_cusolver(Gpu& gpu) {
  const auto open = reinterpret_cast<decltype(&shardwright_open_cusolver)>(
      module_symbol("cusolver", "shardwright_open_cusolver"));
  return std::unique_ptr<VendorLibrary>(open(gpu));
}

}  // namespace

// A kernel's errors name its call, so equal calls cannot share one.
VendorEntry vendor_lapack() {
  return {CallKind("lapack"), open_cusolver, /*shares_kernels=*/false};
}

}  // namespace shardwright::internal
