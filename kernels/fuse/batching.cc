// Horizontal fusion, as in a multi-tensor optimizer: makes one launch of equal steps on different
// tensors, such as the updates of all the biases.
#include <algorithm>

#include "kernels/call_cost.h"
#include "kernels/fuse/builder.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/steps.h"

namespace shardwright::internal::fuse {
namespace {

// A thread loads a pack of every operand before it stores any. Large tensors leave it few enough
// registers for several blocks to share a core, so that one's loads hide another's arithmetic.
constexpr size_t kMostSmallTensors = 42;
constexpr size_t kMostLargeTensors = 21;
constexpr int64_t kSmallElements = 1 << 16;
constexpr size_t kMostBatchedTerms = 1024;
// Beside moving this much, a launch costs nothing.
constexpr int64_t kMostBytes = int64_t{256} << 20;

struct StepBatch {
  Call form;  // With no name, and buffers numbered from 0.
  std::vector<int> members;
};

size_t most_members(const Call& call) {
  const auto tensors_in = [](const std::vector<View>& views) {
    return std::count_if(views.begin(), views.end(),
                         [](const View& view) { return element_count(view.shape) > 1; });
  };
  // A partial result takes registers as a pack does, and so do random words.
  const size_t tensors = tensors_in(call.inputs) + call.outputs.size() +
                         std::ranges::count(call.body.terms, Code::kRandomWord, &Term::code);
  const auto by_bytes = static_cast<size_t>(kMostBytes / std::max<int64_t>(memory_bytes(call), 1));
  const bool small = element_count(call.body.extents) <= kSmallElements;
  return std::min({(small ? kMostSmallTensors : kMostLargeTensors) / tensors,
                   kMostBatchedTerms / call.body.terms.size(), by_bytes});
}

// Running such a step early keeps little alive that would not be anyway.
bool may_run_early(const Steps& steps, const Step& step) {
  const std::vector<View>& outputs = step.call.outputs;
  return step.generated() && step.role != Role::kInit && !space_of(step.call).irregular &&
         std::all_of(outputs.begin(), outputs.end(), [&](const View& view) {
           return steps.live_out[view.buffer] || element_count(view.shape) <= kSmallElements;
         });
}

Call merged(const Steps& steps, const StepBatch& batch) {
  CallBuilder builder(batch.form.body.extents);
  std::string name;
  for (int member : batch.members) {
    builder.append(steps.list[member].call, builder.indices());
    add_name(name, steps.list[member].call.name);
  }
  return builder.finish(name);
}

}  // namespace

void batch_steps(Steps& steps) {
  const std::vector<int> writer = writers(steps);
  std::vector<StepBatch> batches;
  Memo<Call, size_t> newest;  // For each form, its last batch.
  for (int step = 0; step < std::ssize(steps.list); ++step) {
    const Call& call = steps.list[step].call;
    if (!may_run_early(steps, steps.list[step])) continue;
    Call form{.inputs = call.inputs, .outputs = call.outputs, .body = call.body};
    renumber_buffers(form);
    // Steps that differ only in their launch arguments, such as random keys, are equal too.
    for (Term& term : form.body.terms) {
      if (term.code == Code::kArgument) term.integer = 0;
    }
    const Hash hash = hash_of(form);
    const auto has_room = [&](const StepBatch& batch) {
      return batch.members.size() < most_members(form) &&
             std::all_of(call.inputs.begin(), call.inputs.end(), [&](const View& view) {
               return writer[view.buffer] < batch.members[0] || writer[view.buffer] == step;
             });
    };
    if (const size_t* open = newest.find(hash, form); open && has_room(batches[*open])) {
      batches[*open].members.push_back(step);
    } else {
      newest.keep(hash, form, batches.size());
      batches.push_back({std::move(form), {step}});
    }
  }
  // The other members are left with no outputs, and so are dropped.
  for (const StepBatch& batch : batches) {
    if (batch.members.size() == 1) continue;
    Call call = merged(steps, batch);
    for (int member : batch.members) steps.list[member].call = {};
    steps.list[batch.members[0]].call = std::move(call);
  }
}

}  // namespace shardwright::internal::fuse
