// A plug-in's expansion of a user's node. The runtime runs it (runtime/exec/natives.h), so no
// device has a kernel for it.
#include "core/ops/custom.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

std::vector<View> fit_native(Call call, fuse::Emitter& emitter) {
  call.attrs.erase(kDefinitionAttr);
  return emitter.emit_with_dense_inputs(std::move(call));
}

bool names_its_expansion(const Call& call, const Target& /*target*/) {
  return has_attr<std::string>(call, kLibraryAttr) && has_attr<std::string>(call, kNameAttr) &&
         has_attr<std::string>(call, kExpansionAttr);
}

}  // namespace

LibraryCallEntry native_call() {
  return {.kind = CallKind::kNative,
          .empty_input = EmptyInput::kIsPassedOn,
          .fit = fit_native,
          // A plug-in's code may do anything.
          .can_be_recorded = false,
          .has_operands = names_its_expansion};
}

}  // namespace shardwright::internal
