// When the CPU convolves by Winograd's method, and how its workspace is laid out.
#pragma once

#include <array>

#include "core/ops/convolution_sizes.h"

namespace shardwright::internal {

// Otherwise the maps would cost more than they save, or the method does not apply.
bool suits_winograd(const Convolution& c);

// In elements.
struct WinogradSizes {
  static constexpr int kTile = 4;
  static constexpr int kSide = kTile + 2;
  static constexpr int kLanes = 16;

  // One part's, as [patch, kSide * kSide, pitch]. A patch is a tile of one chunk, or the filter of
  // one output. The pitch is the part's channels, in whole vectors.
  struct Values {
    int64_t offset = 0;
    int64_t patch_stride = 0;
    int64_t pitch = 0;
  };

  explicit WinogradSizes(const Convolution& c);

  int64_t down, across, tiles;
  int64_t chunks;  // Of tiles, whose values stay in the cache.
  std::array<Values, 3> values;
  int64_t workspace = 0;
};

}  // namespace shardwright::internal
