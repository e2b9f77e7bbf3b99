// Each op's value and gradients against PyTorch's. op_results.py has the same cases, by name.
#include "core/ops.h"

#include <fmt/format.h>

#include <set>

#include "core/graph.h"
#include "core/op.h"
#include "parallel/planned.h"
#include "tests/oracle/oracle.h"

namespace shardwright::internal {
namespace {

using In = const Tensors&;
using Cases = std::map<std::string, std::function<Tensors(In)>>;

// The outputs, as expressions of the inputs `x`.
#define OUTPUTS(...) [](In x) { return Tensors{__VA_ARGS__}; }
#define CASE(function, ...) Cases::value_type(#function, OUTPUTS(__VA_ARGS__))
#define UNARY(function) CASE(function, ops::function(x[0]))
#define BINARY(function) CASE(function, ops::function(x[0], x[1]))
#define REDUCTION(function)                                                                  \
  CASE(function, x[0].function(), ops::function(x[0], {0}), ops::function(x[0], {-1}, true), \
       x[0].function({0, 2}))

const Cases kCases = {
    UNARY(identity),
    UNARY(negative),
    UNARY(abs),
    UNARY(square),
    UNARY(sqrt),
    UNARY(rsqrt),
    UNARY(exp),
    UNARY(log),
    UNARY(sin),
    UNARY(cos),
    UNARY(erf),
    UNARY(tanh),
    UNARY(sigmoid),
    UNARY(relu),
    UNARY(silu),
    UNARY(gelu),
    BINARY(add),
    BINARY(subtract),
    BINARY(multiply),
    BINARY(divide),
    BINARY(pow),
    BINARY(maximum),
    BINARY(minimum),
    BINARY(equal),
    BINARY(not_equal),
    BINARY(less),
    BINARY(less_equal),
    BINARY(greater),
    BINARY(greater_equal),
    BINARY(mse_loss),
    BINARY(embedding),
    BINARY(matmul),
    BINARY(rms_norm),
    BINARY(cross_entropy),
    REDUCTION(sum),
    REDUCTION(mean),
    REDUCTION(max),
    REDUCTION(min),
    {"gelu_tanh", OUTPUTS(ops::GeLU()(x[0]))},
    {"saturated", OUTPUTS(ops::sigmoid(x[0]), ops::tanh(x[0]), ops::silu(x[0]), ops::GeLU()(x[0]))},
    {"pow_whole", OUTPUTS(ops::pow(x[0], 3), ops::pow(x[0], 0))},
    {"numbers", OUTPUTS(-(2 - x[0]) / 3 + 0.1 * x[0] + 1 / (x[0] + 5))},
    {"scalar_tensor", OUTPUTS(x[0] * x[1])},
    {"where", OUTPUTS(ops::where(x[0], x[1], x[2]))},
    {"cast", OUTPUTS(ops::cast(x[0], DType::kInt32), x[0].astype(DType::kBool),
                     x[0].astype(DType::kFloat64) * x[1].astype(DType::kFloat64))},
    {"dropout_none", OUTPUTS(ops::dropout(x[0], 0))},
    {"dropout_all", OUTPUTS(ops::dropout(x[0], 1))},
    {"reshape", OUTPUTS(ops::reshape(x[0], {4, -1}))},
    {"transpose", OUTPUTS(ops::transpose(x[0], {1, 2, 0}), x[0].transpose())},
    {"transpose_reshape", OUTPUTS(x[0].transpose({1, 0, 2}).reshape({6, 4}))},
    {"broadcast_to", OUTPUTS(ops::broadcast_to(x[0], {2, 3, 4}))},
    {"narrow", OUTPUTS(ops::narrow(x[0], 1, 2, 3))},
    {"split", [](In x) { return ops::split(x[0], 3, -1); }},
    {"concat", OUTPUTS(ops::concat(x, 1))},
    {"gather", OUTPUTS(ops::Gather(1)(x[0], x[1]))},
    {"matmul_ta", OUTPUTS(ops::MatMul(true, false)(x[0], x[1]))},
    {"matmul_tb", OUTPUTS(ops::MatMul(false, true)(x[0], x[1]))},
    {"matmul_ta_tb", OUTPUTS(ops::MatMul(true, true)(x[0], x[1]))},
    {"matmul_broadcast", OUTPUTS(ops::matmul(x[0], x[1]))},
    {"matmul_vectors",
     OUTPUTS(ops::matmul(x[0], x[1]), ops::matmul(x[1], x[0]), ops::matmul(x[1], x[1]))},
    {"matmul_bias", OUTPUTS(ops::matmul(x[0], x[1]) + x[2])},
    {"softmax", OUTPUTS(ops::softmax(x[0]), ops::softmax(x[0], 0))},
    {"softmax_large", OUTPUTS(ops::softmax(x[0]))},
    {"layer_norm", OUTPUTS(ops::layer_norm(x[0], x[1], x[2]))},
    {"layer_norm_eps", OUTPUTS(ops::layer_norm(x[0], x[1], x[2], 0.5))},
    {"rms_norm_eps", OUTPUTS(ops::rms_norm(x[0], x[1], 0.5))},
    {"cross_entropy_large", OUTPUTS(ops::cross_entropy(x[0], x[1]))},
    {"cross_entropy_ignore", OUTPUTS(ops::cross_entropy(x[0], x[1], 1))},
    {"rotary", OUTPUTS(ops::rotary(x[0], x[1], x[2]))},
    {"attention", OUTPUTS(ops::attention(x[0], x[1], x[2]))},
    {"attention_causal", OUTPUTS(ops::attention(x[0], x[1], x[2], true))},
    {"attention_grouped", OUTPUTS(ops::attention(x[0], x[1], x[2], true))},
    {"attention_scale", OUTPUTS(ops::attention(x[0], x[1], x[2], false, 1.5))},
    {"attention_long", OUTPUTS(ops::attention(x[0], x[1], x[2], true))},
};

// Ops that users cannot apply. Gradients, expansions and optimizers reach them.
const std::set<std::string> kInternalOps = {
    "Accumulate", "AdamW", "AttentionGrad", "Einsum", "FirstValue", "Full",
    "Input",      "Iota",  "Neutral",       "Once",   "Pad",        "Parameter",
    "Random",     "SGD",   "ScatterAdd",    "State",  "Transfer",   "Turn"};

const Arrays& stored() {
  static const Arrays kStored = stored_results("ops");
  return kStored;
}

// Cases side by side in one graph. The loss is a weighted sum of all their outputs.
class CaseGraph {
 public:
  // The parameter gives an optimizer something to train where no input has a gradient.
  explicit CaseGraph(DType dtype)
      : dtype_(dtype), outputs_{graph_.parameter("base", Array(dtype, {}))} {}

