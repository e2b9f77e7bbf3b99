// The degrees of parallelism, and the other large choices of how a job is distributed.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwright {

enum class PipelineSchedule : uint8_t {
  kGPipe,        // Every forward pass, and then every backward pass.
  kOneFOneB,     // Forward and backward passes alternate, so few micro-batches are in memory.
  kInterleaved,  // 1F1B where a pipeline rank may run several virtual stages.
  kZeroBubble,   // 1F1B with the weights' gradients deferred to fill idle time.
};

// How much activation checkpointing recomputes in the backward pass.
enum class Recompute : uint8_t {
  kNone,
  kSelective,  // Norms and activation functions.
  kFull,       // Everything but each layer's input.
};

// A choice is empty where it is left to the planner. The first five multiply to the device count.
struct Degrees {
  std::optional<int> dp = std::nullopt;   // Data parallelism shards the batch.
  std::optional<int> tp = std::nullopt;   // Tensor parallelism shards the weights.
  std::optional<int> pp = std::nullopt;   // Pipeline parallelism shards the layers.
  std::optional<int> cp = std::nullopt;   // Context parallelism shards each sequence.
  std::optional<int> ep = std::nullopt;   // Expert parallelism; elsewhere it shards the batch.
  std::optional<bool> sp = std::nullopt;  // Sequence parallelism among tp's ranks.
  std::optional<int> virtual_stages = std::nullopt;
  std::optional<int> num_micro_batches = std::nullopt;
  std::optional<int> micro_batch_size = std::nullopt;
  std::optional<Recompute> recompute = std::nullopt;
  std::optional<int> zero = std::nullopt;
  std::optional<int> zero_group = std::nullopt;
  std::optional<PipelineSchedule> pipeline_schedule = std::nullopt;
};

namespace internal {

constexpr std::array<std::string_view, 4> kScheduleNames = {"gpipe", "1f1b", "interleaved",
                                                            "zero_bubble"};
constexpr std::array<std::string_view, 3> kRecomputeNames = {"none", "selective", "full"};

inline std::string_view name_of(PipelineSchedule schedule) {
  return kScheduleNames.at(static_cast<size_t>(schedule));
}
inline std::string_view name_of(Recompute recompute) {
  return kRecomputeNames.at(static_cast<size_t>(recompute));
}

// "dp=2,tp=2,pp=1,num_micro_batches=1,recompute=none", and then the other choices that are not
// defaults.
std::string describe(const Degrees& degrees);

}  // namespace internal
}  // namespace shardwright
