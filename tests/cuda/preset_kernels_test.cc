// Every generated kernel of a preset's step, against its definition.
#include <algorithm>
#include <set>

#include "kernels/generate.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/model_calls.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kEnoughElements = 1 << 14;

// An entry is named for its template.
std::vector<std::string> templates_of(const Call& call) {
  std::vector<std::string> names;
  for (const CudaLaunch& launch : generate_cuda(call).launches) names.push_back(launch.entry);
  return names;
}

void narrow(View& view, const TermList& subscripts, const Compute& body) {
  for (size_t d = 0; d < subscripts.size(); ++d) {
    const Term& term = body.terms[subscripts[d]];
    if (term.code == Code::kIndex) view.shape[d] = body.extents[term.integer];
  }
}

// Strides stay as they are, so the call reads and writes a part of what it did.
Call with_extent(Call call, size_t index, int64_t extent) {
  call.body.extents[index] = extent;
  std::vector<int> loads(call.inputs.size());
  for (const Term& term : call.body.terms) {
    if (term.code == Code::kLoad) ++loads[term.integer];
  }
  for (const Term& term : call.body.terms) {
    if (term.code != Code::kLoad || loads[term.integer] > 1) continue;
    narrow(call.inputs[term.integer], term.args, call.body);
  }
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    narrow(call.outputs[k], call.body.stores[k].at, call.body);
  }
  call.workspace_bytes = generated_workspace_bytes(call, DeviceKind::kCuda);
  return call;
}

// Halves the outer extents for as long as the templates stay the same. The last index keeps its
// real width, unless it is the only one.
Call with_fewer_rows(Call call) {
  const std::vector<std::string> templates = templates_of(call);
  const size_t indices = call.body.extents.size();
  for (size_t index = 0; index < indices - (indices > 1 ? 1 : 0); ++index) {
    while (call.body.extents[index] > 1 && element_count(call.body.extents) > kEnoughElements) {
      Call smaller = with_extent(call, index, call.body.extents[index] / 2);
      if (templates_of(smaller) != templates) break;
      call = std::move(smaller);
    }
  }
  return call;
}

double tolerance_of(const Call& call) {
  const bool rounds = std::any_of(
      call.body.terms.begin(), call.body.terms.end(),
      [](const Term& t) { return t.code == Code::kCast && t.type == DType::kBFloat16; });
  return rounds ? 1e-2 : 1e-4;
}

class PresetKernels : public OnRunner {
 protected:
  // Returns the templates that it met.
  static std::set<std::string> check_every_kernel(const std::string& preset) {
    std::set<std::string> templates;
    for (const Call& real : distinct_kernels(preset)) {
      if (real.kind != CallKind::kGenerated) continue;
      const Call call = with_fewer_rows(real);
      // Positive, since some operands are variances.
      expect_like_reference(GetParam(), call, random_contents(call, 0.05), tolerance_of(call));
      for (const std::string& name : templates_of(call)) {
        templates.insert(name.substr(0, name.rfind('_')));
      }
    }
    return templates;
  }
};

INSTANTIATE_TEST_SUITE_P(, PresetKernels, ::testing::Values(Runner::kInterpreter, Runner::kGpu),
                         runner_name);

TEST_P(PresetKernels, Gpt2At124M) {
  EXPECT_THAT(check_every_kernel("gpt2-124m"),
              ::testing::IsSupersetOf({"pointwise", "resident_row", "streaming_row"}));
}

TEST_P(PresetKernels, LlamaMini) {
  EXPECT_THAT(check_every_kernel("llama-mini"),
              ::testing::IsSupersetOf({"pointwise", "resident_row"}));
}

}  // namespace
}  // namespace shardwright::internal
