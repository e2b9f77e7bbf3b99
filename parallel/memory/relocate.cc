#include "parallel/memory/relocate.h"

#include <algorithm>
#include <optional>

#include "kernels/fuse/builder.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"
#include "kernels/program.h"

namespace shardwright::internal {
namespace {

const Relocation* relocation_of(const View& view, const Relocations& relocations) {
  const auto found = relocations.find(view.buffer);
  return found == relocations.end() ? nullptr : &found->second;
}

bool gets_gaps(const View& view, const Relocation* to) {
  return to != nullptr && !to->placement.is_dense() && element_count(view.shape) > 0;
}

// If a dimension walks several whole rows, the number of its steps in each. Otherwise 0.
int64_t steps_in_row(const View& view, size_t dim, const Relocation* to) {
  if (!gets_gaps(view, to)) return 0;
  const int64_t stride = view.strides[dim];
  const int64_t width = to->placement.width;
  if (stride == 0 || stride >= width || width % stride != 0) return 0;
  const int64_t steps = width / stride;
  return view.shape[dim] > steps && view.shape[dim] % steps == 0 ? steps : 0;
}

void split_dimension(View& view, size_t dim, int64_t inner) {
  const auto after = static_cast<int64_t>(dim) + 1;
  view.shape.insert(view.shape.begin() + after, inner);
  view.strides.insert(view.strides.begin() + after, view.strides[dim]);
  view.shape[dim] /= inner;
  view.strides[dim] *= inner;
}

// The nest in which no loop of a generated call runs from one row into the next, if there is one.
std::optional<fuse::Splits> nest_by_rows(const Call& call, const Relocations& relocations) {
  const Compute& body = call.body;
  fuse::Splits splits = fuse::splits_of(body.extents);
  const size_t loops = splits.size();
  const auto fits = [&](const View& operand, const TermList& subscripts) {
    const Relocation* to = relocation_of(operand, relocations);
    if (to == nullptr) return true;
    View view = operand;
    for (size_t dim = subscripts.size(); dim-- > 0;) {
      const int64_t steps = steps_in_row(view, dim, to);
      if (steps == 0) continue;
      const int index = fuse::plain_index(body, subscripts[dim]);
      if (index < 0 || body.extents[index] != view.shape[dim]) return false;
      splits.insert(element_count({body.extents.begin(), body.extents.begin() + index + 1}) /
                    steps);
      split_dimension(view, dim, steps);
    }
    return relocated(std::move(view), relocations).has_value();
  };
  for (const Term& term : body.terms) {
    if (term.code == Code::kLoad && !fits(call.inputs[term.integer], term.args))
      return std::nullopt;
  }
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    if (!fits(call.outputs[k], body.stores[k].at)) return std::nullopt;
  }
  if (splits.size() > loops && (element_count(body.extents) == 0 || !fuse::extents_of(splits)))
    return std::nullopt;
  return splits;
}

Call with_nest(const Call& call, const fuse::Splits& splits) {
  if (splits == fuse::splits_of(call.body.extents)) return call;
  fuse::CallBuilder builder(fuse::extents_of(splits).value_or(Shape()));
  builder.append(call, builder.spanning(call.body.extents));
  Call split = builder.finish(call.name);
  split.attrs = call.attrs;
  split.arguments = call.arguments;
  split.workspace_bytes = call.workspace_bytes;
  return split;
}

// The two sides of a copy have one shape, so both are split where either needs it.
Call copy_by_rows(Call copy, const Relocations& relocations) {
  for (View* side : {copy.inputs.data(), copy.outputs.data()}) {
    for (size_t dim = side->shape.size(); dim-- > 0;) {
      const int64_t steps = steps_in_row(*side, dim, relocation_of(*side, relocations));
      if (steps > 0)
        fuse::for_each_view(copy, [&](View& view) { split_dimension(view, dim, steps); });
    }
  }
  return copy;
}

std::optional<Call> try_relocating(Call call, const Relocations& relocations) {
  if (call.kind == CallKind::kGenerated) {
    const std::optional<fuse::Splits> splits = nest_by_rows(call, relocations);
    if (!splits) return std::nullopt;
    call = with_nest(call, *splits);
  } else if (call.kind == CallKind::kCopy) {
    call = copy_by_rows(std::move(call), relocations);
  }
  bool fits = true;
  fuse::for_each_view(call, [&](View& view) {
    std::optional<View> moved = relocated(view, relocations);
    fits = fits && moved;
    if (moved) view = std::move(*moved);
  });
  if (!fits) return std::nullopt;
  return call;
}

template <typename Test>
bool all_operands(const Call& call, const Test& test) {
  return std::ranges::all_of(call.inputs, test) && std::ranges::all_of(call.outputs, test);
}

bool has_blas_strides(const View& view) {
  return view.shape.size() != 3 || (view.strides[2] == 1 && view.strides[1] >= view.shape[2]) ||
         (view.strides[1] == 1 && view.strides[2] >= view.shape[1]);
}

// For each call, whether it runs once for each of several micro-batches.
std::vector<bool> calls_in_loop(const Program& program) {
  const bool loops =
      std::ranges::any_of(program.order, [](const Entry& entry) { return entry.micro_batch > 0; });
  std::vector<bool> in_loop(program.calls.size());
  for (const Task& task : program.tasks) {
    if (task.phase != Phase::kForward && task.phase != Phase::kBackward) continue;
    for (const Instruction& instruction : task.instructions) in_loop[instruction.call] = loops;
  }
  return in_loop;
}

}  // namespace

