#include "parallel/plan/plan_proto.h"

#include <climits>
#include <cstring>

#include "kernels/library_call.h"
#include "parallel/plan/plan_proto_enums.h"

namespace shardwright::internal {
namespace {

constexpr std::string_view kFormat = "shardwright-plan";

// Members of a class see each other in any order, so the overloads below need no declarations.
// Each `store` unpacks its struct whole: a new field does not compile until it is stored too.
struct Codec {
  template <typename List, typename Message>
  static void store(const List& values, Messages<Message>* to) {
    for (const auto& value : values) store(value, to->Add());
  }
  template <typename Value, typename List = std::vector<Value>, typename Message>
  static List load_all(const Messages<Message>& from) {
    List values;
    values.reserve(from.size());
    for (const Message& message : from) values.push_back(load(message));
    return values;
  }

  static void store(const Store& write, proto::Store* to) {
    const auto& [at, value] = write;
    store_numbers(at, to->mutable_at());
    to->set_value(value);
  }
  static Store load(const proto::Store& from) {
    return {TermList(from.at().begin(), from.at().end()), from.value()};
  }

  static void store(const View& view, proto::View* to) {
    const auto& [buffer, dtype, offset, shape, strides] = view;
    to->set_buffer(buffer);
    to->set_dtype(kStoredDTypes.store(dtype));
    to->set_offset(offset);
    store_numbers(shape, to->mutable_shape());
    store_numbers(strides, to->mutable_strides());
  }
  static View load(const proto::View& from) {
    return {from.buffer(), kStoredDTypes.load(from.dtype()), from.offset(),
            load_numbers(from.shape()), load_numbers(from.strides())};
  }

  static void store(const Call& call, proto::Call* to) {
    const auto& [kind, name, attrs, inputs, outputs, body, arguments, workspace_bytes, nests] =
        call;
    const auto& [extents, terms, stores] = body;
    to->set_kind(describe(kind));
    to->set_name(name);
    store_attrs(attrs, to->mutable_attrs());
    store(inputs, to->mutable_inputs());
    store(outputs, to->mutable_outputs());
    store_numbers(extents, to->mutable_extents());
    store_terms(terms, to->mutable_terms());
    store(stores, to->mutable_stores());
    store_numbers(arguments, to->mutable_arguments());
    to->set_workspace_bytes(workspace_bytes);
  }
  static Call load(const proto::Call& from) {
    return {
        call_kind_named(from.kind()),
        from.name(),
        load_attrs(from.attrs()),
        load_all<View>(from.inputs()),
        load_all<View>(from.outputs()),
        {load_numbers(from.extents()), load_terms(from.terms()), load_all<Store>(from.stores())},
        load_numbers(from.arguments()),
        from.workspace_bytes()};
  }

  static void store(const Axis& axis, proto::Axis* to) {
    const auto& [size, stride] = axis;
    to->set_size(size);
    to->set_stride(stride);
  }
  static Axis load(const proto::Axis& from) { return {from.size(), from.stride()}; }

  static void store(const Factor& factor, proto::Factor* to) {
    const auto& [size, axes] = factor;
    to->set_size(size);
    store(axes, to->mutable_axes());
  }
  static Factor load(const proto::Factor& from) {
    return {from.size(), load_all<Axis, AxisList>(from.axes())};
  }

  static void store(const DimLayout& dim, proto::TensorLayout::Dim* to) {
    store(dim, to->mutable_factors());
  }
  static DimLayout load(const proto::TensorLayout::Dim& from) {
    return load_all<Factor, DimLayout>(from.factors());
  }

  static void store(const TensorLayout& layout, proto::TensorLayout* to) {
    const auto& [dims, partial, combiner] = layout;
    store(dims, to->mutable_dims());
    store(partial, to->mutable_partial());
    to->set_combiner(kStoredCombiners.store(combiner));
  }
  static TensorLayout load(const proto::TensorLayout& from) {
    return {load_all<DimLayout>(from.dims()), load_all<Axis, AxisList>(from.partial()),
            kStoredCombiners.load(from.combiner())};
  }