  void add(const std::string& name) {
    Tensors inputs;
    for (int i = 0; stored().contains(fmt::format("{}/x{}", name, i)); ++i) {
      inputs.push_back(source(fmt::format("{}/x{}", name, i), fmt::format("{}/dx{}", name, i)));
    }
    const Tensors results = kCases.at(name)(inputs);
    ASSERT_FALSE(stored().contains(fmt::format("{}/y{}", name, results.size())));
    for (size_t i = 0; i < results.size(); ++i) {
      const std::string weights = fmt::format("{}/dy{}", name, i);
      const Tensor dy = feed(weights, pattern(weights, results[i].shape()).cast(dtype_));
      outputs_[0] = outputs_[0] + (results[i].astype(dtype_) * dy).sum();
      output_keys_[output_name(outputs_.size())] = fmt::format("{}/y{}", name, i);
      outputs_.push_back(results[i]);
    }
  }

  void check(const Backend& backend) const {
    SCOPED_TRACE(backend.name());
    LocalJob job = backend.job(outputs_, {.optimizer = optim::SGD{}});
    job.run(feeds_, false);
    compare(job.read(PortKind::kOutput), output_keys_);
    compare(job.read(PortKind::kGradient), gradient_keys_);
  }

  const Graph& graph() const { return graph_; }

