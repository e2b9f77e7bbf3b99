// How a job is parallelised over worker processes never changes what it computes.
#include <gmock/gmock.h>

#include <cmath>
#include <tuple>

#include "launcher/job/settings.h"
#include "runtime/checkpoint/checkpoint.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

constexpr int kSteps = 10;
constexpr double kTolerance = 1e-9;

std::unique_ptr<Training> train(const std::string& model, const std::string& parallel,
                                int steps = kSteps) {
  auto run = std::make_unique<Training>(Variables{{"--model", model},
                                                  {"--parallel", parallel},
                                                  {"--precision", "fp64"},
                                                  {"--steps", std::to_string(steps)}});
  run->finish();
  return run;
}

const Training& one_device(const std::string& model) {
  static std::map<std::string, std::unique_ptr<Training>> runs;
  if (!runs[model]) runs[model] = train(model, "dp=1");
  return *runs[model];
}

int64_t largest(const Json& workers, const std::string& key) {
  int64_t most = 0;
  for (const Json& worker : workers) most = std::max(most, worker.at(key).get<int64_t>());
  return most;
}

RunState without_layout(RunState state) {
  for (const char* name : {"devices", "parallel"})
    EXPECT_EQ(state.settings.erase(std::string(kUncomparedPrefix) + name), 1) << name;
  return state;
}

// Parameters are compared with the largest parameter, and each moment with the largest of its kind.
void expect_same_checkpoint(const Training& run, const Training& reference) {
  Checkpoint got(checkpoint_folder(run.out(), kSteps));
  Checkpoint want(checkpoint_folder(reference.out(), kSteps));
  EXPECT_EQ(without_layout(got.state()), without_layout(want.state()));
  ASSERT_EQ(got.tensors(), want.tensors());
  std::map<std::string, double> magnitudes;
  std::map<std::string, double> errors;
  for (const auto& [name, type] : want.tensors()) {
    const std::string kind = name.substr(std::min(name.find(':'), name.size()));
    const Array a = got.read(name, whole_box(type.shape));
    const Array b = want.read(name, whole_box(type.shape));
    ASSERT_EQ(type.dtype, DType::kFloat64);
    const auto* x = reinterpret_cast<const double*>(a.bytes().data());
    const auto* y = reinterpret_cast<const double*>(b.bytes().data());
    double& magnitude = magnitudes[kind];
    double& error = errors[kind];
    for (const double* end = y + b.size(); y != end; ++x, ++y) {
      if (fabs(*y) > magnitude) magnitude = fabs(*y);
      if (fabs(*x - *y) > error) error = fabs(*x - *y);
    }
  }
  EXPECT_EQ(magnitudes.size(), 3);
  for (const auto& [kind, error] : errors) EXPECT_LT(error, kTolerance * magnitudes[kind]) << kind;
}

void expect_work_as_planned(const Json& workers) {
  for (const Json& worker : workers) {
    const Json& planned = worker.at("planned");
    EXPECT_GT(worker.at("bytes_sent"), 0) << worker;
    EXPECT_EQ(worker.at("bytes_sent"), planned.at("bytes_sent")) << worker;
    EXPECT_EQ(worker.at("matrix_flops"), planned.at("matrix_flops")) << worker;
  }
}

using Case = std::tuple<const char*, const char*, bool>;
class ParallelLayout : public testing::TestWithParam<Case> {};

TEST_P(ParallelLayout, MatchesOneDevice) {
  const auto [model, degrees, lean] = GetParam();
  const auto run = train(model, std::string(degrees) + (lean ? ",num_micro_batches=2,recompute=full"
                                                             : ",num_micro_batches=1"));
  const std::vector<Json> got = run->metrics();
  const std::vector<Json> want = one_device(model).metrics();
  ASSERT_EQ(got.size(), kSteps);
  for (int step = 0; step < kSteps; ++step) {
    for (const char* key : {"loss", "grad_norm"}) {
      EXPECT_NEAR(got[step].at(key), want[step].at(key), kTolerance) << key << " at " << step + 1;
    }
  }
  EXPECT_GT(want[0].at("grad_norm"), 1) << "clipping must take part";
  expect_same_checkpoint(*run, one_device(model));
  expect_work_as_planned(run->status().at("workers"));
}

