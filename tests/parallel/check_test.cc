// The plan check refuses a sound plan once any one thing in it is changed.
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::Call;
using internal::CallKind;
using internal::Instruction;
using internal::PlanData;
using internal::Program;

// Two stages of two ranks, whose uneven shards give each stage two programs.
PlanData sound_plan() {
  const Graph graph;
  const Tensor x = graph.input("x", {8, 5});
  const Tensor up = ops::MatMul()
                        .shard({{1, 2}, {2, 1}})
                        .set_stage(0)(x, graph.parameter("w1", {5, 5}, init::ones()));
  const Tensor down = ops::MatMul()
                          .shard({{1, 2}, {2, 1}})
                          .set_stage(1)(ops::tanh(up), graph.parameter("w2", {5, 3}, init::ones()));
  const Plan spread = plan(ops::square(down).mean(),
                           {.optimizer = optim::SGD{}, .devices = 4, .num_micro_batches = 4});
  return *internal::PlanAccess::get(spread).data;
}

Call& first_call(Program& program, CallKind kind) {
  return *std::find_if(program.calls.begin(), program.calls.end(), [kind](const Call& call) {
    return call.kind == kind && !call.inputs.empty() && !call.inputs[0].shape.empty();
  });
}

template <typename Change>
auto checking(const Change& change) {
  return [change] {
    PlanData data = sound_plan();
    change(data);
    check_plan(data);
  };
}

// The places in a program's order of the tasks that start a transfer between stages.
std::vector<size_t> link_starts(const Program& program) {
  std::vector<size_t> places;
  for (size_t e = 0; e < program.order.size(); ++e) {
    const std::vector<Instruction>& instructions =
        program.tasks[program.order[e].task].instructions;
    if (!instructions.empty() && instructions.back().kind == Instruction::Kind::kStart)
      places.push_back(e);
  }
  return places;
}

TEST(Check, PassesTheUnchangedPlan) {
  const PlanData data = sound_plan();
  EXPECT_NO_THROW(check_plan(data));
  EXPECT_EQ(data.stages[0].programs.size(), 2);
}

TEST(Check, RefusesRanksThatDisagreeOnACountOrAType) {
  EXPECT_THAT(checking([](PlanData& data) {
                --first_call(data.stages[0].programs[1], CallKind::kTransfer).inputs[0].shape[0];
              }),
              refuses<PlanError>("ranks disagree", "rank 1"));
  EXPECT_THAT(checking([](PlanData& data) {
                first_call(data.stages[0].programs[1], CallKind::kTransfer).inputs[0].dtype =
                    DType::kInt32;
              }),
              refuses<PlanError>("ranks disagree", "int32"));
}

TEST(Check, RefusesATransferOfTheWrongKindOrGroup) {
  const auto reduction = [](PlanData& data) -> internal::Transfer& {
    return *std::find_if(data.transfers.begin(), data.transfers.end(),
                         [](const internal::Transfer& each) {
                           return each.kind == internal::TransferKind::kAllReduce;
                         });
  };
  EXPECT_THAT(
      checking([&](PlanData& data) { reduction(data).kind = internal::TransferKind::kAllGather; }),
      refuses<PlanError>("does not lead from"));
  EXPECT_THAT(checking([&](PlanData& data) { reduction(data).group.clear(); }),
              refuses<PlanError>("does not lead from"));
}

TEST(Check, RefusesAnotherOrder) {
  const auto start_second_first = [](Program& program) {
    const std::vector<size_t> places = link_starts(program);
    const auto at = [&](size_t place) {
      return program.order.begin() + static_cast<int64_t>(place);
    };
    std::rotate(at(places[0]), at(places[1]), at(places[1] + 1));
  };
  EXPECT_THAT(checking([&](PlanData& data) { start_second_first(data.stages[1].programs[1]); }),
              refuses<PlanError>("ranks 2 and 3 disagree on the order"));
  EXPECT_THAT(checking([&](PlanData& data) {
                std::for_each(data.stages[1].programs.begin(), data.stages[1].programs.end(),
                              start_second_first);
              }),
              refuses<PlanError>("would deadlock", "stage 0 waits at the send"));
}

TEST(Check, RefusesBufferRaces) {
  EXPECT_THAT(checking([](PlanData& data) {
                for (internal::Allocation& buffer : data.stages[0].programs[0].buffers)
                  buffer.slots = 1;
              }),
              refuses<PlanError>("buffer race"));
  EXPECT_THAT(checking([](PlanData& data) {
                Program& program = data.stages[0].programs[0];
                const Call& product = first_call(program, CallKind::kMatMul);
                program.buffers[product.outputs[0].buffer].offset =
                    program.buffers[product.inputs[1].buffer].offset;
              }),
              refuses<PlanError>("buffer race", "overwritten"));
  // A wait moved to after the call that reads its result.
  EXPECT_THAT(checking([](PlanData& data) {
                for (internal::Task& task : data.stages[0].programs[0].tasks) {
                  std::stable_partition(task.instructions.begin(), task.instructions.end(),
                                        [](const Instruction& each) {
                                          return each.kind != Instruction::Kind::kWait;
                                        });
                }
              }),
              refuses<PlanError>("still being received"));
}

TEST(Check, RefusesLessWorkspaceThanAKernelWrites) {
  const Graph graph;
  const Tensor x = graph.input("x", {1 << 20});
  const Tensor loss = (x * graph.parameter("w", {1 << 20}, init::ones())).sum();
  PlanData data = *internal::PlanAccess::get(plan(loss, {.optimizer = optim::SGD{}})).data;
  EXPECT_NO_THROW(check_plan(data));
  for (Call& call : data.stages[0].programs[0].calls) call.workspace_bytes /= 2;
  EXPECT_THAT([&] { check_plan(data); }, refuses<PlanError>("workspace is too small"));
}

TEST(Check, RefusesNumbersThatNameNothing) {
  const auto program = [](PlanData& data) -> Program& { return data.stages[0].programs[0]; };
  EXPECT_THAT(checking([&](PlanData& data) { program(data).order[1].task = 999; }),
              refuses<PlanError>("does not exist"));
  EXPECT_THAT(checking([&](PlanData& data) { program(data).arena_bytes /= 2; }),
              refuses<PlanError>("outside the arena"));
  EXPECT_THAT(checking([&](PlanData& data) { program(data).calls[0].outputs[0].offset = 1 << 20; }),
              refuses<PlanError>("past its buffer"));
  EXPECT_THAT(checking([&](PlanData& data) {
                first_call(program(data), CallKind::kGenerated).body.terms.back().args = {999};
              }),
              refuses<PlanError>("malformed"));
  EXPECT_THAT(checking([](PlanData& data) { data.stages[0].programs.pop_back(); }),
              refuses<PlanError>("no program for rank 1"));
  EXPECT_THAT(checking([](PlanData& data) { data.stage_ranks = 3; }),
              refuses<PlanError>("an axis does not fit"));
}

}  // namespace
}  // namespace shardwright::testing
