#include <fmt/format.h>

#include <algorithm>

#include "core/base/array.h"
#include "core/base/error.h"
#include "kernels/library_call.h"
#include "kernels/program.h"
#include "parallel/layout/factors.h"
#include "parallel/plan.h"
#include "parallel/verify/check.h"

namespace shardwright::internal {
namespace {

// Far above any device, and low enough that sums of sizes cannot overflow.
constexpr int64_t kMaxArenaBytes = int64_t{1} << 56;

void require(bool holds, std::string_view what, std::string_view name = {}) {
  if (!holds) refuse_plan(name.empty() ? std::string(what) : fmt::format("\"{}\": {}", name, what));
}

template <typename List>
bool within(int64_t index, const List& list) {
  return index >= 0 && index < std::ssize(list);
}

void check_axes(const PlanData& plan, const AxisList& axes) {
  AxisList seen;
  for (Axis axis : axes) {
    const bool fits = axis.is_micro_batch()
                          ? axis.size == plan.micro_batches
                          : axis.size >= 1 && axis.size <= plan.stage_ranks && axis.stride >= 1 &&
                                axis.stride <= plan.stage_ranks &&
                                plan.stage_ranks % (axis.size * axis.stride) == 0;
    require(fits && independent(seen, {axis}), "an axis does not fit the ranks of a stage");
    seen.push_back(axis);
  }
}

void check_factor(const PlanData& plan, const Factor& factor) {
  require(factor.size >= 0 && factor.size <= kMaxElements, "a factor's size is out of range");
  check_axes(plan, factor.axes);
}

void check_layout(const PlanData& plan, const TensorLayout& layout) {
  double count = 1;
  for (const DimLayout& dim : layout.dims) {
    for (const Factor& factor : dim) {
      check_factor(plan, factor);
      count *= static_cast<double>(std::max<int64_t>(factor.size, 1));
    }
  }
  require(count <= static_cast<double>(kMaxElements), "a tensor is too large");
  require(layout.combiner != Combiner::kCustom, "a collective has no such combiner");
  check_axes(plan, joined(sharded_axes(layout), layout.partial));
}

void check_view(const Program& program, const View& view, std::string_view name) {
  require(within(view.buffer, program.buffers) && view.offset >= 0 &&
              view.shape.size() == view.strides.size(),
          "a view is malformed", name);
  auto last = static_cast<double>(view.offset);
  for (size_t d = 0; d < view.shape.size(); ++d) {
    require(view.shape[d] >= 0 && view.strides[d] >= 0, "a view is malformed", name);
    last += static_cast<double>(view.shape[d]) * static_cast<double>(view.strides[d]);
  }
  require(last < static_cast<double>(kMaxArenaBytes) &&
              reach(view) <= program.buffers[view.buffer].bytes,
          "a view reaches past its buffer", name);
}

bool has_its_arguments(const Call& call, const Term& term) {
  const size_t count = term.args.size();
  if ((term.combiner == Combiner::kCustom) != (term.reducer != nullptr)) return false;
  if (term.reducer != nullptr) {
    return term.code == Code::kReduce && count == term.reducer->results.size() &&
           term.component < count && term.type == identity_of(term).type;
  }
  if (term.code == Code::kReduce) return count == 1 && term.component == 0;
  return count ==
         (term.code == Code::kLoad ? call.inputs[term.integer].shape.size() : arity_of(term.code));
}

void check_body(const Call& call) {
  const Compute& body = call.body;
  bool sound = body.extents.size() <= kMaxIndices && body.stores.size() == call.outputs.size() &&
               std::all_of(body.extents.begin(), body.extents.end(),
                           [](int64_t extent) { return extent >= 0; });
  for (int t = 0; sound && t < std::ssize(body.terms); ++t) {
    const Term& term = body.terms[t];
    sound = std::all_of(term.args.begin(), term.args.end(),
                        [t](int arg) { return arg >= 0 && arg < t; }) &&
            term.code != Code::kPosition && term.code != Code::kKey &&
            (term.code != Code::kIndex || within(term.integer, body.extents)) &&
            (term.code != Code::kArgument || within(term.integer, call.arguments)) &&
            (term.code != Code::kLoad || within(term.integer, call.inputs)) &&
            (term.code != Code::kReduce || term.integer >> body.extents.size() == 0) &&
            has_its_arguments(call, term);
  }
  for (size_t k = 0; sound && k < body.stores.size(); ++k) {
    const Store& store = body.stores[k];
    sound = within(store.value, body.terms) && store.at.size() == call.outputs[k].shape.size() &&
            std::all_of(store.at.begin(), store.at.end(),
                        [&](int term) { return within(term, body.terms); });
  }
  require(sound, "its expression is malformed", call.name);
}

void check_library_call(const Call& call, const Target& target) {
  const LibraryCallEntry* entry = entry_of(call);
  require(entry != nullptr, "its kind is unknown", call.name);
  require(entry->has_operands(call, target), "its operands do not fit its kind", call.name);
  require(entry->has_types == nullptr || entry->has_types(call, target),
          "its types do not fit its kind", call.name);
}

void check_call(const PlanData& plan, const Program& program, size_t c, WorkspaceSizes& sizes) {
  const Call& call = program.calls[c];
  for (const View& view : call.inputs) check_view(program, view, call.name);
  for (const View& view : call.outputs) check_view(program, view, call.name);
  for (int argument : call.arguments)
    require(within(argument, plan.arguments), "a launch argument does not exist", call.name);
  if (call.kind == CallKind::kGenerated) {
    check_body(call);
    require(sizes.of(call) <= call.workspace_bytes, "its workspace is too small", call.name);
  } else if (call.kind == CallKind::kTransfer) {
    require(has_attr<int64_t>(call, "transfer") &&
                within(attr<int64_t>(call.attrs, "transfer"), plan.transfers),
            "its transfer does not exist", call.name);
  } else {
    check_library_call(call, make_target(plan.device));
  }
  const int workspace = program.workspaces[c];
  require(workspace == -1 ? call.workspace_bytes == 0
                          : within(workspace, program.buffers) &&
                                call.workspace_bytes <= program.buffers[workspace].bytes,
          "its workspace is too small", call.name);
}

void check_program(const PlanData& plan, const Stage& stage, const Program& program,
                   WorkspaceSizes& sizes) {
  require(program.arena_bytes >= 0 && program.arena_bytes <= kMaxArenaBytes,
          "the arena's size is out of range");
  for (const Allocation& buffer : program.buffers) {
    require(buffer.offset >= 0 && buffer.offset <= program.arena_bytes && buffer.bytes >= 0 &&
                buffer.slots >= 1 &&
                buffer.bytes <= (program.arena_bytes - buffer.offset) / buffer.slots &&
                (buffer.offset | buffer.bytes) % kBufferAlignment == 0 &&
                (buffer.per_micro_batch || buffer.slots == 1),
            "a buffer is misaligned, or outside the arena");
  }
  require(program.workspaces.size() == program.calls.size() &&
              program.port_buffers.size() == stage.ports.size(),
          "a program's lists differ in length");
  for (int buffer : program.port_buffers)
    require(within(buffer, program.buffers), "a port has no buffer");
  require(program.port_placements.empty() || program.port_placements.size() == stage.ports.size(),
          "a program's lists differ in length");
  for (const auto& [offset, width, pitch] : program.port_placements) {
    require(offset >= 0 && width >= 0 && pitch >= width && (width > 0 || pitch == 0) &&
                std::max(offset, pitch) <= program.arena_bytes,
            "a port's placement is malformed");
  }
  for (size_t c = 0; c < program.calls.size(); ++c) check_call(plan, program, c, sizes);
  for (const Task& task : program.tasks) {
    for (const Instruction& instruction : task.instructions) {
      require(within(instruction.call, program.calls) &&
                  (program.calls[instruction.call].kind == CallKind::kTransfer) !=
                      (instruction.kind == Instruction::Kind::kLaunch),
              "an instruction does not fit its call");
    }
  }
  for (const Entry& entry : program.order) {
    require(within(entry.task, program.tasks) && entry.micro_batch >= 0 &&
                entry.micro_batch < plan.micro_batches,
            "the order names a task or a micro-batch that does not exist");
  }
}

}  // namespace

void check_form(const PlanData& plan) {
  require(!plan.stages.empty() && plan.stage_ranks >= 1 &&
              plan.stage_ranks * std::ssize(plan.stages) <= kMaxDevices &&
              plan.micro_batches >= 1 && plan.micro_batches <= kMaxMicroBatches,
          "its numbers of ranks and micro-batches are out of range");
  for (const Argument& argument : plan.arguments) {
    check_factor(plan, argument.block);
    require(argument.scale >= 0 &&
                argument.scale <= kMaxElements / std::max<int64_t>(argument.block.size, 1),
            "a launch argument's scale is out of range");
  }
  for (const Transfer& transfer : plan.transfers) {
    check_layout(plan, transfer.from);
    check_layout(plan, transfer.to);
    check_axes(plan, transfer.group);
    require(within(transfer.from_stage, plan.stages) && within(transfer.to_stage, plan.stages) &&
                (transfer.from_stage == transfer.to_stage || transfer.kind == TransferKind::kSend),
            "its stages do not fit it", transfer.name);
    require(global_shape(transfer.from) == global_shape(transfer.to),
            "its two layouts differ in shape", transfer.name);
  }
  WorkspaceSizes sizes(plan.device);
  for (const Stage& stage : plan.stages) {
    for (const Port& port : stage.ports) check_layout(plan, port.layout);
    for (const Factor& factor : stage.uneven) check_factor(plan, factor);
    for (const Program& program : stage.programs) check_program(plan, stage, program, sizes);
  }
}

}  // namespace shardwright::internal
