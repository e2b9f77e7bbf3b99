// Copies the calls of one fused graph into another's list.
#pragma once

#include <map>

#include "kernels/program.h"

namespace shardwright::internal {

// Where a dense tensor starts.
struct BufferPlace {
  int buffer = 0;
  int64_t offset = 0;  // In elements.
};

// A new buffer of `list`.
BufferPlace add_buffer(CallList& list, const TensorType& type);

View dense_view_at(BufferPlace place, const TensorType& type);

// Appends the calls of `part` to `list`. Those of its buffers that `places` lacks get new ones.
void splice(const CallList& part, std::map<int, BufferPlace> places, CallList& list);

}  // namespace shardwright::internal
