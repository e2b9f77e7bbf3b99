// How a job is spread never changes what it computes. SHARDWRIGHT_CASES sets the number of cases,
// and SHARDWRIGHT_FIRST_CASE the first seed.
#include <cmath>
#include <cstdlib>

#include "kernels/generate.h"
#include "parallel/search/search.h"
#include "tests/arrays.h"
#include "tests/files.h"
#include "tests/parallel/dice.h"
#include "tests/parallel/random_graph.h"
#include "tests/parallel/random_typed_graph.h"
#include "tests/parallel/unlike_devices.h"

namespace shardwright::testing {
namespace {

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

// A graph that mixes samples may be refused micro-batches, and must then run without them.
Plan plan_of(RandomCase& random) {
  try {
    return plan(random.outputs, random.options);
  } catch (const PlanError& error) {
    if (std::string_view(error.what()).find("a value of the whole batch") == std::string::npos)
      throw;
  }
  random.options.num_micro_batches = 1;
  return plan(random.outputs, random.options);
}

// A case that throws fails, and the others still run.
void for_each_seed(uint64_t first, uint64_t count, const std::function<void(uint64_t)>& check) {
  for (uint64_t seed = first; seed < first + count; ++seed) {
    SCOPED_TRACE(::testing::Message() << "case " << seed);
    try {
      check(seed);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }
}

// Returns the number of cases that ran with micro-batches.
uint64_t check_cases(uint64_t first, uint64_t count, const internal::DeviceFactory& make_device,
                     const std::function<void(RandomCase&, uint64_t)>& vary = {}) {
  uint64_t looped = 0;
  for_each_seed(first, count, [&](uint64_t seed) {
    RandomCase random = random_case(seed);
    if (vary) vary(random, seed);
    const Plan spread = plan_of(random);
    looped += random.options.num_micro_batches > 1 ? 1 : 0;
    const Verification result =
        internal::compare_with_one_device(spread, random.feeds, 2, make_device);
    EXPECT_TRUE(result.ok) << result.worst << " is off by " << result.error << "\n" << spread;
  });
  return looped;
}

// Differences count against the largest magnitude in all of `expected`, as they do in `verify`.
void expect_near(const Arrays& actual, const Arrays& expected) {
  double scale = 1e-5;
  for (const auto& [name, array] : expected) {
    for (const double value : array.values()) {
      if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
    }
  }
  for (const auto& [name, array] : expected) {
    EXPECT_THAT(
        actual.at(name).values(),
        ::testing::Pointwise(::testing::NanSensitiveDoubleNear(1e-9 * scale), array.values()))
        << name;
  }
}

TEST(Property, RandomGraphsWithRandomMarksMatchOneDevice) {
  const uint64_t count = setting("SHARDWRIGHT_CASES", 500);
  const uint64_t looped =
      check_cases(setting("SHARDWRIGHT_FIRST_CASE", 0), count, internal::make_reference_device);
  // Half the cases ask for micro-batches, and refusing them all would be no way to pass.
  EXPECT_GE(looped, count / 3);
}

TEST(Property, SoDoTheyAtEachLevelOfZero) {
  check_cases(setting("SHARDWRIGHT_FIRST_CASE", 2000000), setting("SHARDWRIGHT_CASES", 350),
              internal::make_reference_device, [](RandomCase& random, uint64_t seed) {
                random.options.zero = 1 + static_cast<int>(seed % 3);
                if (seed % 4 == 0 && random.options.devices % 2 == 0) random.options.zero_group = 2;
              });
}

// Each block of ranks takes several of the marked stages, and keeps its size.
TEST(Property, SoDoTheyUnderEachSchedule) {
  int folded = 0;
  const uint64_t count = setting("SHARDWRIGHT_CASES", 300);
  check_cases(setting("SHARDWRIGHT_FIRST_CASE", 3000000), count, internal::make_reference_device,
              [&](RandomCase& random, uint64_t seed) {
                Dice dice(seed);
                PlanOptions& options = random.options;
                options.virtual_stages = static_cast<int>(dice.divisor(plan_of(random).stages()));
                options.devices /= options.virtual_stages;
                options.num_micro_batches = dice.pick<int>({1, 2, 3, 5, 8});
                options.pipeline_schedule = dice.pick<PipelineSchedule>(
                    {PipelineSchedule::kGPipe, PipelineSchedule::kInterleaved,
                     PipelineSchedule::kZeroBubble, PipelineSchedule::kZeroBubble});
                options.zero = dice.pick<int>({0, 0, 1, 2, 3});
                folded += options.virtual_stages > 1 && options.devices > 1 ? 1 : 0;
              });
  EXPECT_GE(folded, count / 20);
}

// A GPU's plan has buckets, and in float64 the reference kernels can run its calls. `verify` would
// plan it again for the CPU.
TEST(Property, SoDoTheirPlansForGpus) {
  const uint64_t first = setting("SHARDWRIGHT_FIRST_CASE", 5000000);
  const uint64_t count = setting("SHARDWRIGHT_CASES", 200);
  uint64_t bucketed = 0;
  for_each_seed(first, count, [&](uint64_t seed) {
    RandomCase random = random_case(seed);
    PlanOptions alone = random.options;
    alone.mode = Mode::kStandAlone;
    alone.num_micro_batches = 1;
    const FirstStep expected(plan(random.outputs, alone), random.feeds);
    random.options.device = DeviceKind::kCuda;
    random.options.zero = static_cast<int>(seed % 4);
    const Plan spread = plan_of(random);
    bucketed += std::ranges::any_of(internal::PlanAccess::get(spread).data->transfers,
                                    &internal::Transfer::joins_next);
    const FirstStep actual(spread, random.feeds);
    expect_near(actual.outputs, expected.outputs);
    expect_near(actual.gradients, expected.gradients);
  });
  EXPECT_GE(bucketed, count / 10);
}

// Links are quick beside the kernels, so that even these small graphs are worth sharding.
std::string quick_cluster(const internal::ScratchFolder& folder) {
  return folder.write("quick.toml",
                      "kind = 'cpu'\ndevices_per_node = 8\n[rates]\nmatrix_64 = 1e4\nmatrix_32 = "
                      "1e4\noperations = 1e5\nlaunch = 0\n[node]\nlatency = 1e-5\n");
}

TEST(Property, SoDoThePlansThatTheSearchPicksUnderRandomMemoryLimits) {
  const internal::ScratchFolder folder;
  const std::string cluster = quick_cluster(folder);
  const uint64_t first = setting("SHARDWRIGHT_FIRST_CASE", 4000000);
  const uint64_t count = setting("SHARDWRIGHT_CASES", 30);
  uint64_t squeezed = 0;
  for_each_seed(first, count, [&](uint64_t seed) {
    RandomCase random = random_case(seed, /*marked=*/seed % 3 == 0);
    PlanOptions& options = random.options;
    options.num_micro_batches = 1;
    options.pipeline_schedule = PipelineSchedule::kOneFOneB;
    const int64_t plain = plan(random.outputs, options).peak_bytes();
    options.mode = Mode::kAuto;
    options.cluster = cluster;
    options.memory = plain * Dice(seed).pick<int>({70, 85, 95, 100, 400}) / 100;
    const Plan found = internal::search_plan(internal::request_for(random.outputs, options));
    const bool fits = internal::PlanAccess::get(found).search->fits;
    EXPECT_EQ(fits, found.peak_bytes() <= options.memory);
    EXPECT_TRUE(fits || options.memory < plain) << "the plain plan fits";
    squeezed += fits && options.memory < plain ? 1 : 0;
    EXPECT_TRUE(matches_one_device(found, random.feeds));
  });
  EXPECT_GE(squeezed, count / 15);
}

bool has_empty_shard(const Plan& spread) {
  for (const internal::Stage& stage : internal::PlanAccess::get(spread).data->stages) {
    for (const internal::Factor& factor : stage.uneven) {
      if (factor.size < internal::block_count(factor.axes)) return true;
    }
  }
  return false;
}

// A sum's sign of zero and a NaN's payload are left open.
void expect_same_elements(const Array& actual, const Array& expected) {
  ASSERT_EQ(actual.dtype(), expected.dtype());
  if (is_float(expected.dtype())) {
    EXPECT_THAT(actual.values(),
                ::testing::Pointwise(::testing::NanSensitiveDoubleEq(), expected.values()));
  } else {
    EXPECT_EQ(actual.values_as<int64_t>(), expected.values_as<int64_t>());
  }
}

// The search plans one case in fifty. Returns the number of cases that had an empty shard.
uint64_t check_typed_cases(uint64_t first, uint64_t count,
                           const internal::DeviceFactory& make_device) {
  const internal::ScratchFolder folder;
  const std::string cluster = quick_cluster(folder);
  uint64_t with_empty_shards = 0;
  for_each_seed(first, count, [&](uint64_t seed) {
    const bool is_searched = seed % 50 == 0;
    RandomCase random = random_typed_case(seed, /*marked=*/!is_searched);
    if (is_searched)
      random.options = {.devices = random.options.devices, .mode = Mode::kAuto, .cluster = cluster};
    const Plan spread = plan_of(random);
    with_empty_shards += has_empty_shard(spread) ? 1 : 0;
    internal::LocalJob job(spread, make_device);
    job.run(random.feeds);
    expect_same_elements(
        job.read(internal::PortKind::kOutput).at(internal::output_name(0)),
        FirstStep(plan(random.outputs, {.mode = Mode::kStandAlone}), random.feeds).output());
  });
  return with_empty_shards;
}

TEST(Property, EveryElementTypeGivesExactlyWhatOneDeviceDoes) {
  const uint64_t count = setting("SHARDWRIGHT_CASES", 600);
  EXPECT_GE(check_typed_cases(setting("SHARDWRIGHT_FIRST_CASE", 6000000), count,
                              internal::make_reference_device),
            count / 3);
}

TEST(Property, ReplicasStayIdenticalOnDevicesThatRoundDifferently) {
  const uint64_t first = setting("SHARDWRIGHT_FIRST_CASE", 7000000);
  const uint64_t count = setting("SHARDWRIGHT_CASES", 200);
  for_each_seed(first, count, [&](uint64_t seed) {
    RandomCase random = random_case(seed);
    random.options.zero = Dice(seed).pick<int>({0, 0, 0, 1, 2, 3});
    if (random.options.zero > 0 && seed % 2 == 0 && random.options.devices % 2 == 0)
      random.options.zero_group = 2;
    EXPECT_TRUE(keeps_replicas_identical(plan_of(random), random.feeds));
  });
}

TEST(Property, CompiledKernelsMatchOneDevice) {
  check_cases(setting("SHARDWRIGHT_FIRST_CASE", 1000000), setting("SHARDWRIGHT_COMPILED_CASES", 8),
              {});
  check_typed_cases(setting("SHARDWRIGHT_FIRST_CASE", 8000000),
                    setting("SHARDWRIGHT_COMPILED_CASES", 4), {});
}

TEST(Property, RecomputeGivesTheSameBits) {
  for (uint64_t seed = 0; seed < setting("SHARDWRIGHT_CASES", 150); ++seed) {
    RandomCase random = random_case(seed);
    const FirstStep flagged(plan_of(random), random.feeds);
    for (const Primitive& primitive : random.graph.primitives()) primitive.recompute(false);
    EXPECT_EQ(FirstStep(plan_of(random), random.feeds).gradients, flagged.gradients)
        << "case " << seed;
  }
}

// bfloat16 has eight bits, so this finds a missing cast or a lost shard, and no more.
TEST(Property, MixedPrecisionPlansForBothDevicesAndStaysNearFloat64) {
  for (uint64_t seed = 0; seed < setting("SHARDWRIGHT_CASES", 150); ++seed) {
    SCOPED_TRACE(seed);
    RandomCase random = random_case(seed);
    const double exact = FirstStep(plan_of(random), random.feeds).loss();
    random.options.precision = Precision::kBf16Mixed;
    random.options.zero = static_cast<int>(seed % 4);
    EXPECT_NEAR(FirstStep(plan_of(random), random.feeds).loss(), exact,
                0.05 * (2 + std::abs(exact)));

    random.options.device = DeviceKind::kCuda;
    const Plan for_gpus = plan_of(random);
    for (const internal::Call& call :
         internal::PlanAccess::get(for_gpus).data->program_of(0).calls) {
      if (call.kind != internal::CallKind::kGenerated) continue;
      EXPECT_FALSE(internal::generate_cuda(call).launches.empty());
    }
  }
}

}  // namespace
}  // namespace shardwright::testing
