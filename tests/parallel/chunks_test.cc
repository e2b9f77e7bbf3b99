// A large last product and its loss, taken some rows at a time.
#include <cmath>

#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::Call;
using internal::CallKind;

constexpr int64_t kHeadRows = 16500;  // Two chunks, of unequal size.
constexpr int64_t kHeadWidth = 4;
constexpr int64_t kClasses = 8200;
constexpr int64_t kLogitsBytes = kHeadRows * kClasses * 4;

int matmuls_in(const Plan& plan) {
  const std::vector<Call>& calls = internal::PlanAccess::get(plan).data->program_of(0).calls;
  return static_cast<int>(std::ranges::count_if(
      calls, [](const Call& call) { return call.kind == CallKind::kMatMul; }));
}

// One table embeds the tokens and is the head too.
struct Model {
  explicit Model(int64_t rows = kHeadRows, bool biased = false)
      : table(graph.parameter("table", random_array({kClasses, kHeadWidth}, 1, DType::kFloat32))),
        labels(graph.input("labels", {rows}, DType::kInt32)),
        logits(ops::matmul(ops::embedding(graph.input("ids", {rows}, DType::kInt32), table),
                           ops::transpose(table, {1, 0}))) {
    if (biased) logits = logits + graph.parameter("bias", {kClasses}, init::zeros());
  }

  Tensor loss() const { return ops::cross_entropy(logits, labels); }

  Graph graph;
  Tensor table;
  Tensor labels;
  Tensor logits;
};

// Each row's loss and gradients, by plain loops in float64.
std::pair<double, std::vector<double>> by_arithmetic(const Arrays& feeds) {
  const std::vector<double> table =
      random_array({kClasses, kHeadWidth}, 1, DType::kFloat32).values();
  std::vector<double> gradient(table.size());
  std::vector<double> powers(kClasses);
  double loss = 0;
  const int64_t rows = feeds.at("ids").size();
  const double share = 1 / static_cast<double>(rows);
  // Rows repeat a few ids, so each id's probabilities are taken once.
  std::map<int64_t, std::vector<int64_t>> labels_of;
  for (int64_t row = 0; row < rows; ++row)
    labels_of[std::llround(feeds.at("ids").get(row))].push_back(
        std::llround(feeds.at("labels").get(row)));
  for (const auto& [id, labels] : labels_of) {
    double total = 0;
    for (int64_t c = 0; c < kClasses; ++c) {
      double logit = 0;
      for (int64_t k = 0; k < kHeadWidth; ++k)
        logit += table[id * kHeadWidth + k] * table[c * kHeadWidth + k];
      total += powers[c] = std::exp(logit);
    }
    std::vector<double> slopes(kClasses);
    for (int64_t c = 0; c < kClasses; ++c)
      slopes[c] = share * static_cast<double>(labels.size()) * powers[c] / total;
    for (int64_t label : labels) {
      loss -= share * std::log(powers[label] / total);
      slopes[label] -= share;
    }
    for (int64_t c = 0; c < kClasses; ++c) {
      for (int64_t k = 0; k < kHeadWidth; ++k) {
        gradient[id * kHeadWidth + k] += slopes[c] * table[c * kHeadWidth + k];
        gradient[c * kHeadWidth + k] += slopes[c] * table[id * kHeadWidth + k];
      }
    }
  }
  return {loss, gradient};
}

TEST(Chunks, HalveTheLogitsAndChangeNoResult) {
  struct ShardingCandidate {
    int devices;
    int micro_batches;
  };
  for (const auto& [devices, micro_batches] : {ShardingCandidate{1, 1}, {2, 1}, {1, 2}}) {
    const int64_t rows = kHeadRows * devices * micro_batches;
    const Plan step =
        plan(Model(rows).loss(),
             {.optimizer = optim::SGD{}, .devices = devices, .num_micro_batches = micro_batches});
    EXPECT_EQ(matmuls_in(step), 6);
    EXPECT_LT(step.peak_bytes(), 0.53 * kLogitsBytes);
    const Arrays feeds = {{"ids", random_ids({rows}, 50, 2)},
                          {"labels", random_ids({rows}, kClasses, 3)}};
    internal::LocalJob job(step);
    job.run(feeds);
    const auto [loss, gradient] = by_arithmetic(feeds);
    EXPECT_NEAR(job.read(internal::PortKind::kOutput).at(internal::output_name(0)).get(0), loss,
                1e-5);
    EXPECT_THAT(job.read(internal::PortKind::kGradient).at("table").values(),
                ::testing::Pointwise(::testing::DoubleNear(1e-6), gradient));
  }
}

TEST(Chunks, ServeAForwardPlanToo) {
  EXPECT_LT(plan(Model().loss()).peak_bytes(), 0.53 * kLogitsBytes);
}

TEST(Chunks, AreNotAddedToAGradientThatIsKeptWhole) {
  const Plan step =
      plan(Model(2 * kHeadRows).loss(), {.optimizer = optim::SGD{}, .devices = 2, .zero = 3});
  EXPECT_LT(step.peak_bytes(), 1.02 * kLogitsBytes);
}

TEST(Chunks, AreNotTakenOfLogitsThatAreNeededWhole) {
  const PlanOptions training{.optimizer = optim::SGD{}};
  const Model model;
  EXPECT_EQ(matmuls_in(plan({model.loss(), model.logits}, training)), 3);
  // Each class's mean over the rows comes between the product and the loss.
  const Tensor centred = model.logits - model.logits.mean({0}, true);
  EXPECT_EQ(matmuls_in(plan(ops::cross_entropy(centred, model.labels), training)), 3);
  EXPECT_EQ(matmuls_in(plan(Model(kHeadRows, /*biased=*/true).loss(), training)), 3);
}

}  // namespace
}  // namespace shardwright::testing