std::string case_name(const testing::TestParamInfo<Case>& info) {
  const auto [model, degrees, lean] = info.param;
  std::string name = std::string(model) + "_" + degrees + (lean ? "_micro_recompute" : "");
  std::erase(name, '=');
  std::replace_if(
      name.begin(), name.end(), [](char c) { return c == '-' || c == ','; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Workers, ParallelLayout,
                         testing::Combine(testing::Values("gpt2-mini", "llama-mini"),
                                          testing::Values("dp=3", "tp=4", "tp=2,pp=3",
                                                          "dp=2,tp=2,pp=2"),
                                          testing::Bool()),
                         case_name);

INSTANTIATE_TEST_SUITE_P(Zero, ParallelLayout,
                         testing::Values(Case{"gpt2-mini", "dp=2,pp=3,zero=1", true},
                                         Case{"llama-mini", "dp=3,zero=2", true},
                                         Case{"gpt2-mini", "dp=3,zero=3", false},
                                         Case{"gpt2-mini", "dp=2,tp=2,pp=2,zero=3", true},
                                         Case{"llama-mini", "dp=2,tp=2,zero=2", false},
                                         Case{"llama-mini", "dp=4,zero=3,zero_group=2", true}),
                         case_name);

INSTANTIATE_TEST_SUITE_P(
    Kinds, ParallelLayout,
    testing::Values(Case{"gpt2-mini", "tp=2,sp=1", false}, Case{"llama-mini", "cp=3", false},
                    Case{"moe-mini", "ep=4", false}, Case{"gpt2-mini", "pp=2,virtual=2", true},
                    Case{"llama-mini", "pp=3,schedule=zero_bubble", true},
                    Case{"gpt2-mini", "tp=2,sp=1,cp=2,pp=2,virtual=2,zero=3", true},
                    Case{"moe-mini",
                         "ep=2,tp=2,sp=1,cp=2,pp=2,virtual=2,schedule=zero_bubble,zero=2", true}),
    case_name);

// The workers of one step over 8 sequences of 256 tokens, whose activations outweigh the weights.
Json workers_of(const std::string& model, const std::string& parallel) {
  Training run({{"--model", model},
                {"--parallel", parallel},
                {"--steps", "1"},
                {"--global-batch", "8"},
                {"--seq", "256"}});
  return run.finish().status().at("workers");
}

TEST(DividedWork, SequenceParallelismDividesTheActivationsBetweenMatmuls) {
  const auto resident = [](const std::string& parallel) {
    return largest(workers_of("gpt2-mini", parallel), "peak_resident_bytes");
  };
  // Each of the nine norms keeps its input and its result, of 2 MiB, or a quarter of each. The
  // gathers under way take back up to half of that.
  EXPECT_LT(resident("tp=4,sp=1"), resident("tp=4,sp=0") - (9 * 2 * 2 << 20) * 3 / 4 / 2);
}

TEST(DividedWork, ContextAndExpertParallelismDivideMemoryAndFlops) {
  for (const auto& [model, axis] : {std::pair("gpt2-mini", "cp="), {"moe-mini", "ep="}}) {
    Json before = workers_of(model, "dp=1");
    for (const int degree : {2, 4}) {
      const Json workers = workers_of(model, axis + std::to_string(degree));
      EXPECT_EQ(largest(workers, "matrix_flops"), largest(before, "matrix_flops") / 2) << axis;
      EXPECT_LT(largest(workers, "peak_resident_bytes"),
                largest(before, "peak_resident_bytes") - (16 << 20))
          << axis;
      before = workers;
    }
  }
}

TEST(DividedWork, MemoryFallsWithTheLevelAndTheDegreeOfZero) {
  const auto resident = [](int dp, int zero) {
    const std::string parallel =
        "num_micro_batches=2,dp=" + std::to_string(dp) + ",zero=" + std::to_string(zero);
    const Json workers = train("gpt2-mini", parallel, 2)->status().at("workers");
    expect_work_as_planned(workers);
    return largest(workers, "peak_resident_bytes");
  };
  // Each step down divides one more copy of the 3.2 million float64 weights, or of their gradients.
  constexpr int64_t kCopy = 3'200'000 * 8;
  const std::array by_level = {resident(4, 0), resident(4, 1), resident(4, 2), resident(4, 3)};
  for (int level = 1; level <= 3; ++level)
    EXPECT_LT(by_level[level], by_level[level - 1] - kCopy / 3) << level;
  EXPECT_LT(by_level[3], resident(2, 3) - kCopy / 2);
}

TEST(DividedWork, MemoryAndFlopsFallWithTheDegree) {
  const Json whole = one_device("gpt2-mini").status().at("workers");
  for (const std::string axis : {"tp", "pp"}) {
    Json before = whole;
    for (const int degree : {2, 4}) {
      const std::string parallel = axis + "=" + std::to_string(degree);
      SCOPED_TRACE(parallel);
      const Json workers = train("gpt2-mini", parallel, 1)->status().at("workers");
      ASSERT_EQ(workers.size(), degree);
      // The head, a fiftieth of the work, lies on one stage.
      EXPECT_LE(largest(workers, "matrix_flops"), 1.1 * largest(whole, "matrix_flops") / degree);
      EXPECT_LT(largest(workers, "peak_resident_bytes"), largest(before, "peak_resident_bytes"));
      before = workers;
    }
  }
}

TEST(DividedWork, DataParallelRanksSendEachGradientOnce) {
  constexpr int64_t kWidth = 256;
  constexpr int64_t kBlock = 12 * kWidth * kWidth + 13 * kWidth;
  constexpr int64_t kParameters = (256 + 8) * kWidth + 4 * kBlock + 2 * kWidth;
  constexpr int64_t kScalars = 4;  // The loss, and the count of tokens, are summed too.
  const Json workers =
      train("gpt2-mini", "dp=3,num_micro_batches=2,recompute=full", 1)->status().at("workers");
  ASSERT_EQ(workers.size(), 3);
  for (const Json& worker : workers) {
    EXPECT_GE(worker.at("bytes_sent"), 8 * kParameters);
    EXPECT_LE(worker.at("bytes_sent"), 8 * (kParameters + kScalars));
  }
}

}  // namespace
}  // namespace shardwright::internal
