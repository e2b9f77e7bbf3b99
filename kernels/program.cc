#include "kernels/program.h"

#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/steps.h"
#include "kernels/generate.h"
#include "kernels/library_call.h"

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

void finish_generated(Call& call, WorkspaceSizes& workspaces) {
  if (fuse::is_plain_copy(call)) {
    call.kind = CallKind::kCopy;
    call.body = {};
  } else {
    number_arguments(call);
    call.workspace_bytes = workspaces.of(call);
  }
}

void finish_library_call(Call& call, const Target& target) {
  const LibraryCallEntry* entry = entry_of(call);
  if (entry == nullptr) return;
  if (target.deterministic && matrix_flops(call) > 0) call.attrs["deterministic"] = true;
  if (target.tf32 && matrix_flops(call) > 0 && call.inputs[0].dtype == DType::kFloat32)
    call.attrs["tf32"] = true;
  if (entry->workspace_bytes != nullptr)
    call.workspace_bytes = entry->workspace_bytes(call, target);
}

}  // namespace

// Only the partial results of reductions need a workspace.
int64_t WorkspaceSizes::of(const Call& call) {
  if (std::none_of(call.body.terms.begin(), call.body.terms.end(),
                   [](const Term& term) { return term.code == Code::kReduce; })) {
    return 0;
  }
  Call nameless{.inputs = call.inputs,
                .outputs = call.outputs,
                .body = call.body,
                .arguments = call.arguments};
  fuse::renumber_buffers(nameless);
  return fuse::remembered(
      memo_, nameless, [&](const Call& each) { return generated_workspace_bytes(each, device_); });
}

CallList expand_and_fuse(Ir graph, const std::vector<int>& outputs, const Target& target) {
  fuse::Steps steps = fuse::expand(std::move(graph), outputs, target);
  fuse::drop_unused(steps);
  const auto apply = [&](void (*pass)(fuse::Steps&)) {
    pass(steps);
    fuse::drop_unused(steps);
  };
  apply(fuse::join_narrow_sums);
  apply(fuse::fold_epilogues);
  fuse::stack_in_place(steps, target);
  fuse::drop_unused(steps);
  for (const auto pass : {fuse::repeat_cheap_steps, fuse::skip_copies, fuse::chain_matmul_sums,
                          fuse::inline_unaligned_steps, fuse::group_steps}) {
    apply(pass);
  }
  if (target.batches_launches) apply(fuse::batch_steps);
  apply(fuse::fold_lone_additions);
  fuse::accumulate_matmul_sums(steps);
  CallList list{{}, std::move(steps.buffers), std::move(steps.slow_nodes)};
  list.calls.reserve(steps.list.size());
  WorkspaceSizes workspaces(target.device);
  for (fuse::Step& step : steps.list) {
    if (step.generated()) finish_generated(step.call, workspaces);
    if (target.quick_math && step.generated() && step.role != Role::kInit)
      step.call.attrs["quick_math"] = true;
    finish_library_call(step.call, target);
    list.calls.push_back(std::move(step.call));
  }
  return list;
}

}  // namespace shardwright::internal
