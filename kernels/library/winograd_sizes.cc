#include "kernels/library/winograd_sizes.h"

#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace {

using codegen::divide_up;
using enum Convolution::Part;

}  // namespace

bool suits_winograd(const Convolution& c) {
  constexpr int64_t kFewest = 32;
  const Shape ones = {1, 1};
  if (c.spatial(kW) != Shape{3, 3} || c.stride != ones || c.dilation != ones || c.groups() != 1)
    return false;
  const WinogradSizes sizes(c);
  const bool fills_tiles = 2 * element_count(c.spatial(kY)) >=
                           sizes.down * sizes.across * WinogradSizes::kTile * WinogradSizes::kTile;
  return fills_tiles && std::min({c.channels(), c.outputs(), sizes.tiles}) >= kFewest;
}

WinogradSizes::WinogradSizes(const Convolution& c)
    : down(divide_up(c.shapes[kY][2], kTile)),
      across(divide_up(c.shapes[kY][3], kTile)),
      tiles(c.batch() * down * across),
      chunks(std::max<int64_t>(divide_up(tiles, 256), 1)) {
  for (const Convolution::Part part : {kX, kW, kY}) {
    const int64_t patches = part == kW ? c.outputs() : divide_up(tiles, chunks);
    const int64_t pitch = divide_up(c.shapes[part][1], kLanes) * kLanes;
    // One more vector keeps the patches out of each other's cache sets.
    values[part] = {workspace, int64_t{kSide} * kSide * pitch + kLanes, pitch};
    workspace += values[part].patch_stride * patches;
  }
}

}  // namespace shardwright::internal
