#include "kernels/generate.h"

#include "kernels/schedule/interpreter.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal {

int64_t generated_workspace_bytes(const Call& call, DeviceKind device) {
  return codegen::schedule_call(call, device).workspace_bytes;
}

void interpret(const Call& call, DeviceKind device, const Operands& operands) {
  for (const codegen::Nest& nest : codegen::lower_call(call, device)) {
    codegen::interpret(nest, operands);
  }
}

}  // namespace shardwright::internal
