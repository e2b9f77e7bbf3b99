// A strided copy. No op names it: fusion makes one of each generated call that only moves runs of
// elements.
#include "kernels/library_call.h"

namespace shardwright::internal {

LibraryCallEntry copy_call() {
  return {
      .kind = CallKind::kCopy,
      .has_operands =
          [](const Call& call, const Target&) {
            return call.inputs.size() == 1 && call.outputs.size() == 1 &&
                   call.inputs[0].shape == call.outputs[0].shape;
          },
      .has_types = [](const Call& call,
                      const Target&) { return call.inputs[0].dtype == call.outputs[0].dtype; },
  };
}

}  // namespace shardwright::internal