 private:
  Tensor feed(const std::string& name, const Array& value) {
    feeds_[name] = value;
    return graph_.input(name, value.shape(), value.dtype(), std::nullopt);
  }

  Tensor source(const std::string& key, const std::string& gradient_key) {
    const Array& value = stored().at(key);
    if (!is_float(value.dtype())) return feed(key, value);
    if (!stored().contains(gradient_key)) return feed(key, value.cast(dtype_));
    gradient_keys_[key] = gradient_key;
    return graph_.parameter(key, value.cast(dtype_));
  }

  void compare(const Arrays& actual, const std::map<std::string, std::string>& keys) const {
    const double tolerance = dtype_ == DType::kFloat64 ? 1e-13 : 1e-5;
    for (const auto& [name, key] : keys) {
      const Array& expected = stored().at(key);
      EXPECT_TRUE(is_near(actual.at(name), expected, tolerance * largest_magnitude(expected)))
          << key;
      if (!is_float(expected.dtype())) {
        EXPECT_EQ(actual.at(name).dtype(), expected.dtype()) << key;
      }
    }
  }

  DType dtype_;
  Graph graph_;
  Tensors outputs_;
  Arrays feeds_;
  // From the job's names to the stored ones.
  std::map<std::string, std::string> output_keys_;
  std::map<std::string, std::string> gradient_keys_;
};

CaseGraph all_cases(DType dtype) {
  CaseGraph cases(dtype);
  for (const auto& [name, function] : kCases) cases.add(name);
  return cases;
}

TEST(OpsAgainstPyTorch, EveryPublicOpHasACase) {
  std::set<std::string> covered = kInternalOps;
  for (const Primitive& primitive : all_cases(DType::kFloat32).graph().primitives())
    covered.insert(primitive.name());
  for (const Op& op : builtin_ops()) EXPECT_TRUE(covered.contains(op.name)) << op.name;
  for (const auto& [key, array] : stored())
    EXPECT_TRUE(kCases.contains(key.substr(0, key.find('/')))) << key;
}

TEST(OpsAgainstPyTorch, EachAloneOnTheReferenceDevice) {
  for (const auto& [name, function] : kCases) {
    SCOPED_TRACE(name);
    CaseGraph one(DType::kFloat64);
    one.add(name);
    EXPECT_NO_THROW(one.check({.compiled = false}));
    EXPECT_NO_THROW(one.check({.compiled = false, .fused_attention = false}));
  }
}

TEST(OpsAgainstPyTorch, CompiledInFloat64) {
  const CaseGraph cases = all_cases(DType::kFloat64);
  cases.check({});
  cases.check({.fused_attention = false});
}

TEST(OpsAgainstPyTorch, CompiledInFloat32) {
  const CaseGraph cases = all_cases(DType::kFloat32);
  cases.check({.dtype = DType::kFloat32});
  cases.check({.dtype = DType::kFloat32, .fused_attention = false});
}

// PyTorch draws other masks, so this checks the definition.
TEST(OpsAgainstPyTorch, DropoutKeepsItsShareAndScalesItUp) {
  const Graph graph;
  const Tensor y = ops::dropout(graph.parameter("x", {100, 100}, init::constant(3)), 0.25);
  LocalJob job = Backend().job({y.sum(), y}, {.optimizer = optim::SGD{}});
  job.run({}, false);
  const std::vector<double> values = job.read(PortKind::kOutput).at(output_name(1)).values();
  const std::vector<double> gradient = job.read(PortKind::kGradient).at("x").values();
  // Five standard deviations of a binomial count.
  EXPECT_NEAR(std::count(values.begin(), values.end(), 0), 2500, 217);
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_DOUBLE_EQ(values[i], values[i] == 0 ? 0 : 4);
    ASSERT_DOUBLE_EQ(gradient[i], values[i] / 3);
  }
}

}  // namespace
}  // namespace shardwright::internal
