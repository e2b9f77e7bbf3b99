// The search, against enumeration.
#include "parallel/search/search.h"

#include <fmt/format.h>

#include "models/parallel.h"
#include "parallel/search/eliminate.h"
#include "parallel/search/repeats.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::CostTable;
using ::testing::HasSubstr;

double total(const std::vector<CostTable>& tables, const std::vector<int>& sizes,
             const std::vector<int>& choices) {
  double sum = 0;
  for (const CostTable& table : tables) {
    size_t at = 0;
    for (int v : table.variables) at = at * sizes[v] + choices[v];
    sum += table.costs[at];
  }
  return sum;
}

// Calls `visit` with every setting.
void for_each_choice(const std::vector<int>& sizes,
                     const std::function<void(const std::vector<int>&)>& visit) {
  std::vector<int> choices(sizes.size());
  for (size_t v = 0; v < sizes.size();) {
    visit(choices);
    for (v = 0; v < sizes.size() && ++choices[v] == sizes[v]; ++v) choices[v] = 0;
  }
}

TEST(Minimise, FindsWhatEnumerationDoes) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<int> sizes(6);
    for (int& size : sizes) size = static_cast<int>(1 + random() % 4);
    std::vector<CostTable> tables(10);
    for (CostTable& table : tables) {
      const std::set<int> variables = {static_cast<int>(random() % 6),
                                       static_cast<int>(random() % 6)};
      table = {{variables.begin(), variables.end()}, {0}};
      for (int v : variables) table.costs.resize(table.costs.size() * sizes[v]);
      for (double& cost : table.costs) cost = static_cast<double>(random() % 100);
    }
    double least = HUGE_VAL;
    for_each_choice(sizes, [&](const std::vector<int>& choices) {
      least = std::min(least, total(tables, sizes, choices));
    });
    const internal::Minimum found = internal::minimise(sizes, tables);
    EXPECT_TRUE(found.exact);
    EXPECT_EQ(total(tables, sizes, found.choices), least) << seed;
    const internal::Minimum cramped = internal::minimise(sizes, tables, 4);
    EXPECT_TRUE(!cramped.exact || total(tables, sizes, cramped.choices) == least) << seed;
  }
}

TEST(Repeats, TheLongestRunWinsOverOneInsideIt) {
  const std::vector<internal::Repeat> found =
      internal::find_repeats({9, 1, 1, 2, 3, 1, 1, 2, 3, 1, 1, 2, 3, 1, 8});
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].range, (Range{1, 14}));
  EXPECT_EQ(found[0].period, 4);
  EXPECT_TRUE(internal::find_repeats({1, 2, 3, 1, 2}).empty());
}

// x[batch, widths[0]] through a product for each further width.
struct Products {
  Products(int64_t batch, const Shape& widths) {
    Tensor x = graph.input("x", {batch, widths[0]});
    for (size_t i = 1; i < widths.size(); ++i) {
      products.push_back(ops::MatMul().set_prim_instance_name("p" + std::to_string(i)));
      x = products.back()(x, graph.parameter("w" + std::to_string(i), {widths[i - 1], widths[i]},
                                             init::normal(0.02)));
    }
    loss = sum(x);
  }

  Graph graph;
  std::vector<Primitive> products;
  Primitive sum = ops::ReduceSum();
  Tensor loss;
};

// The least time over every strategy of every node, every level of ZeRO, and both ways to stage it.
double least_by_enumeration(int64_t batch, const Shape& widths, PlanOptions options) {
  const std::vector<Strategy> shardings = {
      {{1, 1}, {1, 1}}, {{2, 1}, {1, 1}}, {{1, 2}, {2, 1}}, {{1, 1}, {1, 2}}};
  const std::vector<Strategy> of_sum = {{{1, 1}}, {{2, 1}}, {{1, 2}}};
  const int64_t limit = std::exchange(options.memory, 0);
  double least = HUGE_VAL;
  const auto weigh = [&](const Products& model, const PlanOptions& given) {
    const Plan planned = plan(model.loss, given);
    if (limit == 0 || planned.peak_bytes() <= limit)
      least = std::min(least, planned.step_seconds());
  };
  std::vector<int> sizes(widths.size() - 1, 4);
  sizes.insert(sizes.end(), {3, 4, 2});
  for_each_choice(sizes, [&](const std::vector<int>& choices) {
    const Products model(batch, widths);
    for (size_t i = 0; i < model.products.size(); ++i)
      model.products[i].shard(shardings[choices[i]]);
    model.sum.shard(of_sum[choices[sizes.size() - 3]]);
    PlanOptions given = options;
    given.zero = choices[sizes.size() - 2];
    given.num_micro_batches = 1 + choices.back();
    weigh(model, given);
  });
  for (size_t second = 1; second + 1 < widths.size(); ++second) {
    for (const int micro_batches : {1, 2, 4}) {
      const Products model(batch, widths);
      model.products[0].set_stage(0);
      model.products[second].set_stage(1);
      options.num_micro_batches = micro_batches;
      weigh(model, options);
    }
  }
  return least;
}

