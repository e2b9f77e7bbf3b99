#include "runtime/exec/borrowing.h"

#include <algorithm>

#include "kernels/program.h"

namespace shardwright::internal {

Relocations read_in_place(Relocations parameters, DeviceKind device, Program& program) {
  const auto is_parameter = [&](const View& view) { return parameters.contains(view.buffer); };
  std::vector<Call*> readers;
  for (Call& call : program.calls) {
    if (std::ranges::any_of(call.inputs, is_parameter)) readers.push_back(&call);
  }
  const Target target = make_target(device);
  WorkspaceSizes workspaces(device);
  const auto fails = [&](const Call* call) {
    return !can_relocate(*call, parameters, target) ||
           (call->kind == CallKind::kGenerated &&
            workspaces.of(relocated(*call, parameters)) > call->workspace_bytes);
  };
  for (size_t before = parameters.size() + 1; parameters.size() < before;) {
    before = parameters.size();
    for (const Call* call : readers) {
      if (!fails(call)) continue;
      for (const View& view : call->inputs) parameters.erase(view.buffer);
    }
  }
  for (Call* call : readers) *call = relocated(*call, parameters);
  return parameters;
}

Call dense_copy_of(const Relocation& parameter, int64_t elements) {
  const Placement& placement = parameter.placement;
  const int64_t width = placement.is_dense() ? elements : placement.width;
  const View to = dense_view(parameter.buffer, {parameter.dtype, {elements / width, width}});
  View from = to;
  from.offset = placement.offset;
  from.strides[0] = std::max(placement.pitch, width);
  return {.kind = CallKind::kCopy, .inputs = {from}, .outputs = {to}};
}

}  // namespace shardwright::internal
