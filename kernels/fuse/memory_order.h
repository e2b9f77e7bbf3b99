// Views of tensors that are dense, but not row-major. An order lists a tensor's dimensions from the
// outermost in memory to the innermost, and an empty one means row-major; see `Value::order`.
#pragma once

#include <vector>

#include "kernels/fuse/expansion.h"

namespace shardwright::internal::fuse {

// All of a buffer that holds a tensor in this order.
View view_in_order(int buffer, const TensorType& type, const std::vector<int>& order);

// Whether the view has no gaps, and its dimensions lie in this order.
bool lies_in_order(const View& view, const std::vector<int>& order);

// `from` itself if it has that type and lies in that order, and otherwise a copy that does.
View dense_in_order(const View& from, DType dtype, const std::vector<int>& order, Emitter& emitter);

}  // namespace shardwright::internal::fuse
