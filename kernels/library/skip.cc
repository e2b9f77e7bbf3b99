#include "kernels/library/skip.h"

#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

bool has_skip_operands(const Call& call, const Target& /*target*/) {
  return has_dimensions(call, {0}, {}) && call.inputs[0].dtype == DType::kInt64 &&
         has_attr<int64_t>(call, "at_most") && has_attr<int64_t>(call, "launches") &&
         Skip::of(call).launches >= 0;
}

}  // namespace

Skip Skip::of(const Call& call) {
  return {attr<int64_t>(call.attrs, "at_most"), attr<int64_t>(call.attrs, "launches")};
}

Call Skip::to_call(const View& count) const {
  return {.kind = kSkipCall,
          .attrs = {{"at_most", at_most}, {"launches", launches}},
          .inputs = {count}};
}

LibraryCallEntry skip_call() {
  return {.kind = kSkipCall, .can_be_recorded = false, .has_operands = has_skip_operands};
}

}  // namespace shardwright::internal
