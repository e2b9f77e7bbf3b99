#include <fmt/format.h>

#include <algorithm>

#include "core/base/array.h"
#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/ops/convolution_sizes.h"
#include "core/ops/custom.h"
#include "kernels/fuse/views.h"
#include "kernels/library/winograd_sizes.h"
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

template <typename T>
bool has_attr(const Call& call, std::string_view name) {
  const auto found = call.attrs.find(name);
  return found != call.attrs.end() && std::holds_alternative<T>(found->second);
}

// The number of dimensions of each input and then each output.
bool has_operands(const Call& call, const std::vector<size_t>& inputs,
                  const std::vector<size_t>& outputs) {
  const auto has_ndim = [](const View& view, size_t ndim) { return view.shape.size() == ndim; };
  return std::equal(call.inputs.begin(), call.inputs.end(), inputs.begin(), inputs.end(),
                    has_ndim) &&
         std::equal(call.outputs.begin(), call.outputs.end(), outputs.begin(), outputs.end(),
                    has_ndim);
}

bool fits_its_routine(const Call& call) {
  if (!has_attr<std::string>(call, "routine") || call.outputs.empty()) return false;
  const View& result = call.outputs[0];
  if (result.shape.size() != 3 || !is_float(result.dtype) || is_half(result.dtype)) return false;
  const int64_t batch = result.shape[0];
  const int64_t n = result.shape[2];
  const TensorType square{result.dtype, {batch, n, n}};
  const TensorType pivots{DType::kInt32, {batch, n}};
  const auto are = [](const std::vector<View>& views, const std::vector<TensorType>& types) {
    return std::ranges::equal(views, types, [](const View& view, const TensorType& type) {
      return view.dtype == type.dtype && view.shape == type.shape &&
             view.strides == dense_strides(type.shape);
    });
  };
  const auto& routine = attr<std::string>(call.attrs, "routine");
  const TensorType sides{result.dtype, result.shape};
  if (routine == "potrf") return are(call.inputs, {square}) && are(call.outputs, {square});
  if (routine == "getrf") return are(call.inputs, {square}) && are(call.outputs, {square, pivots});
  if (routine == "getri") return are(call.inputs, {square, pivots}) && are(call.outputs, {square});
  return routine == "getrs" && are(call.inputs, {sides, square, pivots}) &&
         are(call.outputs, {sides});
}

bool is_a_convolution(const Call& call, DeviceKind device) {
  if (call.inputs.size() != 2 || call.outputs.size() != 1) return false;
  const DType dtype = call.outputs[0].dtype;
  const auto fits = [&](const View& view) {
    return view.dtype == dtype && element_count(view.shape) > 0 && fuse::is_contiguous(view);
  };
  try {
    const Convolution sizes(call);
    if (has_flag(call, "winograd") &&
        (!suits_winograd(sizes) ||
         call.workspace_bytes < WinogradSizes(sizes).workspace * size_of(dtype)))
      return false;
  } catch (const std::exception&) {
    return false;
  }
  return is_float(dtype) && (!is_half(dtype) || device == DeviceKind::kCuda) &&
         std::ranges::all_of(call.inputs, fits) && fits(call.outputs[0]);
}

bool fits_its_kind(const PlanData& plan, const Call& call) {
  const bool attends = has_attr<bool>(call, "causal") && has_attr<double>(call, "scale");
  const size_t mask = plan.device == DeviceKind::kCuda ? 4 : 2;
  switch (call.kind) {
    case CallKind::kGenerated:
      return true;
    case CallKind::kCopy:
      return call.inputs.size() == 1 && call.outputs.size() == 1 &&
             call.inputs[0].shape == call.outputs[0].shape;
    case CallKind::kMatMul:
      return has_operands(call, {3, 3}, {3}) || has_operands(call, {3, 3, 1}, {3});
    case CallKind::kAttention:
      return attends &&
             (has_operands(call, {4, 4, 4}, {4, 3}) || has_operands(call, {4, 4, 4, mask}, {4, 3}));
    case CallKind::kAttentionGrad:
      return attends && (has_operands(call, {4, 4, 4, 4, 3, 4}, {4, 4, 4}) ||
                         has_operands(call, {4, 4, 4, 4, 3, 4, mask}, {4, 4, 4}));
    case CallKind::kScatterAdd:
      return has_operands(call, {1, 2}, {2});
    case CallKind::kLapack:
      return fits_its_routine(call);
    case CallKind::kConvolve:
      return is_a_convolution(call, plan.device);
    case CallKind::kNative:
      return has_attr<std::string>(call, kLibraryAttr) && has_attr<std::string>(call, kNameAttr) &&
             has_attr<std::string>(call, kExpansionAttr);
    case CallKind::kTransfer:
      break;
  }
  return has_attr<int64_t>(call, "transfer") &&
         within(attr<int64_t>(call.attrs, "transfer"), plan.transfers);
}

// Whether a call whose operands fit its kind has types that the device's library takes.
bool has_library_types(const Call& call, DeviceKind device) {
  if (call.kind == CallKind::kGenerated || call.kind >= CallKind::kTransfer) return true;
  const DType first = call.inputs[0].dtype;
  const DType result = call.outputs[0].dtype;
  if (call.kind == CallKind::kCopy) return first == result;
  const DType second = call.inputs[1].dtype;
  const bool is_wide = is_float(result) && !is_half(result);
  const bool on_cuda = device == DeviceKind::kCuda;
  if (call.kind == CallKind::kScatterAdd) {
    return (first == DType::kInt32 || first == DType::kInt64) && is_wide &&
           (second == result || (second == DType::kBFloat16 && result == DType::kFloat32));
  }
  if (first != second) return false;
  if (call.kind != CallKind::kMatMul) {
    return first == result && (on_cuda ? result == DType::kBFloat16 : is_wide);
  }
  return is_half(first) ? on_cuda && widen(result) == DType::kFloat32 : is_wide && first == result;
}

void check_call(const PlanData& plan, const Program& program, size_t c, WorkspaceSizes& sizes) {
  const Call& call = program.calls[c];
  for (const View& view : call.inputs) check_view(program, view, call.name);
  for (const View& view : call.outputs) check_view(program, view, call.name);
  for (int argument : call.arguments)
    require(within(argument, plan.arguments), "a launch argument does not exist", call.name);
  require(fits_its_kind(plan, call), "its operands do not fit its kind", call.name);
  require(has_library_types(call, plan.device), "its types do not fit its kind", call.name);
  if (call.kind == CallKind::kGenerated) {
    check_body(call);
    require(sizes.of(call) <= call.workspace_bytes, "its workspace is too small", call.name);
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
  for (const Argument& argument : plan.arguments) check_factor(plan, argument.block);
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
