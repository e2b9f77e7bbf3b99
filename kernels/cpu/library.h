// The CPU's kernels for the calls that are not generated. Each divides its work in a way that
// depends only on the call and the number of threads, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/device/device.h"
#include "kernels/cpu/thread_pool.h"

namespace shardwright::internal {

// What the kernels of one device share.
struct CpuContext {
  explicit CpuContext(int threads) : pool(threads), scratch(pool.threads()) {}

  // How many threads are worth waking for this many simple operations.
  int64_t threads_for(int64_t operations) const {
    constexpr int64_t kOperationsForAThread = 1 << 16;
    return std::clamp<int64_t>(operations / kOperationsForAThread, 1, pool.threads());
  }

  void reserve_scratch(size_t bytes) {
    for (std::vector<std::byte>& own : scratch) own.resize(std::max(own.size(), bytes));
  }

  ThreadPool pool;
  // For each thread. Making a kernel grows it to what that kernel's launches need.
  std::vector<std::vector<std::byte>> scratch;
};

// Splits `size` items into `parts` nearly equal ranges, and gives the one numbered `part`.
inline Range part_of(int64_t size, int64_t parts, int64_t part) {
  return {size * part / parts, size * (part + 1) / parts};
}

// `Typed<float>` or `Typed<double>`, as the call's first output is.
template <template <typename> typename Typed>
std::shared_ptr<Kernel> make_float_kernel(const Call& call, CpuContext& context) {
  if (call.outputs[0].dtype == DType::kFloat64)
    return std::make_shared<Typed<double>>(call, context);
  return std::make_shared<Typed<float>>(call, context);
}

// The CPU's kernel for one library call. Its source defines `CpuKernelEntry cpu_NAME() {`, which
// the build finds; see kernels/table.h.
struct CpuKernelEntry {
  CallKind kind;
  std::shared_ptr<Kernel> (*make)(const Call& call, CpuContext& context);
};

const std::vector<CpuKernelEntry>& cpu_kernels();

}  // namespace shardwright::internal
