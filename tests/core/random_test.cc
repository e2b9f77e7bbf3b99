#include "core/base/random.h"

#include <cmath>

#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;

// The known answers that Philox's authors publish with Random123.
TEST(Random, PhiloxGivesThePublishedWords) {
  EXPECT_THAT(internal::philox(0, 0, 0),
              ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(internal::philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88),
              ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST(Random, FourNeighboursTakeTheFourWordsOfOneCall) {
  EXPECT_EQ(internal::random_word(0, 0, 0), 0x6627e8d5);
  EXPECT_EQ(internal::random_word(0, 0, 3), 0x9b00dbd8);
  EXPECT_EQ(internal::random_word(5, 6, 4 * 7 + 2), internal::philox(5, 6, 7)[2]);
  EXPECT_EQ(internal::dropout_threshold(0.25), 1U << 30);
  EXPECT_EQ(internal::dropout_threshold(1), UINT32_MAX);
}

std::pair<double, double> mean_and_deviation(const Array& array) {
  double sum = 0;
  double squares = 0;
  for (double value : array.values()) {
    sum += value;
    squares += value * value;
  }
  const auto count = static_cast<double>(array.size());
  return {sum / count, std::sqrt(squares / count - sum * sum / count / count)};
}

Array first_weights(uint64_t seed, const std::string& name, const init::Initializer& init) {
  return FirstStep(plan(Graph(seed).parameter(name, {200, 200}, init)), {}).output();
}

TEST(Random, InitialisersHaveTheirMomentsAndDependOnSeedAndName) {
  const Array normal = first_weights(0, "w", init::normal(2, 1));
  EXPECT_NEAR(mean_and_deviation(normal).first, 1, 0.04);
  EXPECT_NEAR(mean_and_deviation(normal).second, 2, 0.04);
  const Array uniform = first_weights(0, "w", init::uniform(-1, 3));
  EXPECT_NEAR(mean_and_deviation(uniform).first, 1, 0.03);
  EXPECT_NEAR(mean_and_deviation(uniform).second, 4 / std::sqrt(12.0), 0.02);
  EXPECT_NE(first_weights(1, "w", init::normal(2, 1)), normal);
  EXPECT_NE(first_weights(0, "v", init::normal(2, 1)), normal);
}

TEST(Random, DropoutKeepsItsShareAndItsGradientUsesTheSameMask) {
  const Graph graph;
  const Tensor kept = ops::dropout(graph.parameter("w", filled({200, 200}, 1)), 0.25);
  const FirstStep step(plan({kept.sum(), kept}, {.optimizer = optim::SGD{}}), {});
  EXPECT_THAT(step.output(1).values(),
              ::testing::Each(::testing::AnyOf(0, ::testing::DoubleEq(1 / 0.75))));
  EXPECT_NEAR(mean_and_deviation(step.output(1)).first, 1, 0.015);
  EXPECT_EQ(step.gradients.at("w"), step.output(1));
}

}  // namespace
}  // namespace shardwright::testing
