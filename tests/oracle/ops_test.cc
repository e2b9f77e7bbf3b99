// Each op's value, result type and gradients against PyTorch's, whole and under each sharding.
#include "core/ops/ops.h"

#include <set>

#include "core/op/catalog.h"
#include "core/op/op.h"
#include "core/op/rule.h"
#include "kernels/devices.h"
#include "parallel/planned.h"
#include "tests/oracle/op_cases.h"

namespace shardwright::internal {
namespace {

struct Trial {
  Strategy strategy;
  int devices = 1;
  // A dimension that is several indices shares its count out, and may leave some to one that
  // cannot be sharded.
  bool may_be_refused = false;
};

Trial axis_sharding(const Rule& rule, const std::map<int, int>& counts) {
  Trial trial;
  for (const auto& [index, count] : counts) trial.devices *= count;
  for (const Rule::Dims& dims : rule.inputs) {
    Shape sharding(dims.size(), 1);
    for (size_t d = 0; d < dims.size(); ++d) {
      for (int index : dims[d]) sharding[d] *= counts.contains(index) ? counts.at(index) : 1;
      trial.may_be_refused |= sharding[d] > 1 && dims[d].size() > 1;
    }
    trial.strategy.emplace_back(sharding);
  }
  return trial;
}

// Each index that the op lets a strategy shard, in two and in three, and then two of them at once.
std::vector<Trial> trials_of(const Tensor& result) {
  const Ir& ir = *TensorAccess::ir(result);
  const Rule rule = rule_of(ir, ir.producer(TensorAccess::value(result)));
  std::set<int> indices;
  for (const Rule::Dims& dims : rule.inputs) {
    for (const std::vector<int>& dim : dims) indices.insert(dim.begin(), dim.end());
  }
  std::erase_if(indices, [&](int index) { return !rule.indices[index].shardable; });
  std::vector<Trial> trials;
  for (int index : indices) {
    for (int count : {2, 3}) trials.push_back(axis_sharding(rule, {{index, count}}));
  }
  if (indices.size() > 1) {
    trials.push_back(axis_sharding(rule, {{*indices.begin(), 2}, {*indices.rbegin(), 2}}));
  }
  return trials;
}

class Family : public ::testing::TestWithParam<std::string> {
 protected:
  static void check_compiled(DType wide) {
    CaseGraph all(wide);
    for (const OpCase& one : op_cases(GetParam())) all.add(one);
    all.check({});
    // tests/parallel/attention_test.cc compiles blockwise attention in float64.
    if (has_attention(all) && wide == DType::kFloat32) all.check({}, {.fused_attention = false});
  }

  static bool has_attention(const CaseGraph& cases) {
    return cases.graph().to_string().find("Attention") != std::string::npos;
  }
};

TEST_P(Family, EachAloneOnTheReferenceDevice) {
  for (const OpCase& one : op_cases(GetParam())) {
    const auto check = [&] {
      CaseGraph alone(DType::kFloat64);
      alone.add(one);
      alone.check(make_reference_device);
      if (!has_attention(alone)) return;
      alone.check(make_reference_device, {.fused_attention = false});
      alone.check(make_reference_device, {.expansions = {{"dnn", "pure"}}});
    };
    EXPECT_NO_THROW(check()) << one.call;
  }
}

TEST_P(Family, UnderEachSharding) {
  for (const OpCase& one : op_cases(GetParam())) {
    CaseGraph alone(DType::kFloat64);
    const Tensor result = alone.add(one).at(0);
    for (const Trial& trial : trials_of(result)) {
      SCOPED_TRACE("sharded as " + to_string(trial.strategy));
      result.primitive().shard(trial.strategy);
      try {
        alone.check(make_reference_device, {.devices = trial.devices});
      } catch (const PlanError& error) {
        EXPECT_TRUE(trial.may_be_refused) << one.call << ": " << error.what();
      } catch (const std::exception& error) {
        ADD_FAILURE() << one.call << ": " << error.what();
      }
    }
  }
}

TEST_P(Family, CompiledInFloat64) { check_compiled(DType::kFloat64); }

TEST_P(Family, CompiledInFloat32) { check_compiled(DType::kFloat32); }

INSTANTIATE_TEST_SUITE_P(OpsAgainstPyTorch, Family, ::testing::ValuesIn(op_families()),
                         [](const auto& info) { return info.param; });

TEST(OpsAgainstPyTorch, EveryPublicOpHasACase) {
  std::set<std::string> covered;
  for (const std::string& family : op_families()) {
    CaseGraph all(DType::kFloat32);
    for (const OpCase& one : op_cases(family)) all.add(one);
    for (const Primitive& primitive : all.graph().primitives()) covered.insert(primitive.name());
  }
  for (const Callable& op_class : catalog().classes) {
    // An assignment has no value to compare but its input. Its effects have tests of their own.
    if (op_class.name.starts_with("Assign")) continue;
    EXPECT_TRUE(covered.contains(op_class.name)) << op_class.name;
  }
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
