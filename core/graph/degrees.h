// The large choices of how a job is spread.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwright {

enum class PipelineSchedule : uint8_t {
  kGPipe,        // Every forward pass, and then every backward pass.
  kOneFOneB,     // They alternate, so few micro-batches are in memory at once.
  kInterleaved,  // The same, where a block of ranks may run several stages.
  kZeroBubble,   // The same, with the weights' gradients put off to fill idle time.
};

enum class Recompute : uint8_t {
  kNone,
  kSelective,  // Norms and activation functions.
  kFull,       // Everything but each block's input.
};

// Each is empty where it is left to the planner. The first five multiply to the device count.
struct Degrees {
  std::optional<int> dp = std::nullopt;   // Cuts the batch.
  std::optional<int> tp = std::nullopt;   // Cuts the weights.
  std::optional<int> pp = std::nullopt;   // Blocks of ranks in the pipeline.
  std::optional<int> cp = std::nullopt;   // Cuts each sample, as along its sequence.
  std::optional<int> ep = std::nullopt;   // Cuts the experts, and elsewhere the batch.
  std::optional<bool> sp = std::nullopt;  // Whether tp's ranks share the work between products.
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

// "dp=2,tp=2,pp=1,num_micro_batches=1,recompute=none", and then whatever else is not as usual.
std::string describe(const Degrees& degrees);

}  // namespace internal
}  // namespace shardwright
