#include "kernels/call_loop.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/base/error.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/generate.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

// The call without what its kernel does not depend on, so that equal layers share one.
Call loop_signature(Call call) {
  call.name.clear();
  int buffer = 0;
  fuse::for_each_view(call, [&](View& view) {
    view.buffer = buffer++;
    view.offset %= kBufferAlignment;
  });
  return call;
}

class LoopKernel final : public Kernel {
 public:
  LoopKernel(Call signature, const std::string& name, Device& device)
      : loop_(std::move(signature)) {
    entry_of(loop_.call())->loop(loop_);
    if (loop_.workspace_offsets().back() > loop_.call().workspace_bytes)
      throw Error(fmt::format("cannot prepare \"{}\": its workspace is too small", name));
    int64_t partial_bytes = 0;
    for (Call part : loop_.parts()) {
      part.name = name;
      if (part.kind == CallKind::kGenerated)
        part.workspace_bytes = generated_workspace_bytes(part, device.kind());
      partial_bytes = std::max(partial_bytes, part.workspace_bytes);
      operands_.push_back({std::vector<std::byte*>(part.inputs.size()),
                           std::vector<std::byte*>(part.outputs.size()),
                           std::vector<int64_t>(part.arguments.size())});
      parts_.push_back(std::move(part));
    }
    // The partial results of a reduction that is split among threads take little memory.
    if (partial_bytes > 0) partials_ = device.allocate(partial_bytes);
    bases_.resize(loop_.call().inputs.size() + loop_.call().outputs.size() +
                  loop_.workspace_offsets().size());
  }

  const Call& signature() const { return loop_.call(); }
  const std::vector<Call>& parts() const { return parts_; }
  // One for each part, in order.
  void add_kernel(std::shared_ptr<Kernel> kernel) { kernels_.push_back(std::move(kernel)); }

  void launch(const Operands& operands) override {
    find_buffers(operands);
    for (const CallLoop::Launch& each : loop_.launches())
      kernels_[each.part]->launch(operands_of(each));
  }

  void for_each_part(const Call& call, const Operands& operands, const PartVisitor& visit) {
    find_buffers(operands);
    std::vector<int> buffers;
    for (const View& view : call.inputs) buffers.push_back(view.buffer);
    for (const View& view : call.outputs) buffers.push_back(view.buffer);
    buffers.resize(bases_.size(), -1);
    // Parts are numbered in the order of their first launches.
    int next = 0;
    for (const CallLoop::Launch& each : loop_.launches()) {
      if (each.part != next) continue;
      Call part = parts_[next];
      fuse::for_each_view(part, [&](View& view) { view.buffer = buffers[view.buffer]; });
      visit(*kernels_[next++], part, operands_of(each));
    }
  }

 private:
  void find_buffers(const Operands& operands) {
    auto base = bases_.begin();
    const auto find = [&](const std::vector<View>& views, const std::vector<std::byte*>& firsts) {
      for (size_t k = 0; k < views.size(); ++k)
        *base++ = firsts[k] - views[k].offset * size_of(views[k].dtype);
    };
    find(loop_.call().inputs, operands.inputs);
    find(loop_.call().outputs, operands.outputs);
    for (const int64_t offset : loop_.workspace_offsets()) *base++ = operands.workspace + offset;
  }

  const Operands& operands_of(const CallLoop::Launch& launch) {
    const Call& part = parts_[launch.part];
    Operands& operands = operands_[launch.part];
    auto offset = launch.offsets.begin();
    for (size_t k = 0; k < part.inputs.size(); ++k)
      operands.inputs[k] = bases_[part.inputs[k].buffer] + *offset++;
    for (size_t k = 0; k < part.outputs.size(); ++k)
      operands.outputs[k] = bases_[part.outputs[k].buffer] + *offset++;
    std::ranges::copy(launch.arguments, operands.arguments.begin());
    operands.workspace = partials_ ? partials_->data() : nullptr;
    return operands;
  }

