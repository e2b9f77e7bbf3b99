#include "parallel/step/programs.h"

#include <algorithm>
#include <future>
#include <set>
#include <unordered_map>

#include "parallel/chunking/row_loop.h"
#include "parallel/layout/factors.h"
#include "parallel/layout/route.h"
#include "parallel/memory/alignment.h"
#include "parallel/memory/in_place.h"
#include "parallel/memory/placement.h"
#include "parallel/optimize/buckets.h"
#include "parallel/optimize/join_matmuls.h"
#include "parallel/spmd/localise.h"

namespace shardwright::internal {
namespace {

// What the programs of one plan share.
struct Context {
  const SpmdGraph& spmd;
  const TaskGraph& tasks;
  const Target& target;
  bool borrows_parameters;
  PlanData& plan;
  ArgumentTable arguments;
  // Each is listed once, though every program and micro-batch finds it again.
  std::vector<SlowNode> slow_nodes;
  std::map<std::string, int64_t> staging;  // Layers repeat their transfers.
  std::set<std::tuple<std::string, std::string, std::string_view>> noted = {};

  void note(SlowNode slow) {
    if (noted.emplace(slow.node, slow.why, slow.fast ? slow.fast->kind.name() : "").second)
      slow_nodes.push_back(std::move(slow));
  }

  int64_t staging_bytes(const Transfer& transfer, int stage) {
    const std::string key = describe(transfer.kind) + to_string(transfer.dtype) +
                            describe(transfer.from) + describe(transfer.to) +
                            (stage == transfer.from_stage ? "<" : "") +
                            (stage == transfer.to_stage ? ">" : "");
    const auto [entry, is_new] = staging.try_emplace(key);
    if (is_new)
      entry->second = most_staging_bytes(transfer, plan.stage_ranks, stage, plan.micro_batches);
    return entry->second;
  }
};

// About one layer's matrix, bias and norm.
constexpr size_t kPacedAtOnce = 4;

class ProgramBuilder {
 public:
  ProgramBuilder(Context& context, int stage, int rank)
      : context_(context), spmd_(context.spmd), stage_(stage), rank_(rank) {}

  Program build(const std::vector<OrderEntry>& slots) {
    const Stage& stage = context_.plan.stages[stage_];
    const int micro_batches = context_.plan.micro_batches;
    program_.signature = signature_of(stage, rank_, micro_batches);
    // Micro-batches whose shards have the same shapes share their tasks.
    std::map<Shape, int> first_alike;
    std::vector<int> stand_in(micro_batches);
    for (int t = 0; t < micro_batches; ++t) {
      Shape sizes;
      for (const Factor& factor : stage.uneven)
        sizes.push_back(block_of(factor, {rank_, t}).size());
      stand_in[t] = first_alike.try_emplace(sizes, t).first->second;
    }
    for (const OrderEntry& slot : slots) {
      if (slot.kind == OrderEntry::Kind::kCompute)
        begin_fusing(slot.schedule_slot, stand_in[slot.micro_batch]);
    }
    for (const OrderEntry& slot : slots)
      program_.order.push_back({task_of(slot, stand_in[slot.micro_batch]), slot.micro_batch});
    for (const SpmdPort& port : spmd_.ports) {
      if (spmd_.values[port.value].stage == stage_)
        program_.port_buffers.push_back(buffer_of(port.value));
    }
    reduce_in_place(context_.plan, program_);
    join_matmuls(context_.plan, stage, context_.target, context_.borrows_parameters, program_);
    align_matmuls(stage, micro_batches, context_.borrows_parameters, context_.target, program_);
    share_buffers(context_.plan, program_);
    place_buffers(context_.plan, stage, program_);
    return std::move(program_);
  }

