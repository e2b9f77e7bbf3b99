// What a rank does for a GPU: shared recordings, data to time kernels on, and separate buffers.
#include <deque>

#include "comm/transports.h"
#include "parallel/plan/stretches.h"
#include "parallel/step/evaluation_plan.h"
#include "tests/arrays.h"
#include "tests/kernels/scoped_variable.h"
#include "tests/parallel/plan_access.h"
#include "tests/parallel/random_graph.h"
#include "tests/parallel/watched_device.h"

namespace shardwright::testing {
namespace {

using internal::PortKind;
using internal::WatchedDevice;
using Logs = std::deque<WatchedDevice::Log>;

constexpr const char* kSeparate = "SHARDWRIGHT_SEPARATE_BUFFERS";

// Each rank's log begins as a copy of `first`.
internal::DeviceFactory watched(Logs& logs, const WatchedDevice::Log& first = {}) {
  return [&logs, first] { return std::make_unique<WatchedDevice>(logs.emplace_back(first)); };
}

using Bytes = std::map<std::string, std::vector<std::byte>>;

Bytes bytes_of(Arrays arrays) {
  Bytes all;
  for (auto& [name, array] : arrays) all[name].assign(array.bytes().begin(), array.bytes().end());
  return all;
}

// The parameters, the outputs and the FLOPs after three steps, of which two are replayed.
Bytes train(const Plan& plan, const Arrays& feeds, const internal::DeviceFactory& make_device) {
  internal::LocalJob job(plan, make_device);
  int64_t flops = 0;
  for (int step = 0; step < 3; ++step) flops += job.run(feeds)[0].matrix_flops;
  Arrays all = job.read(PortKind::kParameter);
  all.emplace("$flops", Array::of<int64_t>({}, {flops}));
  all.merge(job.read(PortKind::kOutput));
  return bytes_of(std::move(all));
}

// Plans for GPUs, some with more micro-batches than may each have a recording of their own.
void for_random_plans(uint64_t first,
                      const std::function<void(const Plan&, const Arrays&)>& check) {
  constexpr int kCases = 40;
  int planned = 0;
  for (uint64_t seed = first; seed < first + kCases; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase random = random_case(seed);
    random.options.device = DeviceKind::kCuda;
    random.options.zero = static_cast<int>(seed % 4);
    if (seed % 3 == 0) random.options.num_micro_batches = 18;
    std::optional<Plan> spread;
    try {
      spread = plan(random.outputs, random.options);
    } catch (const PlanError&) {
      continue;  // Its ops mix samples.
    }
    ++planned;
    check(*spread, random.feeds);
  }
  EXPECT_GE(planned, kCases / 2);
}

struct Mlp {
  Mlp(int64_t rows, double dropout) : feeds({{"x", random_array({rows, 8}, 1, DType::kFloat32)}}) {
    Tensor x = graph.input("x", {rows, 8});
    for (int layer = 0; layer < 6; ++layer) {
      const Tensor w = graph.parameter("w" + std::to_string(layer), {8, 8}, init::normal(0.3));
      x = ops::tanh(ops::MatMul().set_stage(layer / 3)(x, w));
      if (dropout > 0 && layer % 3 == 1) x = ops::dropout(x, dropout);
    }
    loss = ops::square(x).mean();
  }

  Plan planned(int devices, int micro_batches) const {
    return plan(loss, {.optimizer = optim::AdamW{},
                       .devices = devices,
                       .num_micro_batches = micro_batches,
                       .mode = devices == 1 ? Mode::kStandAlone : Mode::kSemiAuto,
                       .device = DeviceKind::kCuda});
  }

