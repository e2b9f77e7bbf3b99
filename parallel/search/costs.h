// What a part or an edge of a sketch costs under given cuts, by estimate.
#pragma once

#include "parallel/search/search_graph.h"

namespace shardwright::internal {

// What an axis of the device matrix is there to cut.
enum class AxisRole : uint8_t {
  kBatch,
  kExperts,            // Batched weights, and elsewhere the batch.
  kWeights,            // Those of every large product.
  kWeightsAndSamples,  // The same, and between products the samples.
  kSamples,            // Anything but the batch and the weights.
  kAnything,
};

struct MeshAxis {
  Axis axis;
  AxisRole role = AxisRole::kAnything;
};

// In the order in which they are settled.
using Mesh = std::vector<MeshAxis>;

// A part's cutting by each axis of a mesh.
using AxisShardings = std::vector<AxisSharding>;

struct ShardingCandidate {
  Mesh mesh;
  int micro_batches = 1;
  std::vector<AxisShardings> shardings;  // For each part.
};

// Seconds for one micro-batch.
struct Passes {
  double forward = 0;
  double backward = 0;

  double both() const { return forward + backward; }
  void add(const Passes& other, double times = 1) {
    forward += other.forward * times;
    backward += other.backward * times;
  }
};

// A rank's share of one weight.
struct WeightShare {
  double elements = 0;
  AxisList replicas;
  bool trained = false;
  bool narrowed = false;    // It has a 16-bit copy.
  bool first = false;       // No earlier node reads it.
  AxisList repeating = {};  // The axes whose ranks all compute the same gradient for it.
};

// Sizes are a rank's bytes for one micro-batch.
struct PartCost {
  bool possible = true;  // Whether layouts can say these cuts.
  Passes compute;
  Passes communication;
  double weight_gradient = 0;  // The seconds of the backward pass that no other stage waits for.
  absl::InlinedVector<double, 1> output_bytes;
  std::array<double, 2> saved = {};  // As Use::kept.
  double saved_for_weights = 0;
  double transient = 0;
  absl::InlinedVector<WeightShare, 1> weights;
};

struct EdgeCost {
  Passes communication;
  double hidden =
      0;             // The part of its backward pass that runs beside the reader's weight gradient.
  double saved = 0;  // A second copy of the value, in the reader's layout.
};

struct Zero {
  int level = 0;
  int group = 0;
};

// Seconds and bytes.
struct WeightCost {
  Passes beside;  // Transfers in each micro-batch, which run beside its kernels.
  double summing = 0;
  double step_communication = 0;
  double step_compute = 0;
  double persistent = 0;
  double gradients = 0;
  double transient = 0;
};

class Estimator {
 public:
  Estimator(const SearchGraph& search_graph, const PlanOptions& options, const Timing& timing);

  const SearchGraph& search_graph() const { return search_graph_; }
  const Timing& timing() const { return timing_; }

  PartCost cost(const Part& part, const AxisShardings& shardings,
                const ShardingCandidate& candidate_sharding) const;
  EdgeCost cost(const Edge& edge, const AxisShardings& from, const AxisShardings& to,
                const ShardingCandidate& candidate_sharding) const;
  WeightCost cost(const WeightShare& weight, Zero zero, int micro_batches) const;

 private:
  const SearchGraph& search_graph_;
  const Timing& timing_;
  double weight_width_;
  double states_ = 0;  // The optimizer's tensors for each weight.
  bool mixed_;
};

}  // namespace shardwright::internal