  static void store(const Transfer& transfer, proto::Transfer* to) {
    const auto& [kind, name, phase, dtype, source, target, from_stage, to_stage, group,
                 joins_next] = transfer;
    to->set_kind(kStoredTransfers.store(kind));
    to->set_name(name);
    to->set_phase(kStoredPhases.store(phase));
    to->set_dtype(kStoredDTypes.store(dtype));
    store(source, to->mutable_from());
    store(target, to->mutable_to());
    to->set_from_stage(from_stage);
    to->set_to_stage(to_stage);
    store(group, to->mutable_group());
    to->set_joins_next(joins_next);
  }
  static Transfer load(const proto::Transfer& from) {
    return {kStoredTransfers.load(from.kind()),
            from.name(),
            kStoredPhases.load(from.phase()),
            kStoredDTypes.load(from.dtype()),
            load(from.from()),
            load(from.to()),
            from.from_stage(),
            from.to_stage(),
            load_all<Axis, AxisList>(from.group()),
            from.joins_next()};
  }

  static void store(const Argument& argument, proto::Argument* to) {
    const auto& [constant, block, scale] = argument;
    to->set_constant(constant);
    to->set_scale(scale);
    store(block, to->mutable_block());
  }
  static Argument load(const proto::Argument& from) {
    return {from.constant(), load(from.block()), from.scale()};
  }

  static void store(const Instruction& instruction, proto::Instruction* to) {
    const auto& [kind, call] = instruction;
    to->set_kind(kStoredInstructions.store(kind));
    to->set_call(call);
  }
  static Instruction load(const proto::Instruction& from) {
    return {kStoredInstructions.load(from.kind()), from.call()};
  }

  static void store(const Task& task, proto::Task* to) {
    const auto& [phase, instructions] = task;
    to->set_phase(kStoredPhases.store(phase));
    store(instructions, to->mutable_instructions());
  }
  static Task load(const proto::Task& from) {
    return {kStoredPhases.load(from.phase()), load_all<Instruction>(from.instructions())};
  }

  static void store(const Entry& entry, proto::Entry* to) {
    const auto& [task, micro_batch] = entry;
    to->set_task(task);
    to->set_micro_batch(micro_batch);
  }
  static Entry load(const proto::Entry& from) { return {from.task(), from.micro_batch()}; }

  static void store(const Allocation& allocation, proto::Allocation* to) {
    const auto& [offset, bytes, slots, per_micro_batch] = allocation;
    to->set_offset(offset);
    to->set_bytes(bytes);
    to->set_slots(slots);
    to->set_per_micro_batch(per_micro_batch);
  }
  static Allocation load(const proto::Allocation& from) {
    return {from.offset(), from.bytes(), from.slots(), from.per_micro_batch()};
  }

  static void store(const Port& port, proto::Port* to) {
    const auto& [kind, name, dtype, layout] = port;
    to->set_kind(kStoredPorts.store(kind));
    to->set_name(name);
    to->set_dtype(kStoredDTypes.store(dtype));
    store(layout, to->mutable_layout());
  }
  static Port load(const proto::Port& from) {
    return {kStoredPorts.load(from.kind()), from.name(), kStoredDTypes.load(from.dtype()),
            load(from.layout())};
  }

  static void store(const Placement& placement, proto::Placement* to) {
    const auto& [offset, width, pitch] = placement;
    to->set_offset(offset);
    to->set_width(width);
    to->set_pitch(pitch);
  }
  static Placement load(const proto::Placement& from) {
    return {from.offset(), from.width(), from.pitch()};
  }