std::optional<View> relocated(View view, const Relocations& relocations) {
  const Relocation* to = relocation_of(view, relocations);
  if (to == nullptr) return view;
  if (view.dtype != to->dtype) return std::nullopt;
  const auto [offset, width, pitch] = to->placement;
  view.buffer = to->buffer;
  if (!gets_gaps(view, to)) {
    view.offset += offset;
    return view;
  }
  int64_t last_column = view.offset % width;
  view.offset = offset + view.offset / width * pitch + last_column;
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    int64_t& stride = view.strides[dim];
    if (stride % width == 0) {
      stride = stride / width * pitch;
    } else {
      last_column += stride * (view.shape[dim] - 1);
    }
  }
  if (last_column >= width) return std::nullopt;
  return view;
}

bool can_relocate(const Call& call, const Relocations& relocations, const Target& target) {
  if (call.kind == CallKind::kGenerated) return nest_by_rows(call, relocations).has_value();
  const std::optional<Call> moved = try_relocating(call, relocations);
  if (!moved) return false;
  if (call.kind == CallKind::kCopy) return true;
  if (call.kind == CallKind::kMatMul) return all_operands(*moved, has_blas_strides);
  const LibraryCallEntry* entry = entry_of(call);
  if (entry != nullptr && entry->writes_strided_outputs) return entry->has_operands(*moved, target);
  // Any other kernel finds its operands as if each had a buffer of its own.
  return all_operands(call, [&](const View& view) {
    const Relocation* to = relocation_of(view, relocations);
    return to == nullptr || (to->placement.is_dense() &&
                             to->placement.offset * size_of(view.dtype) % kBufferAlignment == 0);
  });
}

Call relocated(const Call& call, const Relocations& relocations) {
  std::optional<Call> moved = try_relocating(call, relocations);
  if (!moved) throw Error("the operands of \"" + call.name + "\" cannot be relocated");
  return std::move(*moved);
}

void relocate(const Relocations& relocations, const Target& target, Program& program) {
  const auto stays = [&](const View& view) { return !relocations.contains(view.buffer); };
  WorkspaceSizes workspaces(target.device);
  const std::vector<bool> is_in_loop = calls_in_loop(program);
  for (size_t id = 0; id < program.calls.size(); ++id) {
    Call& call = program.calls[id];
    if (all_operands(call, stays)) continue;
    call = relocated(call, relocations);
    if (call.kind != CallKind::kGenerated) continue;
    // A reduction over other loops, or with other strides, may be scheduled in another way.
    call.workspace_bytes = std::max(call.workspace_bytes, workspaces.of(call));
    if (call.workspace_bytes == 0) continue;
    int& workspace = program.workspaces[id];
    if (workspace < 0) {
      workspace = static_cast<int>(program.buffers.size());
      program.buffers.push_back({.per_micro_batch = is_in_loop[id]});
    }
    program.buffers[workspace].bytes =
        (call.workspace_bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
  }
  for (size_t port = 0; port < program.port_buffers.size(); ++port) {
    const auto found = relocations.find(program.port_buffers[port]);
    if (found == relocations.end()) continue;
    program.port_buffers[port] = found->second.buffer;
    program.port_placements.resize(program.port_buffers.size());
    program.port_placements[port] = found->second.placement;
  }
}

}  // namespace shardwright::internal
