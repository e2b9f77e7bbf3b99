// How a job is spread never changes what it computes. SHARDWRIGHT_CASES sets the number of cases,
// and SHARDWRIGHT_FIRST_CASE the first seed.
#include <cmath>
#include <cstdlib>

#include "kernels/generate.h"
#include "tests/arrays.h"
#include "tests/parallel/random_graph.h"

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

// Returns the number of cases that ran with micro-batches.
uint64_t check_cases(uint64_t first, uint64_t count, const internal::DeviceFactory& make_device,
                     bool zero = false) {
  uint64_t looped = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    try {
      RandomCase random = random_case(seed);
      if (zero) {
        random.options.zero = 1 + static_cast<int>(seed % 3);
        if (seed % 4 == 0 && random.options.devices % 2 == 0) random.options.zero_group = 2;
      }
      const Plan spread = plan_of(random);
      looped += random.options.num_micro_batches > 1 ? 1 : 0;
      const Verification result =
          internal::compare_with_one_device(spread, random.feeds, 2, make_device);
      EXPECT_TRUE(result.ok) << "case " << seed << ": " << result.worst << " is off by "
                             << result.error << "\n"
                             << spread;
    } catch (const std::exception& error) {
      ADD_FAILURE() << "case " << seed << ": " << error.what();
    }
  }
  return looped;
}

TEST(Property, RandomGraphsWithRandomMarksMatchOneDevice) {
  const uint64_t count = setting("SHARDWRIGHT_CASES", 600);
  const uint64_t looped =
      check_cases(setting("SHARDWRIGHT_FIRST_CASE", 0), count, internal::make_reference_device);
  // Half the cases ask for micro-batches, and refusing them all would be no way to pass.
  EXPECT_GE(looped, count / 3);
}

TEST(Property, SoDoTheyAtEachLevelOfZero) {
  check_cases(setting("SHARDWRIGHT_FIRST_CASE", 2000000), setting("SHARDWRIGHT_CASES", 450),
              internal::make_reference_device, /*zero=*/true);
}

TEST(Property, SoDoTheirCompiledKernels) {
  check_cases(setting("SHARDWRIGHT_FIRST_CASE", 1000000), setting("SHARDWRIGHT_COMPILED_CASES", 8),
              {});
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
