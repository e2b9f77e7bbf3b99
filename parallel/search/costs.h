// Estimates of the time and memory of one part, edge or weight of a search graph, under given
// shardings. Whatever the planner decides by a policy (ZeRO, the bf16 weight cache, chunking of the
// head) is decided here by calling that same policy.
#pragma once

#include "parallel/chunking/policy.h"
#include "parallel/search/search_graph.h"
#include "parallel/sharding/zero.h"

namespace shardwright::internal {

// What an axis of the device mesh is there to shard.
enum class AxisRole : uint8_t {
  kBatch,              // Data parallelism.
  kExperts,            // Expert parallelism: batched weights, and elsewhere the batch.
  kWeights,            // Tensor parallelism: the weights of every large matmul.
  kWeightsAndSamples,  // The same with sequence parallelism between the matmuls.
  kSamples,            // Context parallelism: anything but the batch and the weights.
  kAnything,
};

struct MeshAxis {
  Axis axis;
  AxisRole role = AxisRole::kAnything;
};

// The axes are in the order in which their shardings are chosen.
using Mesh = std::vector<MeshAxis>;

// How each axis of a mesh shards one part.
using AxisShardings = std::vector<AxisSharding>;

struct ShardingCandidate {
  Mesh mesh;
  int micro_batches = 1;
  std::vector<AxisShardings> shardings;  // For each part.
};

// A figure, in seconds or bytes, for each pass over one micro-batch.
struct PerPass {
  double forward = 0;
  double backward = 0;

  double both() const { return forward + backward; }
  void add(const PerPass& other, double times = 1) {
    forward += other.forward * times;
    backward += other.backward * times;
  }
};

// A rank's share of one weight.
struct WeightShare {
  double elements = 0;
  AxisList replicas;  // The axes over which its gradient is summed.
  bool trained = false;
  bool narrowed = false;    // It has a 16-bit copy.
  bool first = false;       // No earlier node reads it.
  AxisList repeating = {};  // The axes whose ranks all compute the same gradient for it.
  bool is_half = false;     // It is frozen, and held in 16 bits.
  double states = 0;        // The bytes of the optimizer's state, over its own.
};

// Sizes are a rank's bytes for one micro-batch.
struct PartCost {
  bool possible = true;  // Whether layouts can express these shardings.
  PerPass compute;
  PerPass communication;
  double weight_gradient = 0;  // The seconds of the backward pass that no other stage waits for.
  absl::InlinedVector<double, 1> output_bytes;
  std::array<double, 2> saved = {};  // With no recomputation, and with selective recomputation.
  double saved_for_weights = 0;
  double transient = 0;
  absl::InlinedVector<WeightShare, 1> weights;
  // Set for the last matmul, if that gives large logits: the share of their rows that is in a
  // chunk.
  std::optional<double> head_share;
};

struct EdgeCost {
  PerPass communication;
  // The seconds of its backward pass that run beside the reader's weight gradient.
  double hidden = 0;
  double saved = 0;  // A second copy of the value, in the reader's layout.
};

// What one weight costs a rank.
struct WeightCost {
  // Seconds for each micro-batch.
  PerPass beside;           // Of transfers, which run beside its kernels.
  double accumulation = 0;  // To add its gradient's shard to the step's.
  // Seconds for each step.
  double step_communication = 0;
  double step_compute = 0;
  // Bytes.
  double persistent = 0;
  double gradients = 0;
  double transient = 0;
  // The figures above take the stage to have room for the bf16 weight cache. If it has none, the
  // cast takes so many more seconds in each step, and so many of the persistent bytes are not.
  double uncached_seconds = 0;
  double cached_bytes = 0;
};

class Estimator {
 public:
  Estimator(const SearchGraph& search_graph, const PlanOptions& options, const Timing& timing);

  const SearchGraph& search_graph() const { return search_graph_; }
  const Timing& timing() const { return timing_; }

  PartCost cost(const Part& part, const AxisShardings& shardings,
                const ShardingCandidate& candidate) const;
  EdgeCost cost(const Edge& edge, const AxisShardings& from, const AxisShardings& to,
                const ShardingCandidate& candidate) const;
  WeightCost cost(const WeightShare& weight, Zero zero, int micro_batches) const;

 private:
  double states_of(int weight) const;
  DType held_type_of(int weight) const;

  const SearchGraph& search_graph_;
  const Timing& timing_;
  double weight_width_;
  bool mixed_;
  HeadChunkLimits chunk_limits_;
  const Part* head_ = nullptr;  // The last matmul of a training step.
  // The bytes of a parameter's optimizer state over its own, and the parameters' values for which a
  // group makes that another number.
  double states_ = 0;
  std::map<int, double> other_states_;
};

}  // namespace shardwright::internal
