// Every public op, planned for CUDA, against PyTorch's stored results.
#include "tests/cuda/harness.h"
#include "tests/oracle/op_cases.h"

namespace shardwright::internal {
namespace {

class Ops : public OnRunner {
 protected:
  static void check(const std::string& family, Precision precision) {
    CaseGraph all(DType::kFloat32);
    for (const OpCase& one : op_cases(family)) all.add(one);
    all.check([] { return make_device(GetParam()); },
              {.device = DeviceKind::kCuda, .precision = precision});
  }
};

INSTANTIATE_TEST_SUITE_P(, Ops, ::testing::Values(Runner::kInterpreter, Runner::kGpu), runner_name);

TEST_P(Ops, AgreeWithPyTorchInFloat32) {
  for (const std::string& family : op_families())
    EXPECT_NO_THROW(check(family, Precision::kFp32)) << family;
}

TEST_P(Ops, MatmulsAndLayersAgreeInMixedPrecision) {
  for (const char* family : {"products", "layers", "structure"})
    EXPECT_NO_THROW(check(family, Precision::kBf16Mixed)) << family;
}

}  // namespace
}  // namespace shardwright::internal