TEST(Search, FindsTheOptimumOfASmallGraph) {
  std::set<std::string> answers;
  for (const auto& [batch, widths, cluster, memory] :
       std::vector<std::tuple<int64_t, Shape, std::string, int64_t>>{
           {4, {4096, 8192, 4096}, "h100:1x2", 0},
           {8192, {256, 256, 256}, "h100:1x2", 0},
           {1024, {8192, 64, 16384}, "a100:2x1", 0},
           {4, {8, 8, 8}, "a100:2x1", 0},
           {8192, {2048, 2048, 2048}, "a100:1x2", 200 << 20},
           {256, {1024, 4096, 1024, 8}, "a100:1x2", 0}}) {
    PlanOptions options = {.optimizer = optim::AdamW{},
                           .devices = 2,
                           .device = DeviceKind::kCuda,
                           .cluster = cluster,
                           .memory = memory};
    const double least = least_by_enumeration(batch, widths, options);
    options.mode = Mode::kAuto;
    const Plan found = plan(Products(batch, widths).loss, options);
    EXPECT_LE(found.step_seconds(), least * (1 + 1e-6)) << found;
    answers.insert(found.marks());
  }
  EXPECT_GE(answers.size(), 4) << "no one layout suits them all";
}

TEST(Search, IsNoWorseThanAnyRecipeThatFits) {
  models::Config config = models::preset("llama-1b");
  config.layers = 4;
  const PlanOptions base = {.optimizer = optim::AdamW{},
                            .clip_norm = 1,
                            .devices = 8,
                            .device = DeviceKind::kCuda,
                            .precision = Precision::kBf16Mixed,
                            .cluster = "a100:2x4"};
  PlanOptions options = base;
  options.mode = Mode::kAuto;
  const Plan found = plan(models::build(config).loss, options);
  EXPECT_EQ(plan(models::build(config).loss, options).to_string(), found.to_string());
  for (const int tp : {1, 2, 4, 8}) {
    for (int pp = 1; pp <= 4 && tp * pp <= 8; pp *= 2) {
      const models::LanguageModel model = models::build(config);
      const std::string text = fmt::format("dp=-1,tp={},pp={}", tp, pp);
      const models::Parallel parallel = models::parse_parallel(text, 8, config.batch);
      models::mark(model, parallel);
      options = base;
      options.num_micro_batches = parallel.num_micro_batches;
      EXPECT_LE(found.step_seconds(), plan(model.loss, options).step_seconds()) << text;
    }
  }
}

TEST(Search, CutsARecommendersTableAndNotItsDenseLayers) {
  const Graph graph;
  const Tensor table = graph.parameter("table", {1 << 22, 64}, init::normal(0.1));
  const Tensor dense = graph.parameter("dense", {512, 512}, init::normal(0.1));
  const Tensor rows = ops::embedding(graph.input("ids", {32768, 8}, DType::kInt32), table);
  const Tensor hidden = ops::relu(ops::matmul(rows.reshape({32768, 512}), dense));
  const Plan found = plan(ops::square(hidden).mean(), {.optimizer = optim::AdamW{},
                                                       .devices = 4,
                                                       .mode = Mode::kAuto,
                                                       .device = DeviceKind::kCuda,
                                                       .cluster = "h100:1x4"});
  EXPECT_EQ(element_count(internal::shape_of(found.boxes(table, 1).at(0))), (1 << 22) * 64 / 4)
      << found;
  EXPECT_EQ(element_count(internal::shape_of(found.boxes(hidden, 1).at(0))), 32768 * 512 / 4)
      << found;
  for (const CollectiveInfo& each : found.collectives("backward"))
    EXPECT_NE(each.tensor, "table") << found;
}