  Graph graph;
  Tensor loss = graph.input("unused", {1});
  Arrays feeds;
};

// The reference device records nothing, so it shows what each micro-batch's own operands give.
void expect_planned_recordings(const Plan& plan, const Arrays& feeds) {
  Logs logs;
  EXPECT_EQ(train(plan, feeds, watched(logs)), train(plan, feeds, internal::make_reference_device));
  for (int rank = 0; rank < plan.devices(); ++rank) {
    const auto count = internal::count_graphs(data_of(plan), data_of(plan).program_of(rank));
    EXPECT_EQ(logs[rank].recordings, count.graphs);
    EXPECT_EQ(logs[rank].recorded_launches, count.launches);
  }
}

TEST(Recordings, AreThoseThatThePlanCountsAndChangeNoResult) {
  for_random_plans(6000000, expect_planned_recordings);
  for (const double dropout : {0.0, 0.5}) {
    const Mlp mlp(40, dropout);
    for (const int devices : {1, 2, 4}) {
      for (const int micro_batches : {1, 5, 20})
        expect_planned_recordings(mlp.planned(devices, micro_batches), mlp.feeds);
    }
  }
}

TEST(Recordings, DoNotGrowWithTheMicroBatches) {
  for (const int devices : {1, 2}) {
    const auto count = [&](int micro_batches) {
      const Plan step = Mlp(2 * micro_batches, 0.5).planned(devices, micro_batches);
      return internal::count_graphs(data_of(step), data_of(step).program_of(devices - 1));
    };
    EXPECT_GT(count(32).graphs, 0);
    EXPECT_EQ(count(32).launches, count(128).launches);
  }
}

// Whether each input is finite, and is not all one number if it is a large one of floats.
void expect_fit_to_time(const internal::Call& call, const internal::Operands& operands) {
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    const internal::View& view = call.inputs[k];
    if (element_count(view.shape) == 0) continue;
    const int64_t count = reach(view) / size_of(view.dtype) - view.offset;
    Array values(view.dtype, {count});
    std::copy_n(operands.inputs[k], values.bytes().size(), values.bytes().data());
    std::set<double> seen;
    for (int64_t i = 0; i < count; ++i) {
      ASSERT_LE(std::abs(values.get(i)), 1) << describe(call);
      seen.insert(values.get(i));
    }
    if (is_integer(view.dtype)) {
      EXPECT_THAT(seen, ::testing::ElementsAre(0));
    } else if (is_float(view.dtype) && count >= 16) {
      EXPECT_GE(seen.size(), 8);
    }
  }
}

TEST(Tuning, IsOnRandomNumbersAndLeavesNothingThatChangesAResult) {
  for_random_plans(7000000, [](const Plan& plan, const Arrays& feeds) {
    Logs cold;
    Logs warm;
    EXPECT_EQ(train(plan, feeds, watched(cold, {.on_timing = expect_fit_to_time})),
              train(plan, feeds, watched(warm)));
    // One rank may have nothing to time.
    EXPECT_TRUE(std::ranges::any_of(cold, &WatchedDevice::Log::filled_bytes));
    EXPECT_TRUE(std::ranges::none_of(warm, &WatchedDevice::Log::filled_bytes));
  });
}

// The loss of an evaluation plan, once its kernels have been timed beside the trained parameters.
double loss_beside(const Mlp& mlp, WatchedDevice::Log log) {
  const Plan host = mlp.planned(1, 2);
  const internal::Planned& planned = internal::PlanAccess::get(host);
  const Plan side = internal::plan_evaluation(host, planned.graph, planned.outputs, false);
  WatchedDevice device(log);
  const auto communicators = internal::make_local_communicators(1, false);
  internal::Executor running(planned.data, device, *communicators[0]);
  const auto parameters = [&] {
    Arrays arrays;
    assemble(running.read(PortKind::kParameter), arrays);
    return bytes_of(std::move(arrays));
  };
  const Bytes before = parameters();
  internal::Executor beside(internal::PlanAccess::get(side).data, running);
  EXPECT_EQ(parameters(), before);
  beside.run(1, internal::read_from(mlp.feeds));
  return beside.read(PortKind::kOutput).at(0).data.get(0);
}

TEST(Tuning, OfASidePlanKeepsTheHostsParameters) {
  const Mlp mlp(8, 0);
  EXPECT_EQ(loss_beside(mlp, {.on_timing = [](const auto&, const auto&) {}}), loss_beside(mlp, {}));
}

TEST(SeparateBuffers, GiveTheResultsOfOneArena) {
  internal::ScopedVariable separate(kSeparate, std::nullopt);
  const auto check = [&](const Plan& plan, const Arrays& feeds) {
    Logs together;
    Logs apart;
    separate.set("0");
    const Bytes expected = train(plan, feeds, watched(together));
    separate.set("1");
    EXPECT_EQ(train(plan, feeds, watched(apart)), expected);
    EXPECT_EQ(together[0].allocations.size(), 1);
    EXPECT_TRUE(
        std::ranges::any_of(apart, [](const auto& log) { return log.allocations.size() > 2; }));
  };
  for_random_plans(8000000, check);
  const Mlp mlp(40, 0.5);
  check(mlp.planned(4, 5), mlp.feeds);
  const double beside = loss_beside(mlp, {});
  separate.set("0");
  EXPECT_EQ(loss_beside(mlp, {}), beside);
}

TEST(SeparateBuffers, HaveNoPaddingAndASlotForEachMicroBatch) {
  const Graph graph;
  const Plan step = plan(ops::tanh(graph.input("x", {6, 5})), {.num_micro_batches = 2});
  internal::ScopedVariable separate(kSeparate, "1");
  Logs logs;
  const internal::LocalJob job(step, watched(logs));
  // One byte for empty buffers; three rows of each micro-batch's input; and the output, both as
  // a micro-batch makes it and whole.
  EXPECT_THAT(logs[0].allocations, ::testing::UnorderedElementsAre(1, 60, 60, 60, 120));
  separate.set("yes");
  EXPECT_THAT([&] { internal::LocalJob(step, watched(logs)); },
              ::testing::ThrowsMessage<ValueError>(::testing::HasSubstr("must be 0 or 1")));
}

}  // namespace
}  // namespace shardwright::testing
