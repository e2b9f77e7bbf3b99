#include "kernels/program.h"

#include "kernels/fuse/steps.h"
#include "kernels/generate.h"

namespace shardwright::internal {
namespace {

// Numbers the arguments by first use, so that equal layers have equal bodies.
void number_arguments(Call& call) {
  for (Term& term : call.body.terms) {
    if (term.code != Code::kArgument) continue;
    call.arguments.push_back(static_cast<int>(term.integer));
    term.integer = static_cast<int64_t>(call.arguments.size()) - 1;
  }
}

void finish_generated(Call& call, DeviceKind device) {
  if (fuse::is_plain_copy(call)) {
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
  fuse::drop_unused(steps);
  for (const auto pass :
       {fuse::fold_epilogues, fuse::stack_in_place, fuse::repeat_cheap_steps, fuse::skip_copies,
        fuse::inline_unaligned_steps, fuse::group_steps, fuse::fold_lone_additions}) {
    pass(steps);
    fuse::drop_unused(steps);
  }
  CallList list{{}, std::move(steps.buffers), std::move(steps.warnings)};
  for (fuse::Step& step : steps.list) {
    if (step.generated()) finish_generated(step.call, target.device);
    list.calls.push_back(std::move(step.call));
  }
  return list;
}

}  // namespace shardwright::internal
