#include "parallel/plan/plan_data.h"

#include <fmt/format.h>

#include <array>
#include <optional>

#include "core/base/error.h"
#include "kernels/call_cost.h"
#include "parallel/layout/route.h"

namespace shardwright::internal {
namespace {

RankCost cost_of_task(const PlanData& plan, int rank, const Entry& entry) {
  const Program& program = plan.program_of(rank);
  RankCost cost;
  for (const Instruction& instruction : program.tasks[entry.task].instructions) {
    const Call& call = program.calls[instruction.call];
    if (instruction.kind == Instruction::Kind::kLaunch) cost.matrix_flops += matrix_flops(call);
    if (instruction.kind != Instruction::Kind::kStart || call.inputs.empty()) continue;
    const Transfer& transfer = transfer_of(plan, call);
    const bool is_even = plan.stage_of(rank).uneven.empty();
    if (transfer.from.dims == transfer.to.dims || (is_even && is_named(transfer.kind))) {
      cost.bytes_sent += element_count(call.inputs[0].shape) * size_of(transfer.dtype);
      continue;
    }
    const Route route = route_of(transfer, plan.stage_ranks, rank / plan.stage_ranks,
                                 {rank % plan.stage_ranks, entry.micro_batch});
    for (const Stretch& send : route.sends) cost.bytes_sent += send.bytes;
  }
  return cost;
}

std::string describe_program(const Program& program) {
  constexpr std::array kVerbs = {"", "start ", "wait "};
  std::string text = fmt::format("  program {}, arena {} bytes\n", to_string(program.signature),
                                 program.arena_bytes);
  for (size_t t = 0; t < program.tasks.size(); ++t) {
    text += fmt::format("    task {}, {}\n", t, describe(program.tasks[t].phase));
    for (const Instruction& instruction : program.tasks[t].instructions) {
      text += fmt::format("      {}{}\n", kVerbs.at(static_cast<size_t>(instruction.kind)),
                          describe(program.calls[instruction.call]));
    }
  }
  text += "    order (task.micro-batch):";
  for (const Entry& entry : program.order)
    text += fmt::format(" {}.{}", entry.task, entry.micro_batch);
  return text + "\n";
}

}  // namespace

std::vector<int64_t> signature_of(const Stage& stage, int64_t rank, int micro_batches) {
  std::vector<int64_t> signature;
  for (const Factor& factor : stage.uneven) {
    for (int t = 0; t < (has_micro_batch_axis(factor.axes) ? micro_batches : 1); ++t)
      signature.push_back(block_of(factor, {rank, t}).size());
  }
  return signature;
}

const Program& PlanData::program_of(int rank) const {
  const Stage& stage = stage_of(rank);
  const std::vector<int64_t> signature = signature_of(stage, rank % stage_ranks, micro_batches);
  for (const Program& program : stage.programs) {
    if (program.signature == signature) return program;
  }
  throw PlanError(fmt::format("the plan has no program for rank {}", rank));
}

const Transfer& transfer_of(const PlanData& plan, const Call& call) {
  return plan.transfers.at(attr<int64_t>(call.attrs, "transfer"));
}

int64_t offset_of(const Allocation& buffer, int micro_batch) {
  return buffer.offset + micro_batch % buffer.slots * buffer.bytes;
}

RankCost cost_of(const PlanData& plan, int rank) {
  const Program& program = plan.program_of(rank);
  RankCost cost{.arena_bytes = program.arena_bytes};
  // Micro-batches that share a task have the same shapes, so the first stands for them all.
  std::vector<std::optional<RankCost>> of_tasks(program.tasks.size());
  for (const Entry& entry : program.order) {
    std::optional<RankCost>& task = of_tasks[entry.task];
    if (!task) task = cost_of_task(plan, rank, entry);
    cost.matrix_flops += task->matrix_flops;
    cost.bytes_sent += task->bytes_sent;
  }
  return cost;
}

std::string describe(Phase phase) {
  constexpr std::array kNames = {"init", "prologue", "forward", "backward", "epilogue", "update"};
  return kNames.at(static_cast<size_t>(phase));
}

std::string describe(TransferKind kind) {
  constexpr std::array kNames = {"slice",      "all_reduce", "reduce_scatter",
                                 "all_gather", "all_to_all", "send"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe(const PlanData& plan) {
  std::string text =
      fmt::format("{} stage(s) of {} {} rank(s), {} micro-batch(es)\n", plan.stages.size(),
                  plan.stage_ranks, to_string(plan.device), plan.micro_batches);
  for (size_t i = 0; i < plan.transfers.size(); ++i) {
    const Transfer& transfer = plan.transfers[i];
    text += fmt::format("transfer {}: {} {} \"{}\", stage {} {} -> stage {} {}{}\n", i,
                        describe(transfer.phase), describe(transfer.kind), transfer.name,
                        transfer.from_stage, describe(transfer.from), transfer.to_stage,
                        describe(transfer.to), transfer.joins_next ? ", with the next" : "");
  }
  for (size_t s = 0; s < plan.stages.size(); ++s) {
    text += fmt::format("stage {}\n", s);
    for (const Program& program : plan.stages[s].programs) text += describe_program(program);
  }
  return text;
}

}  // namespace shardwright::internal