  static void store(const Program& program, proto::Program* to) {
    const auto& [signature, calls, workspaces, tasks, order, buffers, port_buffers, arena_bytes,
                 port_placements] = program;
    store_numbers(signature, to->mutable_signature());
    store(calls, to->mutable_calls());
    store_numbers(workspaces, to->mutable_workspaces());
    store(tasks, to->mutable_tasks());
    store(order, to->mutable_order());
    store(buffers, to->mutable_buffers());
    store_numbers(port_buffers, to->mutable_port_buffers());
    to->set_arena_bytes(arena_bytes);
    store(port_placements, to->mutable_port_placements());
  }
  static Program load(const proto::Program& from) {
    return {load_numbers(from.signature()),
            load_all<Call>(from.calls()),
            load_numbers(from.workspaces()),
            load_all<Task>(from.tasks()),
            load_all<Entry>(from.order()),
            load_all<Allocation>(from.buffers()),
            load_numbers(from.port_buffers()),
            from.arena_bytes(),
            load_all<Placement>(from.port_placements())};
  }

  static void store(const Stage& stage, proto::Stage* to) {
    const auto& [ports, uneven, programs] = stage;
    store(ports, to->mutable_ports());
    store(uneven, to->mutable_uneven());
    store(programs, to->mutable_programs());
  }
  static Stage load(const proto::Stage& from) {
    return {load_all<Port>(from.ports()), load_all<Factor>(from.uneven()),
            load_all<Program>(from.programs())};
  }

  static void store(const PlanData& plan, proto::Plan* to) {
    const auto& [device, stage_ranks, micro_batches, arguments, transfers, stages] = plan;
    to->set_device(kStoredDevices.store(device));
    to->set_stage_ranks(stage_ranks);
    to->set_micro_batches(micro_batches);
    store(arguments, to->mutable_arguments());
    store(transfers, to->mutable_transfers());
    store(stages, to->mutable_stages());
  }
  static PlanData load(const proto::Plan& from) {
    return {kStoredDevices.load(from.device()),
            from.stage_ranks(),
            from.micro_batches(),
            load_all<Argument>(from.arguments()),
            load_all<Transfer>(from.transfers()),
            load_all<Stage>(from.stages())};
  }
};

// What every version begins with.
std::string magic() {
  proto::FormatHeader header;
  header.set_format(std::string(kFormat));
  return header.SerializeAsString();
}

// Of all but the last eight bytes, which hold it.
uint64_t hash_of(std::string_view bytes) {
  return stored_hash(bytes.substr(0, bytes.size() - sizeof(uint64_t)));
}

bool parse(std::string_view bytes, google::protobuf::MessageLite& message) {
  return bytes.size() <= INT_MAX &&
         message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

}  // namespace

std::string serialize_plan(const PlanData& plan) {
  proto::StoredPlan stored;
  stored.set_format(std::string(kFormat));
  stored.set_version(kPlanFormatVersion);
  Codec::store(plan, stored.mutable_plan());
  stored.set_hash(0);
  if (const size_t size = stored.ByteSizeLong(); size > INT_MAX) {
    throw PlanError(fmt::format("the plan takes {} bytes, and the limit is 2 GiB", size));
  }
  std::string bytes = stored.SerializeAsString();
  const uint64_t hash = hash_of(bytes);
  std::memcpy(bytes.data() + bytes.size() - sizeof hash, &hash, sizeof hash);
  return bytes;
}

PlanData parse_plan(std::string_view bytes) {
  if (!bytes.starts_with(magic())) throw PlanError("the data is not a Shardwright plan");
  proto::FormatHeader header;
  if (parse(bytes, header) && header.version() != kPlanFormatVersion) {
    throw PlanError(
        fmt::format("the plan has format version {}, and this Shardwright reads only {}. Give "
                    "every host the same release.",
                    header.version(), kPlanFormatVersion));
  }
  proto::StoredPlan stored;
  if (!parse(bytes, stored) || !stored.has_hash() || stored.hash() != hash_of(bytes)) {
    throw PlanError("the plan is truncated or damaged");
  }
  try {
    return Codec::load(stored.plan());
  } catch (const ValueError& error) {
    throw PlanError(fmt::format("the plan cannot be read: {}", error.what()));
  }
}

}  // namespace shardwright::internal
