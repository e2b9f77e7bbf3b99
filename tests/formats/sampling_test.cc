#include <set>

#include "runtime/data/data.h"
#include "tests/files.h"
#include "tests/formats/refusal.h"

namespace shardwright::internal {
namespace {

// Each token is its own position in the corpus, so a batch shows where it came from.
class Sampling : public testing::Test {
 protected:
  TokenData corpus(const std::vector<int>& file_sizes, int64_t seq, int64_t batch,
                   uint64_t seed = 0) {
    DataOptions options = {{}, 65536, seq, batch, seed};
    int position = 0;
    for (int size : file_sizes) {
      std::vector<uint16_t> tokens(size);
      for (uint16_t& token : tokens) token = position++;
      options.paths.push_back(folder_.write(std::to_string(files_++) + ".bin",
                                            as_text(std::as_bytes(std::span(tokens)))));
    }
    return TokenData(options);
  }

  static std::vector<double> starts(const TokenData& data, int64_t batch, int64_t first_step,
                                    int64_t steps) {
    std::vector<double> all;
    for (int64_t step = first_step; step < first_step + steps; ++step) {
      for (double start : data.reader(step)("tokens", {{0, batch}, {0, 1}}).values())
        all.push_back(start);
    }
    return all;
  }

 private:
  ScratchFolder folder_;
  int files_ = 0;
};

TEST_F(Sampling, TargetsFollowTokensAcrossFiles) {
  const TokenData data = corpus({7, 2, 30, 1, 25}, 8, 8);
  const Array tokens = data.reader(1)("tokens", {{0, 8}, {0, 8}});
  const Array targets = data.reader(1)("targets", {{0, 8}, {0, 8}});
  ASSERT_EQ(tokens.dtype(), DType::kInt32);
  for (int64_t i = 0; i < 64; ++i) {
    EXPECT_EQ(tokens.get(i), tokens.get(i / 8 * 8) + static_cast<double>(i % 8));
    EXPECT_EQ(targets.get(i), tokens.get(i) + 1);
  }
}

TEST_F(Sampling, ABoxIsThatPartOfTheWholeBatch) {
  const TokenData data = corpus({500}, 8, 6);
  const Array whole = data.reader(12)("targets", {{0, 6}, {0, 8}});
  for (const Box& box : {Box{{2, 5}, {0, 8}}, Box{{5, 6}, {3, 7}}, Box{{6, 6}, {0, 8}}}) {
    EXPECT_EQ(data.reader(12)("targets", box), whole.slice(box));
  }
  EXPECT_THAT([&] { data.reader(1)("labels", {{0, 1}, {0, 1}}); }, refuses("labels"));
  EXPECT_THAT([&] { data.reader(1)("tokens", {{0, 7}, {0, 8}}); }, refuses("[6, 8]"));
  EXPECT_THAT([&] { data.reader(0); }, refuses("step 0"));
}

TEST_F(Sampling, EachEpochTakesEverySampleOnce) {
  for (int count : {1, 2, 3, 4, 5, 16, 17, 63, 257}) {
    const TokenData data = corpus({4 * count + 1}, 4, 1);
    std::vector<double> expected(count);
    for (int i = 0; i < count; ++i) expected[i] = 4 * i;
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::vector<double> seen = starts(data, 1, 1 + epoch * count, count);
      std::sort(seen.begin(), seen.end());
      EXPECT_EQ(seen, expected) << count;
    }
  }
}

TEST_F(Sampling, TheOrderDependsOnTheSeedAndTheEpochAlone) {
  const auto first = starts(corpus({241}, 4, 6, 1), 6, 1, 30);
  EXPECT_EQ(starts(corpus({100, 141}, 4, 4, 1), 4, 1, 45), first);
  EXPECT_NE(starts(corpus({241}, 4, 6, 2), 6, 1, 30), first);
  EXPECT_FALSE(std::equal(first.begin(), first.begin() + 60, first.begin() + 60));
}

TEST_F(Sampling, EverySampleIsAsLikelyToComeFirst) {
  constexpr int kEpochs = 4000;
  const TokenData data = corpus({11}, 1, 10);
  std::vector<int> counts(10);
  for (int step = 1; step <= kEpochs; ++step)
    ++counts.at(static_cast<int>(starts(data, 1, step, 1)[0]));
  // Five standard deviations of a binomial count with n = 4000 and p = 0.1.
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(305), testing::Lt(495))));
}

TEST_F(Sampling, NoTokenIsLeftOutOfEveryEpoch) {
  const TokenData data = corpus({12}, 8, 2);
  const auto seen = starts(data, 2, 1, 50);
  EXPECT_THAT(std::set(seen.begin(), seen.end()), testing::ElementsAre(0, 1, 2, 3));
}

// A run that resumes under a later release must see the same samples.
TEST_F(Sampling, TheOrderAndTheHashAreStable) {
  const TokenData data = corpus({43}, 4, 6, 7);
  EXPECT_THAT(starts(data, 6, 1, 2),
              testing::ElementsAre(6, 30, 10, 34, 38, 14, 22, 2, 26, 18, 34, 38));
  EXPECT_EQ(data.validate(), 7588324898915225473U);
}

TEST_F(Sampling, TheHashSeesTokensAndNotFiles) {
  EXPECT_EQ(corpus({40}, 4, 1).validate(), corpus({13, 27}, 8, 2).validate());
  EXPECT_NE(corpus({40}, 4, 1).validate(), corpus({41}, 4, 1).validate());
}

}  // namespace
}  // namespace shardwright::internal
