// Planning: from a marked graph to the work of every rank.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/device/device_choice.h"
#include "core/device/gpu_facts.h"
#include "core/graph/degrees.h"
#include "core/graph/tensor.h"
#include "core/optim/optim.h"

namespace shardwright {

namespace internal {
struct Planned;
struct PlanAccess;
}  // namespace internal

enum class Mode : uint8_t {
  kSemiAuto,      // Marks are obeyed, and the other primitives follow their neighbours.
  kAuto,          // Marks are obeyed, and all else is searched for the least step time.
  kDataParallel,  // `shard` and `set_stage` are ignored; everything is batch-parallel.
  kStandAlone,    // They are ignored, and the plan is for one device.
};

constexpr int kMaxDevices = 65536;
constexpr int kMaxMicroBatches = 4096;
constexpr int kMaxVirtualStages = 64;

struct PlanOptions {
  std::optional<optim::Optimizer> optimizer = std::nullopt;  // None for a forward-only plan.
  double clip_norm = 0;                                      // 0 for no clipping.
  int devices = 1;
  // The layout, as `--parallel` takes it: "dp=2,tp=2,zero=3", or "auto". By default it is the one
  // that the graph's model was built with, if any. Any other option that is not its default wins
  // over it. While `devices` is 1, the degrees decide the device count.
  std::string parallel = {};
  int num_micro_batches = 1;  // Gradients are accumulated over them.
  Mode mode = Mode::kSemiAuto;
  PipelineSchedule pipeline_schedule = PipelineSchedule::kOneFOneB;
  // If none is given, the plan is for the CPU, and on a host with a GPU `launch` and `forward`
  // plan again for that.
  DeviceChoice device = {};
  Precision precision = Precision::kFp32;
  bool fused_attention = true;
  // Whether a GPU must repeat its results bit for bit, at some cost in time. A CPU always does.
  bool deterministic = false;
  // The level of ZeRO. At 1, ranks that would hold the same parameter each store a shard of it and
  // of its optimizer's state, and gather it once a step. At 2 they also hold whole gradients only
  // briefly. At 3, which is FSDP, the same goes for whole weights.
  int zero = 0;
  int zero_group = 0;  // The most ranks that share one copy; 0 for all.
  // How many stages each pipeline rank runs: with n pipeline ranks, stage s is on s % n. 0 means 1,
  // or under kInterleaved the fewest that let the devices divide among the pipeline ranks.
  int virtual_stages = 0;
  // The machines that times are predicted for: "h100:8x8", or a cluster's file. By default nodes
  // of 8 of `gpu`, or a CPU core for each rank.
  std::string cluster = {};
  // The most that `peak_bytes` may be, or 0 for no limit but that of the cluster in kAuto.
  int64_t memory = 0;
  // Choices that neither kAuto nor `parallel` may change, even where they are the defaults. Any
  // option above that is not its default is fixed too.
  Degrees fixed = {};
  // For a library, the expansion that its nodes take unless they are marked, as {"blas", "pure"}.
  std::map<std::string, std::string> expansions = {};
  // The GPU that a plan with no `cluster` is for; by default an H100. Its architecture decides
  // which kernels there are, and its memory is the limit in kAuto. A plan's own options have its
  // cluster's.
  std::optional<GpuFacts> gpu = std::nullopt;
  bool devices_given = false;  // Makes a `devices` of 1 win over the layout's count too.
  // With kBFloat16, the optimizer's state is stored in that type, by stochastic rounding. Otherwise
  // it has its parameter's type.
  DType optimizer_dtype = DType::kFloat32;
};

struct CollectiveInfo {
  // "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "send".
  std::string kind;
  std::string tensor;
  std::vector<std::vector<int>> groups;
};

// Work that a plan does in a slower or larger way than it could.
struct SlowPath {
  // "float32_matmul", "misaligned_matmul", "blockwise_attention", "dense_attention_mask",
  // "unrecognized_attention", "whole_logits", "convolution_layout", "wide_frozen_weight" or
  // "library_fallback".
  std::string kind;
  std::string node;      // The first node that takes it.
  int count = 1;         // How many nodes take it for the same reason, as one in each layer does.
  std::string location;  // "train.py:41", or empty if the user's line is not known.
  std::string why;
  std::string remedy;
  // Its predicted cost over the fast path on one rank, for all those nodes: in a step's time, and
  // in memory. Either is 0 if it has none.
  double extra_seconds = 0;
  int64_t extra_bytes = 0;

  // All of that on one line.
  std::string to_string() const;
};

// A checked plan. It does not change when its graph is marked again.
class Plan {
 public:
  const PlanOptions& options() const;
  int devices() const;
  int stages() const;

  // The parts of a tensor that a rank holds, over all micro-batches; none off the tensor's stage.
  std::vector<Box> boxes(const Tensor& tensor, int rank) const;

  // The collectives of "prologue", "forward", "backward" or "epilogue", in order.
  std::vector<CollectiveInfo> collectives(std::string_view phase) const;

  // The size of the fullest rank's arena.
  int64_t peak_bytes() const;

  const std::vector<std::string>& warnings() const;
  // The costliest comes first.
  std::vector<SlowPath> slow_paths() const;

  // For each node: its stage, sharding, local shape, collectives, and why.
  std::string to_string() const;

  // Predicted, for the cluster of its options.
  double step_seconds() const;
  // "dp=2,tp=2,pp=1,...", as `--parallel` takes it.
  std::string parallel() const;
  // Where time and memory go, and which plans a search passed over.
  std::string explain() const;
  // The same as one page, with the pipeline's timeline, memory over time and the graph.
  std::string to_html() const;
  // Python that gives the graph these marks, and the arguments with which they give this plan.
  std::string marks() const;
  // Writes its marks and choices, for `load_plan` and `shardwright train --plan`.
  void save(const std::filesystem::path& path) const;

 private:
  friend struct internal::PlanAccess;
  explicit Plan(std::shared_ptr<const internal::Planned> planned) : planned_(std::move(planned)) {}

  std::shared_ptr<const internal::Planned> planned_;
};

std::ostream& operator<<(std::ostream& stream, const Plan& plan);

// With an optimizer, plans a training step on `outputs[0]`, a scalar loss. Throws a PlanError that
// names the node, the user's line, the rule broken and what would work.
Plan plan(const std::vector<Tensor>& outputs, const PlanOptions& options = {});
Plan plan(const Tensor& loss, const PlanOptions& options = {});

// The saved plan of the same graph, with no search. Of `options` it takes the optimizer and its
// dtype, the clipping, the cluster and the memory. Another graph's plan is a ValueError.
Plan load_plan(const std::filesystem::path& path, const std::vector<Tensor>& outputs,
               const PlanOptions& options = {});

}  // namespace shardwright