  CallLoop loop_;
  std::vector<Call> parts_;
  std::vector<std::shared_ptr<Kernel>> kernels_;
  std::unique_ptr<Buffer> partials_;
  // These are filled in at each launch, which so allocates nothing.
  std::vector<std::byte*> bases_;
  std::vector<Operands> operands_;
};

}  // namespace

int CallLoop::add_buffer(int64_t bytes) {
  workspace_offsets_.push_back(workspace_offsets_.back() + loop_buffer_bytes(bytes));
  return static_cast<int>(call_.inputs.size() + call_.outputs.size() + workspace_offsets_.size()) -
         2;
}

void CallLoop::add(Call part, const std::vector<int64_t>& arguments) {
  std::map<int, int64_t> skipped;  // The bytes of each buffer that the part's offsets leave out.
  fuse::for_each_view(part, [&](View& view) {
    const int64_t within = view.offset % (kBufferAlignment / size_of(view.dtype));
    skipped[view.buffer] = (view.offset - within) * size_of(view.dtype);
    view.offset = within;
  });
  Launch& launch = launches_.emplace_back();
  launch.part = static_cast<int>(std::ranges::find(given_, part) - given_.begin());
  if (launch.part == std::ssize(given_)) {
    given_.push_back(part);
    const bool is_generated = part.kind == CallKind::kGenerated;
    Call& made = parts_.emplace_back(is_generated ? fuse::coalesce_in_memory_order(part) : part);
    for (Term& term : made.body.terms) {
      if (term.code != Code::kArgument) continue;
      made.arguments.push_back(static_cast<int>(term.integer));
      term.integer = std::ssize(made.arguments) - 1;
    }
    // A part takes the loop's flags for its own kind of call.
    for (const std::string_view flag : {"quick_math", "deterministic", "tf32"}) {
      if (has_flag(call_, flag) && is_generated == (flag == "quick_math"))
        made.attrs[std::string(flag)] = true;
    }
  }
  Call& made = parts_[launch.part];
  fuse::for_each_view(made, [&](const View& view) {
    launch.offsets.push_back(skipped.at(view.buffer) + view.offset * size_of(view.dtype));
  });
  for (const int number : made.arguments) launch.arguments.push_back(arguments.at(number));
}

void for_each_device_kernel(Kernel& kernel, const Call& call, const Operands& operands,
                            const PartVisitor& visit) {
  auto* loop = dynamic_cast<LoopKernel*>(&kernel);
  if (loop == nullptr) return visit(kernel, call, operands);
  loop->for_each_part(call, operands, visit);
}

std::vector<std::shared_ptr<Kernel>> prepare_calls(Device& device,
                                                   std::span<const Call* const> calls) {
  std::vector<std::shared_ptr<Kernel>> kernels(calls.size());
  std::vector<std::shared_ptr<LoopKernel>> loops;
  std::vector<const Call*> for_device;
  for (size_t c = 0; c < calls.size(); ++c) {
    const LibraryCallEntry* entry = entry_of(*calls[c]);
    if (entry == nullptr || entry->loop == nullptr) {
      for_device.push_back(calls[c]);
      continue;
    }
    Call signature = loop_signature(*calls[c]);
    const auto known = std::ranges::find_if(
        loops, [&](const auto& loop) { return loop->signature() == signature; });
    kernels[c] = known != loops.end() ? *known
                                      : loops.emplace_back(std::make_shared<LoopKernel>(
                                            std::move(signature), calls[c]->name, device));
  }
  for (const std::shared_ptr<LoopKernel>& loop : loops) {
    for (const Call& part : loop->parts()) for_device.push_back(&part);
  }
  const std::vector<std::shared_ptr<Kernel>> made = device.prepare(for_device);
  auto next = made.begin();
  for (std::shared_ptr<Kernel>& kernel : kernels) {
    if (!kernel) kernel = *next++;
  }
  for (const std::shared_ptr<LoopKernel>& loop : loops) {
    for (size_t part = 0; part < loop->parts().size(); ++part) loop->add_kernel(*next++);
  }
  return kernels;
}

}  // namespace shardwright::internal
