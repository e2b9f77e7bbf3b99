// The mini presets against the PyTorch models of model_results.py, over three AdamW steps.
#include <fmt/format.h>

#include <cmath>

#include "models/language_model.h"
#include "tests/oracle/oracle.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kBatch = 3;
constexpr int64_t kSeq = 12;
constexpr int64_t kSteps = 3;
constexpr int64_t kSamples = 8;
constexpr int64_t kDigestSize = 3 + kSamples;

Arrays first_weights(const Graph& graph) {
  Arrays weights;
  for (const Tensor& parameter : graph.parameters()) {
    const std::string name = parameter.name();
    const bool is_gain = parameter.ndim() == 1 && name.ends_with("weight");
    std::vector<double> values = pattern(name, parameter.shape()).values();
    for (double& value : values) value = value / 8 + (is_gain ? 1 : 0);
    weights[name] = Array(DType::kFloat32, parameter.shape(), values);
  }
  return weights;
}

Array token_ids(const std::string& name, int64_t ignored_below = 0) {
  std::vector<double> ids = pattern(name, {kBatch, kSeq}).values();
  for (double& id : ids) {
    id = std::floor((id + 1) * 128);
    if (id < static_cast<double>(ignored_below)) id = -100;
  }
  return {DType::kInt32, {kBatch, kSeq}, ids};
}

Array digest(const Array& array) {
  static const std::vector<double> kDirection = pattern("digest", {1 << 18}).values();
  const std::vector<double> x = array.values();
  double sum = 0;
  double squares = 0;
  double projection = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    sum += x[i];
    squares += x[i] * x[i];
    projection += x[i] * kDirection.at(i);
  }
  const auto count = static_cast<double>(x.size());
  std::vector<double> values = {sum / count, std::sqrt(squares / count),
                                projection / std::sqrt(count)};
  for (int64_t i = 0; i < kSamples; ++i) values.push_back(x[i * (x.size() - 1) / (kSamples - 1)]);
  return {DType::kFloat64, {1, kDigestSize}, values};
}

class Comparison {
 public:
  Comparison(std::string preset, const Backend& backend)
      : preset_(std::move(preset)),
        backend_(backend),
        tolerance_(backend.dtype == DType::kFloat64 ? 1e-9 : 1e-4) {}

  void run() const {
    SCOPED_TRACE(backend_.name());
    models::Config config = models::preset(preset_);
    config.batch = kBatch;
    config.seq = kSeq;
    const models::LanguageModel model = models::build(config);
    LocalJob job = backend_.job({model.loss}, {optim::AdamW{1e-3, {0.9, 0.95}, 1e-6, 0.1}, 1.0});
    job.write(first_weights(model.graph));
    for (int64_t step = 1; step <= kSteps; ++step) {
      SCOPED_TRACE(fmt::format("step {}", step));
      job.run({{"tokens", token_ids(fmt::format("tokens{}", step))},
               {"targets", token_ids(fmt::format("targets{}", step), 32)}});
      const Arrays outputs = job.read(PortKind::kOutput);
      for (const char* name : {"$loss", "$grad_norm"}) {
        const double expected = stored(name).get(step - 1);
        EXPECT_NEAR(outputs.at(name).get(0), expected, tolerance_ * expected) << name;
      }
      compare(job.read(PortKind::kGradient), step - 1);
    }
    compare(job.read(PortKind::kParameter), kSteps);
  }

 private:
  const Array& stored(const std::string& name) const { return stored_.at(preset_ + "/" + name); }

  // Relative to the largest of them all, since a gradient such as a key bias's is only noise.
  void compare(const Arrays& tensors, int64_t row) const {
    const Box box = {{row, row + 1}, {0, kDigestSize}};
    EXPECT_EQ(tensors.size() + 2,
              std::count_if(stored_.begin(), stored_.end(),
                            [&](const auto& entry) { return entry.first.starts_with(preset_); }));
    double largest = 0;
    for (const auto& [name, array] : tensors)
      largest = std::max(largest, largest_magnitude(stored(name).slice(box)));
    for (const auto& [name, array] : tensors) {
      EXPECT_TRUE(is_near(digest(array), stored(name).slice(box), tolerance_ * largest)) << name;
    }
  }

  Arrays stored_ = stored_results("models");
  std::string preset_;
  Backend backend_;
  double tolerance_;
};

TEST(ModelsAgainstPyTorch, Gpt2InFloat64) { Comparison("gpt2-mini", {}).run(); }
TEST(ModelsAgainstPyTorch, LlamaInFloat64) { Comparison("llama-mini", {}).run(); }
TEST(ModelsAgainstPyTorch, Gpt2InFloat32) { Comparison("gpt2-mini", {DType::kFloat32}).run(); }
TEST(ModelsAgainstPyTorch, LlamaInFloat32) { Comparison("llama-mini", {DType::kFloat32}).run(); }
TEST(ModelsAgainstPyTorch, LlamaWithUnfusedAttention) {
  Comparison("llama-mini", {.fused_attention = false}).run();
}

}  // namespace
}  // namespace shardwright::internal