 private:
  int new_buffer(int64_t bytes, bool per_micro_batch) {
    const int64_t padded = (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
    program_.buffers.push_back(
        {.bytes = padded, .per_micro_batch = per_micro_batch && context_.plan.micro_batches > 1});
    return static_cast<int>(program_.buffers.size()) - 1;
  }

  // The buffer of a stored value, which holds its largest micro-batch.
  int buffer_of(int id) {
    if (spmd_.values[id].storage >= 0) id = spmd_.values[id].storage;
    const auto [entry, is_new] = stored_.try_emplace(id);
    if (!is_new) return entry->second;
    const SpmdValue& value = spmd_.values[id];
    const bool micro_batched = has_micro_batch_axis(sharded_axes(value.layout));
    int64_t most = 0;
    for (int t = 0; t < (micro_batched ? context_.plan.micro_batches : 1); ++t) {
      most = std::max(most, element_count(local_shape(value.layout, {rank_, t})));
    }
    return entry->second = new_buffer(most * size_of(value.dtype),
                                      micro_batched || has_micro_batch_axis(value.layout.partial) ||
                                          value.ready.in_loop());
  }

  int add_call(Call call, ScheduleSlot schedule_slot) {
    if (call.kind == CallKind::kTransfer) {
      call.workspace_bytes = context_.staging_bytes(transfer_of(context_.plan, call), stage_);
    }
    program_.workspaces.push_back(
        call.workspace_bytes > 0 ? new_buffer(call.workspace_bytes, schedule_slot.in_loop()) : -1);
    program_.calls.push_back(std::move(call));
    return static_cast<int>(program_.calls.size()) - 1;
  }

  int task_of(const OrderEntry& slot, int micro_batch) {
    const auto [entry, is_new] = tasks_.try_emplace(
        {slot.kind, slot.schedule_slot, slot.link, micro_batch}, program_.tasks.size());
    if (!is_new) return entry->second;
    Task task{slot.schedule_slot.phase, {}};
    if (slot.kind == OrderEntry::Kind::kCompute) {
      const std::vector<int> calls =
          with_whole_buckets(context_.plan, program_, slot.schedule_slot.phase,
                             compute_calls(slot.schedule_slot, micro_batch));
      task.instructions =
          instructions_of(with_late_sums(with_early_gathers(calls), slot.schedule_slot));
    } else if (slot.kind == OrderEntry::Kind::kStart) {
      for (int n : context_.tasks.links[slot.link].nodes) {
        task.instructions.push_back(
            {Instruction::Kind::kStart,
             add_call(link_call(spmd_.nodes[n], micro_batch), slot.schedule_slot)});
      }
    } else {
      task = program_.tasks[tasks_.at(
          {OrderEntry::Kind::kStart, slot.schedule_slot, slot.link, micro_batch})];
      for (Instruction& instruction : task.instructions)
        instruction.kind = Instruction::Kind::kWait;
    }
    program_.tasks.push_back(std::move(task));
    return entry->second;
  }

  // This stage's end of a transfer between stages.
  Call link_call(const SpmdNode& node, int micro_batch) {
    const Transfer& transfer = spmd_.transfers[node.transfer];
    const bool sends = transfer.from_stage == stage_;
    const int value = sends ? node.node.inputs[0] : node.node.outputs[0];
    Call call{.kind = CallKind::kTransfer, .name = transfer.name, .attrs = node.node.attrs};
    (sends ? call.inputs : call.outputs)
        .push_back(dense_view(
            buffer_of(value),
            {transfer.dtype, local_shape(spmd_.values[value].layout, {rank_, micro_batch})}));
    return call;
  }

  // A large task is fused on a thread of its own.
  void begin_fusing(ScheduleSlot schedule_slot, int micro_batch) {
    constexpr size_t kWorthAThread = 500;
    const auto [entry, is_new] = fusing_.try_emplace({schedule_slot, micro_batch});
    if (!is_new) return;
    LocalTask local =
        localise(spmd_, context_.tasks, context_.tasks.stages[stage_].at(schedule_slot),
                 {rank_, micro_batch}, context_.arguments);
    const auto when =
        local.graph.nodes.size() < kWorthAThread ? std::launch::deferred : std::launch::async;
    entry->second = {std::move(local.shared),
                     std::async(when, expand_and_fuse, std::move(local.graph),
                                std::move(local.outputs), context_.target)};
  }

  std::vector<int> compute_calls(ScheduleSlot schedule_slot, int micro_batch) {
    Fusing& local = fusing_.at({schedule_slot, micro_batch});
    CallList list = expand_row_loops(local.calls.get(), spmd_, {rank_, micro_batch},
                                     context_.arguments, context_.target);
    for (SlowNode& slow : list.slow_nodes) context_.note(std::move(slow));
    std::vector<int> buffers(list.buffers.size(), -1);
    for (const auto& [id, value] : local.shared) buffers[id] = buffer_of(value);
    std::vector<int> calls;
    for (Call& call : list.calls) {
      for (auto* views : {&call.inputs, &call.outputs}) {
        for (View& view : *views) {
          int& buffer = buffers[view.buffer];
          if (buffer < 0)
            buffer = new_buffer(list.buffers[view.buffer].bytes(), schedule_slot.in_loop());
          view.buffer = buffer;
        }
      }
      calls.push_back(add_call(std::move(call), schedule_slot));
    }
    return calls;
  }

  bool has_pace(int id, Pace pace) const {
    const Call& call = program_.calls[id];
    if (call.kind != CallKind::kTransfer) return false;
    const auto found = spmd_.paced.find(static_cast<int>(attr<int64_t>(call.attrs, "transfer")));
    return found != spmd_.paced.end() && found->second == pace;
  }

  // Each gather takes the place of one a few before it. That depends on the transfers alone, so
  // every program of a stage keeps one order. What they read was ready before the task.
  std::vector<int> with_early_gathers(const std::vector<int>& calls) const {
    const auto is_gather = [&](int id) {
      return has_pace(id, Pace::kGather) || has_pace(id, Pace::kRegather);
    };
    const auto lead_of = [&](int id) { return has_pace(id, Pace::kGather) ? kPacedAtOnce - 1 : 1; };
    std::vector<int> gathers;
    std::ranges::copy_if(calls, std::back_inserter(gathers), is_gather);
    std::vector<int> ordered;
    size_t turn = 0;
    size_t started = 0;
    for (int id : calls) {
      if (!is_gather(id)) {
        ordered.push_back(id);
        continue;
      }
      for (; started < gathers.size() && started <= turn + lead_of(gathers[started]); ++started)
        ordered.push_back(gathers[started]);
      ++turn;
    }
    return ordered;
  }

  // A scattered gradient is added to its sum over micro-batches only a few scatters later, so that
  // the scatter runs beside the backward pass. Nothing in the loop reads those sums.
  std::vector<int> with_late_sums(const std::vector<int>& calls, ScheduleSlot schedule_slot) const {
    if (context_.plan.micro_batches == 1 || !schedule_slot.in_loop()) return calls;
    std::vector<int> ordered;
    std::map<int, size_t> scatters;  // Their numbers, by the buffer of their result.
    std::multimap<size_t, int> held;
    const auto release = [&](size_t before) {
      for (; !held.empty() && held.begin()->first < before; held.erase(held.begin()))
        ordered.push_back(held.begin()->second);
    };
    const auto is_sum = [&](const View& view) {
      return !program_.buffers[view.buffer].per_micro_batch;
    };
    for (int id : calls) {
      const Call& call = program_.calls[id];
      const auto reads = std::ranges::find_if(
          call.inputs, [&](const View& view) { return scatters.contains(view.buffer); });
      if (reads != call.inputs.end() && call.kind == CallKind::kGenerated &&
          std::ranges::all_of(call.outputs, is_sum)) {
        held.emplace(scatters[reads->buffer], id);
        continue;
      }
      if (has_pace(id, Pace::kScatter)) {
        if (scatters.size() >= kPacedAtOnce) release(scatters.size() - kPacedAtOnce + 1);
        scatters.emplace(call.outputs[0].buffer, scatters.size());
      }
      ordered.push_back(id);
    }
    release(scatters.size());
    return ordered;
  }

  // A transfer runs beside the calls that follow it, up to the first that reads its result.
  std::vector<Instruction> instructions_of(const std::vector<int>& calls) const {
    std::vector<Instruction> instructions;
    std::map<int, int> running;  // By the buffer of its result.
    const auto wait_for = [&](int buffer) {
      if (const auto found = running.extract(buffer))
        instructions.push_back({Instruction::Kind::kWait, found.mapped()});
    };
    std::vector<int> scattered;  // Buffers.
    size_t ready = 0;            // How many of the calls have their inputs.
    for (size_t i = 0; i < calls.size(); ++i) {
      const int id = calls[i];
      const Call& call = program_.calls[id];
      // No wait may come within a bucket.
      for (; ready <= i || joins_next(context_.plan, program_.calls[calls[ready - 1]]); ++ready) {
        for (const View& input : program_.calls[calls[ready]].inputs) wait_for(input.buffer);
      }
      if (has_pace(id, Pace::kScatter)) {
        if (scattered.size() >= kPacedAtOnce) wait_for(scattered[scattered.size() - kPacedAtOnce]);
        scattered.push_back(call.outputs[0].buffer);
      }
      const bool is_transfer = call.kind == CallKind::kTransfer;
      instructions.push_back(
          {is_transfer ? Instruction::Kind::kStart : Instruction::Kind::kLaunch, id});
      if (is_transfer) running[call.outputs[0].buffer] = id;
    }
    for (const auto& [buffer, id] : running) instructions.push_back({Instruction::Kind::kWait, id});
    return instructions;
  }

  struct Fusing {
    std::map<int, int> shared;
    std::future<CallList> calls;
  };

  Context& context_;
  const SpmdGraph& spmd_;
  int stage_;
  int rank_;
  Program program_;
  std::unordered_map<int, int> stored_;
  std::map<std::pair<ScheduleSlot, int>, Fusing> fusing_;
  std::map<std::tuple<OrderEntry::Kind, ScheduleSlot, int, int>, int> tasks_;
};

void note_uneven(const std::vector<DimLayout>& dims, Stage& stage) {
  for (const DimLayout& dim : dims) {
    for (const Factor& factor : dim) {
      if (!is_even(factor) &&
          std::find(stage.uneven.begin(), stage.uneven.end(), factor) == stage.uneven.end()) {
        stage.uneven.push_back(factor);
      }
    }
  }
}

}  // namespace

Programs build_programs(const TaskedGraph& graph, const PipelineOrder& order, const Target& target,
                        int stage_ranks, int micro_batches, bool borrows_parameters) {
  const auto& [spmd, tasks] = graph;
  PlanData plan{
      .device = target.device, .stage_ranks = stage_ranks, .micro_batches = micro_batches};
  plan.transfers = spmd.transfers;
  plan.stages.resize(order.size());
  for (const SpmdValue& value : spmd.values)
    note_uneven(value.layout.dims, plan.stages[value.stage]);
  for (const SpmdNode& node : spmd.nodes) {
    Stage& stage = plan.stages[node.node.origin.stage];
    note_uneven(node.sharding, stage);
    if (!node.loop) continue;
    for (const SpmdValue& value : node.loop->body.values) note_uneven(value.layout.dims, stage);
    for (const SpmdNode& member : node.loop->body.nodes) note_uneven(member.sharding, stage);
  }
  for (const SpmdPort& port : spmd.ports) {
    const SpmdValue& value = spmd.values[port.value];
    plan.stages[value.stage].ports.push_back({port.kind, port.name, value.dtype, value.layout});
  }

  Context context{spmd, tasks, target, borrows_parameters, plan, ArgumentTable(spmd.arguments),
                  {},   {}};
  for (int s = 0; s < std::ssize(plan.stages); ++s) {
    std::set<Shape> signatures;
    for (int rank = 0; rank < plan.stage_ranks; ++rank) {
      if (!signatures.insert(signature_of(plan.stages[s], rank, plan.micro_batches)).second)
        continue;
      Program program = ProgramBuilder(context, s, rank).build(order[s]);
      plan.stages[s].programs.push_back(std::move(program));
    }
  }
  plan.arguments = context.arguments.arguments();
  return {std::move(plan), std::move(context.slow_nodes)};
}

}  // namespace shardwright::internal
