#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "kernels/emit/c_text.h"
#include "kernels/emit/cuda_prelude.h"
#include "kernels/generate.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kCoreThreads = 2048;
// With more inputs than this, a thread has enough loads in flight and no registers to spare.
constexpr size_t kMostDoubledInputs = 3;

// No pointer is `restrict`, because an output may be an input.
std::string parameters(const Call& call) {
  std::string text;
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    text += fmt::format("const {}* in{}, ", codegen::c_type(call.inputs[k].dtype), k);
  }
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    text += fmt::format("{}* out{}, ", codegen::c_type(call.outputs[k].dtype), k);
  }
  text += "char* workspace";
  for (size_t k = 0; k < call.arguments.size(); ++k) text += fmt::format(", long long arg{}", k);
  return text;
}

// `ahead` is that of `function_body`.
CudaSource source_of(const Call& call, const std::vector<codegen::Nest>& nests, int ahead) {
  CudaSource source{codegen::cuda_prelude(has_flag(call, "quick_math")), {}};
  for (const codegen::Nest& nest : nests) {
    if (nest.blocks > std::numeric_limits<int32_t>::max()) {
      throw ValueError(fmt::format("\"{}\" needs {} blocks, and a GPU launches at most 2^31 - 1.",
                                   call.name, nest.blocks));
    }
    // A profiler shows the entry's name.
    std::string entry = fmt::format("{}_{}", nest.pattern, source.launches.size());
    std::replace(entry.begin(), entry.end(), ' ', '_');
    source.text += fmt::format(
        "\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n"
        "  const int block = blockIdx.x, thread = threadIdx.x;\n{}}}\n",
        nest.threads, entry, parameters(call),
        codegen::function_body(nest, DeviceKind::kCuda, ahead));
    source.launches.push_back({entry,
                               {static_cast<uint32_t>(nest.blocks), 1, 1},
                               {static_cast<uint32_t>(nest.threads), 1, 1}});
  }
  return source;
}

// A streaming row is read twice, and only while few are under way is it still cached the second
// time.
CudaSource with_fewer_rows(CudaSource source, const std::vector<codegen::Nest>& nests, int rows) {
  for (size_t k = 0; k < nests.size(); ++k) {
    if (nests[k].pattern == "streaming row" && rows * nests[k].threads < kCoreThreads)
      source.launches[k].blocks_per_core = rows;
  }
  return source;
}

}  // namespace

CudaSource generate_cuda(const Call& call) {
  return source_of(call, codegen::lower_call(call, DeviceKind::kCuda), 0);
}

std::vector<CudaSource> generate_cuda_variants(const Call& call) {
  using codegen::PackSize;
  std::vector<CudaSource> variants;
  const auto add = [&](CudaSource variant) {
    if (std::ranges::find(variants, variant) == variants.end())
      variants.push_back(std::move(variant));
  };
  for (const PackSize pack : {PackSize::kUsual, PackSize::kHalf, PackSize::kDouble}) {
    if (pack == PackSize::kDouble && call.inputs.size() > kMostDoubledInputs) continue;
    const std::vector<codegen::Nest> nests = codegen::lower_call(call, DeviceKind::kCuda, pack);
    for (const int ahead : {0, 2}) {
      const CudaSource source = source_of(call, nests, ahead);
      add(source);
      for (const int rows : {2, 1}) add(with_fewer_rows(source, nests, rows));
    }
  }
  return variants;
}

}  // namespace shardwright::internal
