#include "parallel/chunking/splice.h"

#include "kernels/fuse/call_memo.h"

namespace shardwright::internal {

BufferPlace add_buffer(CallList& list, const TensorType& type) {
  list.buffers.push_back(type);
  return {static_cast<int>(list.buffers.size()) - 1};
}

View dense_view_at(BufferPlace place, const TensorType& type) {
  View view = dense_view(place.buffer, type);
  view.offset = place.offset;
  return view;
}

void splice(const CallList& part, std::map<int, BufferPlace> places, CallList& list) {
  for (const Call& call : part.calls) {
    fuse::for_each_view(list.calls.emplace_back(call), [&](View& view) {
      const auto [place, is_new] = places.try_emplace(view.buffer);
      if (is_new) place->second = add_buffer(list, part.buffers[view.buffer]);
      view.buffer = place->second.buffer;
      view.offset += place->second.offset;
    });
  }
}

}  // namespace shardwright::internal
