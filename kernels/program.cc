#include "kernels/program.h"

#include "kernels/fuse/steps.h"
#include "kernels/generate.h"

namespace shardwright::internal {
namespace {

// A body that only moves runs of elements needs no compiler.
bool is_plain_copy(const Call& call) {
  const Compute& body = call.body;
  if (body.stores.size() != 1) return false;
  const Term& value = body.terms[body.stores[0].value];
  if (value.code != Code::kLoad || value.args != body.stores[0].at) return false;
  return value.args.empty() ||
         (call.inputs[0].strides.back() == 1 && call.outputs[0].strides.back() == 1);
}

// Numbers the arguments by first use, so that equal layers have equal bodies.
void number_arguments(Call& call) {
  for (Term& term : call.body.terms) {
    if (term.code != Code::kArgument) continue;
    call.arguments.push_back(static_cast<int>(term.integer));
    term.integer = static_cast<int64_t>(call.arguments.size()) - 1;
  }
}

void finish_generated(Call& call, DeviceKind device) {
  if (is_plain_copy(call)) {
    call.kind = CallKind::kCopy;
    call.body = {};
  } else {
    number_arguments(call);
    call.workspace_bytes = generated_workspace_bytes(call, device);
  }
}

}  // namespace

CallList expand_and_fuse(Ir graph, const std::vector<int>& outputs, const Target& target) {
  fuse::Steps steps = fuse::expand(std::move(graph), outputs, target);
  for (const auto pass : {fuse::fold_epilogues, fuse::repeat_cheap_steps,
                          fuse::inline_unaligned_steps, fuse::group_steps}) {
    fuse::drop_unused(steps);
    pass(steps);
  }
  CallList list{{}, std::move(steps.buffers), std::move(steps.warnings)};
  for (fuse::Step& step : steps.list) {
    if (step.generated()) finish_generated(step.call, target.device);
    list.calls.push_back(std::move(step.call));
  }
  return list;
}

}  // namespace shardwright::internal
