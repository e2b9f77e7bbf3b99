#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "parallel/layout/factors.h"
#include "parallel/layout/reshard.h"
#include "parallel/layout/route.h"
#include "parallel/verify/check.h"

namespace shardwright::internal {
namespace {

// A transfer's number and its micro-batch.
using Started = std::pair<int64_t, int>;

std::string describe_started(const PlanData& plan, Started started) {
  const Transfer& transfer = plan.transfers[started.first];
  return fmt::format("the {} for \"{}\" in micro-batch {}", describe(transfer.kind), transfer.name,
                     started.second);
}

// The kind and the group must be those that the two layouts call for.
void check_meaning(const Transfer& transfer) {
  bool sound = false;
  if (transfer.from_stage != transfer.to_stage) {
    sound = transfer.from.partial == transfer.to.partial &&
            transfer.group == exchange_group(transfer.from, transfer.to);
  } else {
    // A reduce-scatter may leave a sum over other axes, or over micro-batches, for later.
    TensorLayout from = transfer.from;
    TensorLayout to = transfer.to;
    const std::optional<AxisList> reduced = subtract(from.partial, to.partial);
    if (transfer.kind == TransferKind::kReduceScatter && reduced &&
        !has_micro_batch_axis(*reduced) && (to.partial.empty() || to.combiner == from.combiner)) {
      from.partial = *reduced;
      to = {.dims = to.dims};
    }
    const std::vector<Move> moves = reshard(from, to);
    sound = moves.size() == 1 && moves[0].kind == transfer.kind && moves[0].group == transfer.group;
  }
  if (!sound) {
    refuse_plan(fmt::format("the {} for \"{}\" does not lead from {} to {}",
                            describe(transfer.kind), transfer.name, describe(transfer.from),
                            describe(transfer.to)));
  }
}

void check_operands(const Transfer& transfer, const std::vector<View>& views, bool expected,
                    const TensorLayout& layout, int rank, Holder holder) {
  const TensorType wanted{transfer.dtype, local_shape(layout, holder)};
  const int64_t count = element_count(wanted.shape);
  if (views.size() == static_cast<size_t>(expected) &&
      (!expected ||
       (views[0].dtype == wanted.dtype && element_count(views[0].shape) == count &&
        (count == 0 || reach(views[0]) == (views[0].offset + count) * size_of(wanted.dtype))))) {
    return;
  }
  refuse_plan(
      fmt::format("ranks disagree on the {} for \"{}\": rank {} has {} where the others expect {}",
                  describe(transfer.kind), transfer.name, rank,
                  views.empty() ? "nothing" : describe({views[0].dtype, views[0].shape}),
                  expected ? describe(wanted) : "nothing"));
}

// Nothing comes between the starts of a bucket, which are all of one collective over one group.
void check_buckets(const PlanData& plan, const Program& program) {
  for (const Task& task : program.tasks) {
    const auto started = [&](size_t i) -> const Transfer* {
      if (i == task.instructions.size() || task.instructions[i].kind != Instruction::Kind::kStart)
        return nullptr;
      return &transfer_of(plan, program.calls[task.instructions[i].call]);
    };
    for (size_t i = 0; i < task.instructions.size(); ++i) {
      const Transfer* transfer = started(i);
      if (transfer == nullptr || !transfer->joins_next) continue;
      const Transfer* next = started(i + 1);
      if (next == nullptr || !is_named(next->kind) || next->kind != transfer->kind ||
          next->group != transfer->group) {
        refuse_plan(fmt::format("the bucket of the {} for \"{}\" has no end",
                                describe(transfer->kind), transfer->name));
      }
    }
  }
}

// The transfers that a rank starts, in order, once its operands and waits are known to be right.
std::vector<Started> checked_starts(const PlanData& plan, int rank) {
  const Program& program = plan.program_of(rank);
  check_buckets(plan, program);
  const int stage = rank / plan.stage_ranks;
  std::vector<Started> starts;
  std::set<std::pair<int, int>> running;
  for (const Entry& entry : program.order) {
    for (const Instruction& instruction : program.tasks[entry.task].instructions) {
      if (instruction.kind == Instruction::Kind::kLaunch) continue;
      const Call& call = program.calls[instruction.call];
      const Started started = {attr<int64_t>(call.attrs, "transfer"), entry.micro_batch};
      const bool waits = instruction.kind == Instruction::Kind::kWait;
      if (waits ? running.erase({instruction.call, entry.micro_batch}) == 0
                : !running.emplace(instruction.call, entry.micro_batch).second) {
        refuse_plan(fmt::format("rank {}'s starts and waits for {} do not pair up", rank,
                                describe_started(plan, started)));
      }
      if (waits) continue;
      const Transfer& transfer = transfer_of(plan, call);
      if (stage != transfer.from_stage && stage != transfer.to_stage) {
        refuse_plan(
            fmt::format("rank {} has no part in {}", rank, describe_started(plan, started)));
      }
      const Holder holder{rank % plan.stage_ranks, entry.micro_batch};
      check_operands(transfer, call.inputs, stage == transfer.from_stage, transfer.from, rank,
                     holder);
      check_operands(transfer, call.outputs, stage == transfer.to_stage, transfer.to, rank, holder);
      starts.push_back(started);
    }
  }
  if (!running.empty())
    refuse_plan(fmt::format("rank {} starts a transfer that it never waits for", rank));
  return starts;
}

// Each rank of a stage must start the same transfers; one rank speaks for each program.
std::vector<Started> starts_of_stage(const PlanData& plan, int stage) {
  const int first = stage * plan.stage_ranks;
  const std::vector<Started> starts = checked_starts(plan, first);
  std::set<const Program*> seen = {&plan.program_of(first)};
  for (int rank = first + 1; rank < first + plan.stage_ranks; ++rank) {
    if (seen.insert(&plan.program_of(rank)).second && checked_starts(plan, rank) != starts) {
      refuse_plan(
          fmt::format("ranks {} and {} disagree on the order of their transfers", first, rank));
    }
  }
  return starts;
}

}  // namespace

// A rank's transfers run one at a time, and one between stages only once it is next on both.
void check_transfers(const PlanData& plan) {
  for (const Transfer& transfer : plan.transfers) check_meaning(transfer);
  const auto stages = static_cast<int>(plan.stages.size());
  std::vector<std::vector<Started>> queues(stages);  // The next is at the back.
  for (int s = 0; s < stages; ++s) {
    queues[s] = starts_of_stage(plan, s);
    std::reverse(queues[s].begin(), queues[s].end());
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int s = 0; s < stages; ++s) {
      while (!queues[s].empty()) {
        const Transfer& transfer = plan.transfers[queues[s].back().first];
        std::vector<Started>& other = queues[transfer.from_stage + transfer.to_stage - s];
        if (other.empty() || other.back() != queues[s].back()) break;
        if (&other != &queues[s]) other.pop_back();
        queues[s].pop_back();
        moved = true;
      }
    }
  }
  std::vector<std::string> stuck;
  for (int s = 0; s < stages; ++s) {
    if (!queues[s].empty())
      stuck.push_back(
          fmt::format("stage {} waits at {}", s, describe_started(plan, queues[s].back())));
  }
  if (!stuck.empty())
    refuse_plan(fmt::format("ranks disagree on the order of transfers, and would deadlock: {}",
                            fmt::join(stuck, "; ")));
}

}  // namespace shardwright::internal
