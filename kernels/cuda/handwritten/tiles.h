// What the handwritten matmul, convolution and attention share: a block of threads that multiplies
// tiles through shared memory, and access to the call's operands by their subscripts.
#pragma once

#include <string>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal {

constexpr int64_t kTileThreads = 256;
constexpr int64_t kUsualTile = 64;

// The side of the tiles that cover `extent`: kUsualTile, or a smaller multiple of 16.
int64_t tile_for(int64_t extent);

// The type in which a call's products are summed.
DType sum_type(const Call& call);

// The text that such a kernel begins with. It defines:
// - `Sum`, and `Index`, which is 32 bits wide if that is enough;
// - OPERANDS, the parameters of an entry, and OPERAND_NAMES, which passes them on;
// - for each operand X in `names`, inputs first, READ_X(subscripts...), which gives a Sum, and for
//   each output also WRITE_X(subscripts..., value);
// - `Staging` and `Tile`, for tiles of up to kUsualTile rows and `widest_tile` columns.
std::string tile_prelude(const Call& call, const std::vector<std::string>& names,
                         int64_t widest_tile);

}  // namespace shardwright::internal
