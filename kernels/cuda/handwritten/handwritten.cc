#include "kernels/cuda/handwritten/handwritten.h"

#include <fmt/format.h>

#include <limits>

#include "core/base/error.h"

namespace shardwright::internal {

CudaLaunch launch_of(const Call& call, std::string entry, int64_t blocks, int64_t threads) {
  if (blocks > std::numeric_limits<int32_t>::max()) {
    throw ValueError(fmt::format("\"{}\" needs {} blocks, and a GPU launches at most 2^31 - 1.",
                                 call.name, blocks));
  }
  return {std::move(entry),
          {static_cast<uint32_t>(blocks), 1, 1},
          {static_cast<uint32_t>(threads), 1, 1}};
}

}  // namespace shardwright::internal