TEST(Search, FindsBlocksAndUnequalStagesWithNoNames) {
  Shape widths(42, 1024);
  widths[0] = int64_t{20} * 1024;
  const Products model(1 << 18, widths);
  const Plan found = plan(model.loss, {.optimizer = optim::SGD{},
                                       .devices = 2,
                                       .num_micro_batches = 8,
                                       .mode = Mode::kAuto,
                                       .device = DeviceKind::kCuda,
                                       .virtual_stages = 1,
                                       .fixed = {.pp = 2}});
  EXPECT_GE(internal::PlanAccess::get(found).search->repeated_nodes, 36);
  int on_first = 0;
  for (const Tensor& weight : model.graph.parameters())
    on_first += found.boxes(weight, 0).empty() ? 0 : 1;
  // The first product has no gradient for its input, so it counts as about 13 of the 40 others.
  EXPECT_NEAR(on_first, 1 + (40 - 13) / 2.0, 2) << found;
}

TEST(Search, KeepsToMarksAndToWhatIsFixed) {
  const Products model(64, {2048, 2048, 2048, 2048});
  model.products[1].shard({{1, 2}, {2, 2}}).recompute(false);
  PlanOptions options = {
      .optimizer = optim::AdamW{},
      .devices = 4,
      .mode = Mode::kAuto,
      .device = DeviceKind::kCuda,
      .fixed = {.num_micro_batches = 2, .recompute = Recompute::kFull, .zero = 0}};
  const Plan found = plan(model.loss, options);
  EXPECT_THAT(found.boxes(model.graph.tensor("w2"), 2),
              ::testing::ElementsAre(Box{{1024, 2048}, {0, 1024}}));
  EXPECT_EQ(found.options().num_micro_batches, 2);
  EXPECT_THAT(found.marks(), ::testing::Not(HasSubstr("\"p2\"): p.recompute")));
  options.fixed = {.pp = 3};
  EXPECT_THAT([&] { plan(model.loss, options); }, refuses<PlanError>("pp=3", "4 device"));
}

TEST(Search, LeavesABatchNormsBatchInOnePiece) {
  const Graph graph;
  const Tensor h =
      ops::matmul(graph.input("x", {4096, 16}), graph.parameter("w", {16, 512}, init::normal(0.3)));
  const Tensor loss = ops::tanh(h - h.mean({0}, true)).max({1}).mean();
  const int64_t plain = plan(loss, {.optimizer = optim::SGD{}}).peak_bytes();
  const PlanOptions options = {.optimizer = optim::SGD{}, .mode = Mode::kAuto, .memory = plain / 2};
  EXPECT_THAT([&] { plan(loss, options); },
              refuses<PlanError>("no plan fits", "num_micro_batches=1", "devices"));
}

TEST(Search, NamesTheNearestMissAndTheFewestDevicesThatWouldFit) {
  // Weights, gradients and two moments are 256 MiB, so 3 devices cannot be enough.
  const Products model(8, {2048, 2048, 2048, 2048, 2048});
  PlanOptions options = {
      .optimizer = optim::AdamW{}, .devices = 2, .mode = Mode::kAuto, .memory = 70 << 20};
  EXPECT_THAT([&] { plan(model.loss, options); },
              refuses<PlanError>("The nearest is", "One fits on 4 devices"));
  options.devices = 4;
  EXPECT_LE(plan(model.loss, options).peak_bytes(), options.memory);
  options.mode = Mode::kSemiAuto;
  EXPECT_THAT([&] { plan(model.loss, options); }, refuses<PlanError>("70.0 MiB", "auto"));
}

TEST(Search, MarksThatContradictEachOtherAreBothNamed) {
  const Products model(8, {8, 8, 8});
  const PlanOptions options = {.optimizer = optim::SGD{}, .devices = 4, .mode = Mode::kAuto};
  model.products[0].set_stage(1);
  model.products[1].set_stage(0);
  EXPECT_THAT([&] { plan(model.loss, options); }, refuses<PlanError>("\"p1\"", "\"p2\""));
  model.products[0].set_stage(0).shard({{4, 1}, {1, 1}});
  model.products[1].set_stage(1);
  EXPECT_THAT([&] { plan(model.loss, options); }, refuses<PlanError>("\"p1\"", "\"p2\""));
}

}  // namespace
}  // namespace shardwright::testing
