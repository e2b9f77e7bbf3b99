#include "kernels/operand_bytes.h"

#include <algorithm>
#include <map>

namespace shardwright::internal {
namespace {

int64_t distinct_bytes(const View& view) {
  int64_t bytes = size_of(view.dtype);
  for (size_t d = 0; d < view.shape.size(); ++d)
    bytes *= view.strides[d] == 0 ? std::min<int64_t>(view.shape[d], 1) : view.shape[d];
  return bytes;
}

// For each input of a generated call, the bytes of its loads. A look-up loads fewer than its table
// has.
std::vector<int64_t> bytes_loaded(const Call& call) {
  std::vector<int64_t> loaded(call.inputs.size());
  const std::vector<uint64_t> varies = free_indices(call.body);
  for (size_t t = 0; t < varies.size(); ++t) {
    const Term& term = call.body.terms[t];
    if (term.code != Code::kLoad) continue;
    int64_t bytes = size_of(term.type);
    for (size_t i = 0; i < call.body.extents.size(); ++i)
      bytes *= (varies[t] >> i & 1) != 0 ? call.body.extents[i] : 1;
    loaded[term.integer] += bytes;
  }
  return loaded;
}

}  // namespace

int64_t operand_bytes(const Call& call, int64_t most_written) {
  const std::vector<int64_t> loaded = bytes_loaded(call);
  // Views of one buffer may overlap, but together hold no more than lies up to the furthest's end.
  struct BufferRead {
    int64_t bytes = 0;
    int64_t end = 0;
  };
  std::map<int, BufferRead> reads;
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    const int64_t whole = distinct_bytes(call.inputs[k]);
    BufferRead& read = reads[call.inputs[k].buffer];
    read.bytes += call.kind == CallKind::kGenerated ? std::min(whole, loaded[k]) : whole;
    read.end = std::max(read.end, reach(call.inputs[k]));
  }
  int64_t bytes = 0;
  for (const auto& [buffer, read] : reads) bytes += std::min(read.bytes, read.end);
  for (const View& view : call.outputs) {
    const int64_t written = std::min(distinct_bytes(view), most_written);
    bytes += has_flag(call, "accumulate") ? 2 * written : written;
  }
  return bytes;
}

}  // namespace shardwright::internal
