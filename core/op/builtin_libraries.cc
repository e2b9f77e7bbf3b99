// The libraries that the built-in ops belong to. The back ends and comm/ hold their expansions.
#include <fmt/format.h>

#include <algorithm>

#include "core/op/registry.h"

namespace shardwright::internal {
namespace {

constexpr DeviceKind kCpu = DeviceKind::kCpu;
constexpr DeviceKind kCuda = DeviceKind::kCuda;

std::string why_not_blas(const Site& site) {
  const auto is_real = [](const Site::Input& input) { return is_float(input.dtype); };
  return std::ranges::any_of(site.inputs, is_real) ? "" : "it multiplies only floats";
}

Expansion vendor(const char* name, DeviceKind device, std::string (*check)(const Site&) = nullptr) {
  return {name, {name}, device, check};
}

Library library(const char* name, std::vector<std::string> needs,
                const std::vector<std::string>& nodes, const std::vector<Expansion>& expansions) {
  Library made{name, std::move(needs)};
  for (const std::string& node : nodes)
    made.nodes.push_back({.name = node, .expansions = expansions});
  for (const Expansion& expansion : expansions) {
    if (expansion.environments == std::vector{expansion.name})
      made.environments.push_back({expansion.name});
  }
  return made;
}

}  // namespace

std::vector<Library> builtin_libraries() {
  const Expansion pure{kPure};
  const std::vector<std::string> collectives = {"all_reduce", "reduce",         "broadcast",
                                                "all_gather", "reduce_scatter", "all_to_all",
                                                "send",       "receive"};
  const Expansion by_blas{"BLAS", {"OpenBLAS"}, kCpu};
  // Whether cuDNN's attention applies depends on the GPU too, so the planner asks `why_not_cudnn`.
  Library dnn = library("dnn", {"blas"}, {"attention"}, {by_blas, vendor("cuDNN", kCuda), pure});
  dnn.nodes.push_back(
      {.name = "convolution", .expansions = {by_blas, vendor("cuDNN", kCuda), pure}});
  return {
      library("standard", {}, {"reduce", "copy", "fill", "transpose"}, {pure}),
      library(
          "blas", {}, {"matmul", "batched_matmul", "einsum"},
          {vendor("OpenBLAS", kCpu, why_not_blas), vendor("cuBLASLt", kCuda, why_not_blas), pure}),
      dnn,
      library("lapack", {}, {"getrf", "getrs", "getri", "potrf"},
              {vendor("LAPACKE", kCpu), vendor("cuSOLVER", kCuda)}),
      library("linalg", {"lapack", "blas"}, {"cholesky", "solve", "inv", "tensordot"},
              {{"composed"}}),
      library("mpi", {}, collectives, {vendor("OpenMPI", kCpu)}),
      library("nccl", {}, collectives, {vendor("NCCL", kCuda)}),
      library("pblas", {"blas", "mpi", "nccl"}, {"pgemm", "pgemv"}, {{"composed"}}),
  };
}

std::pair<const Library*, const LibraryNode*> library_of_op(const std::string& op) {
  static const std::vector<Library> kLibraries = builtin_libraries();
  static const auto kByOp = [] {
    const std::map<std::string, std::vector<std::string>> ops = {
        {"reduce", {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceAny", "ReduceAll"}},
        {"copy", {"Identity"}},
        {"fill", {"Full", "FullLike", "ZerosLike", "OnesLike"}},
        {"transpose", {"Transpose"}},
        {"matmul", {"MatMul", "Dense"}},
        {"batched_matmul", {"BatchMatMul"}},
        {"einsum", {"Einsum", "TensorDot", "Contract"}},
        {"attention", {"Attention", "PackedAttention"}},
        {"convolution", {"Conv", "ConvTranspose"}},
        {"getrf", {"Getrf", "Solve", "Inv"}},
        {"getrs", {"Getrs"}},
        {"getri", {"Getri"}},
        {"potrf", {"Potrf", "Cholesky"}}};
    std::map<std::string, std::pair<const Library*, const LibraryNode*>> map;
    for (const Library& library : kLibraries) {
      for (const LibraryNode& node : library.nodes) {
        if (!ops.contains(node.name)) continue;
        for (const std::string& name : ops.at(node.name)) map.try_emplace(name, &library, &node);
      }
    }
    return map;
  }();
  const auto found = kByOp.find(op);
  return found == kByOp.end() ? std::pair<const Library*, const LibraryNode*>() : found->second;
}

int64_t largest_cudnn_head(int architecture, bool with_gradient) {
  const int major = architecture / 10;
  if (major < 8) return 0;
  // Ampere and Blackwell have larger heads too, but no gradient for them.
  return major == 9 || (major <= 10 && !with_gradient) ? 256 : 128;
}

std::string why_not_cudnn(DType dtype, const Shape& query, bool packed, int64_t largest_head) {
  // cuDNN reads 16 bytes at a time.
  constexpr int64_t kAlignment = 8;
  // With a bias, a sequence that ends in half a tile of keys can get NaN for a gradient.
  constexpr int64_t kBiasTile = 128;
  if (largest_head == 0) return "the fused kernel needs an Ampere GPU or a later one";
  if (query.back() % kAlignment != 0 || query.back() > largest_head) {
    return fmt::format(
        "its heads are of size {}, and on this GPU the fused kernel needs a multiple of {} up to "
        "{}",
        query.back(), kAlignment, largest_head);
  }
  if (dtype != DType::kBFloat16) return "the fused kernel needs bfloat16, as under bf16-mixed";
  if (query[1] == 1) return "the fused kernel needs more than one position";
  if (packed && query[1] % kBiasTile != 0) {
    return fmt::format("it is packed over {} tokens, and the fused kernel needs a multiple of {}",
                       query[1], kBiasTile);
  }
  return "";
}

}  // namespace shardwright::internal
