#include "kernels/cuda/source.h"

#include <fmt/format.h>

#include "core/base/error.h"
#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/operand_bytes.h"
#include "kernels/table.h"

namespace shardwright::internal {
namespace {

// The same copy as a tensor expression, which the pointwise schedule then runs.
Call as_generated(Call copy) {
  copy.kind = CallKind::kGenerated;
  copy.body.extents = copy.outputs[0].shape;
  TermList at;
  for (int index = 0; index < copy.body.extents.size(); ++index) {
    copy.body.terms.push_back({.code = Code::kIndex, .integer = index});
    at.push_back(index);
  }
  copy.body.terms.push_back({.code = Code::kLoad, .type = copy.outputs[0].dtype, .args = at});
  copy.body.stores = {{.at = at, .value = static_cast<int>(at.size())}};
  return copy;
}

Handwritten handwritten(const Call& call) {
  const HandwrittenEntry* entry = find_entry(handwritten_kernels(), call.kind);
  if (entry == nullptr) throw Error(fmt::format("a {} call has no CUDA text", describe(call.kind)));
  return entry->write(call);
}

}  // namespace

bool has_cuda_source(const Call& call) {
  if (call.kind == CallKind::kGenerated || call.kind == CallKind::kCopy) return true;
  const HandwrittenEntry* entry = find_entry(handwritten_kernels(), call.kind);
  return entry != nullptr && !entry->is_fallback;
}

CudaSource cuda_source(const Call& call) {
  if (call.kind == CallKind::kGenerated) return generate_cuda(call);
  if (call.kind == CallKind::kCopy) return generate_cuda(as_generated(call));
  return handwritten(call).source;
}

std::vector<CudaSource> cuda_variants(const Call& call) {
  // A smaller call would be timed from the cache. One with no input draws first weights.
  constexpr int64_t kWorthTiming = int64_t{64} << 20;
  if (call.kind != CallKind::kGenerated || call.inputs.empty() ||
      operand_bytes(call) < kWorthTiming)
    return {cuda_source(call)};
  return generate_cuda_variants(call);
}

int64_t cuda_scratch_bytes(const Call& call) {
  if (call.kind == CallKind::kGenerated || call.kind == CallKind::kCopy) return 0;
  const int64_t needed = handwritten(call).workspace_bytes;
  return needed > call.workspace_bytes ? needed : 0;
}

}  // namespace shardwright::internal
