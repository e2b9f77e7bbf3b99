// Presets, and the text of `--parallel`.
#include "models/parallel.h"
#include "runtime/exec/plan_for_device.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

int64_t weights_of(std::string_view preset) {
  int64_t count = 0;
  for (const Tensor& parameter : models::build(models::preset(preset)).graph.parameters())
    count += element_count(parameter.shape());
  return count;
}

TEST(Presets, HaveThePublishedNumbersOfWeights) {
  // GPT-2's 124,439,808, with 47 more rows in its vocabulary.
  EXPECT_EQ(weights_of("GPT2-124M"), 124439808 + 47 * 768);
  EXPECT_EQ(weights_of("llama-1b"), 1235814400);
  EXPECT_EQ(weights_of("llama3-8b"), 8030261248);
  EXPECT_EQ(weights_of("llama3-70b"), 70553706496);
  EXPECT_THAT([] { models::preset("gpt5"); }, refuses<ValueError>("gpt5", "gpt2-mini"));
}

std::string read(std::string_view text, int devices, int64_t batch = 8) {
  return to_string(models::parse_parallel(text, devices, batch));
}

TEST(Parallel, FillsInWhatIsLeftOpen) {
  EXPECT_EQ(read(" Auto ", 3), "dp=3,tp=1,pp=1,num_micro_batches=1,recompute=none");
  EXPECT_EQ(read("TP=2, dp=-1, recompute=Full,", 8),
            "dp=4,tp=2,pp=1,num_micro_batches=1,recompute=full");
  EXPECT_EQ(read("tp=2", 8), "dp=4,tp=2,pp=1,num_micro_batches=1,recompute=none");
  EXPECT_EQ(read("dp=2,pp=2", 0), "dp=2,tp=1,pp=2,num_micro_batches=4,recompute=none");
  EXPECT_EQ(read("pp=2", 2, 60), "dp=1,tp=1,pp=2,num_micro_batches=6,recompute=none");
  EXPECT_EQ(read("dp=2,micro_batch_size=3", 2, 20),
            "dp=2,tp=1,pp=1,num_micro_batches=4,recompute=none");
}

TEST(Parallel, RefusesBadText) {
  const auto reading = [](const char* text) { return [text] { read(text, 4); }; };
  EXPECT_THAT(reading("dp=2,tp=3"), refuses<ValueError>("multiply to 6", "4 devices"));
  EXPECT_THAT(reading("dp=-1,tp=3"), refuses<ValueError>("does not divide"));
  EXPECT_THAT(reading("dp=-1,tp=-1"), refuses<ValueError>("only one"));
  EXPECT_THAT(reading("dp=2.0"), refuses<ValueError>("whole number"));
  EXPECT_THAT(reading("dp=99999999999"), refuses<ValueError>("whole number"));
  EXPECT_THAT(reading("dp=2,dp=2"), refuses<ValueError>("twice"));
  EXPECT_THAT(reading("mp=4"), refuses<ValueError>("\"mp=4\" is not a setting", "tp"));
  EXPECT_THAT(reading("dp=4,recompute=some"), refuses<ValueError>("selective"));
  EXPECT_THAT(reading("dp=4,num_micro_batches=9"), refuses<ValueError>("8 sequences"));
  EXPECT_THAT(reading(""), refuses<ValueError>("empty"));
}

TEST(Parallel, RefusesDegreesThatTheModelCannotFill) {
  const models::LanguageModel model = models::build(models::preset("gpt2-mini"));
  EXPECT_THAT([&] { models::mark(model, {.pp = 5}); }, refuses<ValueError>("4 layers"));
  EXPECT_THAT([&] { models::mark(model, {.tp = 8}); }, refuses<ValueError>("4 attention heads"));
  // The planner finds the same limits in the graph's structure.
  const auto planning = [&](const char* text) {
    return [&, text] { plan(model.loss, {.parallel = text}); };
  };
  EXPECT_THAT(planning("pp=5"), refuses<ValueError>("4 layers"));
  EXPECT_THAT(planning("tp=8"), refuses<ValueError>("4 attention heads"));
  EXPECT_THAT(planning("ep=2"), refuses<ValueError>("0 experts"));
}

TEST(Parallel, AMarkedModelCarriesEveryFieldToItsPlan) {
  const models::LanguageModel model = models::build(models::preset("gpt2-mini"));
  models::mark(model, {.dp = 2, .pp = 2, .num_micro_batches = 2, .zero = 1});
  EXPECT_EQ(plan(model.loss, {.optimizer = optim::SGD{}}).parallel(),
            "dp=2,tp=1,pp=2,num_micro_batches=2,recompute=none,zero=1");
  EXPECT_EQ(plan(model.loss, {.optimizer = optim::SGD{}, .devices = 8, .zero = 3}).parallel(),
            "dp=4,tp=1,pp=2,num_micro_batches=2,recompute=none,zero=3");
}

TEST(Parallel, DpTakesUpAChangeInTheDeviceCount) {
  const Plan first = plan(models::build(models::preset("gpt2-mini")).loss,
                          {.optimizer = optim::SGD{}, .parallel = "dp=3,tp=2,zero=1"});
  EXPECT_EQ(internal::plan_for_count(first, 4).parallel(),
            "dp=2,tp=2,pp=1,num_micro_batches=1,recompute=none,zero=1");
}

}  // namespace
}  // namespace shardwright::testing
