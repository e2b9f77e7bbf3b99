// `plan --kernels` and `train --profile`.
#include <gmock/gmock.h>

#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

using ::testing::HasSubstr;

double total(const Json& rows, const std::string& key, const Json& like) {
  double sum = 0;
  for (const Json& row : rows) {
    Json patched = row;
    patched.update(like);
    if (patched == row) sum += row.at(key).get<double>();
  }
  return sum;
}

TEST(KernelTable, CountsWhatArithmeticGives) {
  constexpr double kTokens = 8 * 256;
  constexpr double kWidth = 256;
  constexpr double kParameters = 512 * kWidth + 4 * (12 * kWidth + 13) * kWidth + 2 * kWidth;
  const Json rows =
      run_for_json({"plan", "--model", "gpt2-mini", "--device", "cpu", "--kernels"}).at("kernels");
  const Json up = {{"name", "blocks.*.mlp.up, blocks.*.mlp.up_bias"}, {"phase", "forward"}};
  EXPECT_EQ(total(rows, "calls", up), 4);
  EXPECT_EQ(total(rows, "matrix_flops", up), 4 * 2 * kTokens * kWidth * 1024);
  EXPECT_EQ(total(rows, "bytes", up), 4 * 4 * (kTokens * (kWidth + 1024) + (kWidth + 1) * 1024));
  // AdamW reads four tensors and writes three.
  EXPECT_NEAR(total(rows, "bytes", {{"phase", "update"}}), 7 * 4 * kParameters, 4096);
}

TEST(KernelTable, AProfileTimesEveryRowAndChangesNothing) {
  Variables flags = {{"--parallel", "dp=2,pp=2"}, {"--steps", "4"}, {"--deterministic", ""}};
  const std::vector<Json> plain = Training(flags).finish().metrics();
  flags["--profile"] = "";
  Training run(flags);
  const std::string output = run.process().wait().output;
  for (const char* text : {"A step of rank 0", "A step of rank 2", "FLOP/s", "B/s", "all_reduce"})
    EXPECT_THAT(output, HasSubstr(text));
  EXPECT_EQ(run.metrics().at(3).at("loss"), plain.at(3).at("loss"));

  const Json rows = Json::parse(file_contents(run.out() / "profile.json"));
  for (const Json& row : rows) EXPECT_GT(row.at("ms"), 0) << row;
  const Json workers = run.status().at("workers");
  for (const int rank : {0, 2})
    EXPECT_EQ(total(rows, "matrix_flops", {{"rank", rank}}), workers[rank].at("matrix_flops"));
}

TEST(KernelTable, OneStepCannotBeProfiled) {
  const Outcome outcome = Training(Variables{{"--profile", ""}, {"--steps", "1"}}).process().wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.output, HasSubstr("--steps of 2 or more"));
}

}  // namespace
}  // namespace shardwright::internal
