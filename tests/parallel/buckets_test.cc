// A GPU's collectives of gradients and weights go in buckets.
#include <fmt/format.h>

#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::Instruction;
using internal::PlanData;

// Twelve layers, each of a 4 MiB matrix and a bias.
PlanData planned(PlanOptions options) {
  const Graph graph;
  Tensor x = graph.input("x", {64, 1024});
  for (int layer = 0; layer < 12; ++layer) {
    x = ops::tanh(
        ops::matmul(x, graph.parameter(fmt::format("w{}", layer), {1024, 1024}, init::zeros())) +
        graph.parameter(fmt::format("b{}", layer), {1024}, init::zeros()));
  }
  options.optimizer = optim::SGD{};
  options.devices = 4;
  options.device = DeviceKind::kCuda;
  return *internal::PlanAccess::get(plan(ops::square(x).mean(), options)).data;
}

struct Bucket {
  int members = 0;
  int64_t bytes = 0;
  int matmuls_before = 0;
};

// Those of a KiB or more.
std::vector<Bucket> buckets_of(const PlanData& plan, internal::TransferKind kind) {
  const internal::Program& program = plan.program_of(0);
  std::vector<Bucket> buckets;
  Bucket open;
  for (const internal::Task& task : program.tasks) {
    for (const Instruction& instruction : task.instructions) {
      const internal::Call& call = program.calls[instruction.call];
      open.matmuls_before += call.kind == internal::CallKind::kMatMul ? 1 : 0;
      if (instruction.kind != Instruction::Kind::kStart || transfer_of(plan, call).kind != kind)
        continue;
      ++open.members;
      open.bytes += std::max(reach(call.inputs[0]), reach(call.outputs[0]));
      if (transfer_of(plan, call).joins_next) continue;
      if (open.bytes >= 1024) buckets.push_back(open);
      open = {.matmuls_before = open.matmuls_before};
    }
  }
  return buckets;
}

TEST(Buckets, FillTo25MiBAndStartBesideTheBackwardPass) {
  const std::vector<Bucket> buckets = buckets_of(planned({}), internal::TransferKind::kAllReduce);
  ASSERT_EQ(buckets.size(), 2);
  EXPECT_EQ(buckets[0].members + buckets[1].members, 24);
  EXPECT_EQ(buckets[0].bytes >> 20, 28);
  // Twelve products forward, and two for each of seven layers backward, of 35 in all.
  EXPECT_NEAR(buckets[0].matmuls_before, 26, 1);
}

TEST(Buckets, HoldTheSumsOverMicroBatchesAndZeROsCollectivesToo) {
  using Kind = internal::TransferKind;
  EXPECT_EQ(buckets_of(planned({.num_micro_batches = 2}), Kind::kAllReduce).size(), 2);
  const PlanData sharded = planned({.num_micro_batches = 2, .zero = 1});
  EXPECT_EQ(buckets_of(sharded, Kind::kReduceScatter).size(), 2);
  EXPECT_EQ(buckets_of(sharded, Kind::kAllGather).size(), 2);
}

TEST(Buckets, OneWithNoEndIsRefused) {
  PlanData plan = planned({});
  for (internal::Transfer& transfer : plan.transfers) transfer.joins_next = true;
  EXPECT_THAT([&] { check_plan(plan); },
              ::testing::ThrowsMessage<PlanError>(::testing::HasSubstr("has no end")));
}

}  // namespace
}  // namespace shardwright::testing
