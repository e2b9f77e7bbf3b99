#include "kernels/call_cost.h"

#include "kernels/library_call.h"
#include "kernels/operand_bytes.h"

namespace shardwright::internal {

int64_t memory_bytes(const Call& call) {
  const LibraryCallEntry* entry = entry_of(call);
  return entry != nullptr && entry->most_bytes_written != nullptr
             ? operand_bytes(call, entry->most_bytes_written(call))
             : operand_bytes(call);
}

int64_t matrix_flops(const Call& call) {
  const LibraryCallEntry* entry = entry_of(call);
  return entry != nullptr && entry->matrix_flops != nullptr ? entry->matrix_flops(call) : 0;
}

MatmulShape matmul_shape(const Shape& sizes) {
  const auto size = [&](size_t dim) { return static_cast<double>(sizes[dim]); };
  return {size(0), size(1), size(2), size(3)};
}

}  // namespace shardwright::internal
