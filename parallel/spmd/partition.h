// SPMD partitioning, as in GSPMD: from a graph for one device and its shardings to the one graph
// that every rank of a stage runs on its own shards.
//
// It visits the nodes in order, and compares the layout in which each input lies with the one that
// the node's sharding reads. The difference becomes a collective:
//
//     lies as              is read as      so it gets
//     [8, 4] partial sum   [8, 4]          an all-reduce
//     [8, 4] partial sum   [8/2, 4]        a reduce-scatter
//     [8/2, 4]             [8, 4]          an all-gather
//     [8/2, 4]             [8, 4/2]        an all-to-all
//
// A partial sum passes through linear ops unreduced, so that a sum of gradients needs one
// collective. A sum that is partial over the micro-batch axis is gradient accumulation. Each node
// also gets its place in the step: before, in or after the loop over micro-batches.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "parallel/plan/plan_data.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// When something happens in a step. A phase has several rounds if a pipeline rank runs several
// tasks in it. In the prologue and the epilogue, values pass between stages in both directions. In
// the loop, each virtual stage has a round; see parallel/pipeline/schedule.h.
struct ScheduleSlot {
  Phase phase = Phase::kPrologue;
  int round = 0;

  bool in_loop() const { return phase == Phase::kForward || phase == Phase::kBackward; }
  auto operator<=>(const ScheduleSlot&) const = default;
};

struct SpmdValue {
  DType dtype = DType::kFloat32;
  TensorLayout layout;
  int stage = 0;
  ScheduleSlot ready;
  int node = -1;     // None for a feed.
  int storage = -1;  // The value whose memory it is written over, if any.
  // As Value::order. See parallel/optimize/channels_last.h.
  std::vector<int> order = {};
};

struct RowLoop;

struct SpmdNode {
  Node node;  // Its inputs and outputs are SPMD values.
  NodeSharding sharding;
  ScheduleSlot schedule_slot;
  bool free = false;
  int transfer = -1;                              // Between stages, the node is on the sender's.
  std::shared_ptr<const RowLoop> loop = nullptr;  // See parallel/chunking/row_loop.h.
};

struct SpmdPort {
  PortKind kind = PortKind::kOutput;
  std::string name;
  int value = 0;
};

// Transfers whose large end must not stay in memory. Only a few are under way at once.
enum class Pace : uint8_t {
  kGather,    // Starts a little before its turn.
  kRegather,  // The same for an activation, which is larger and so starts later.
  kScatter,   // Is waited for a little after its start.
};

struct SpmdGraph {
  std::vector<SpmdValue> values;
  std::vector<SpmdNode> nodes;
  std::vector<Transfer> transfers;
  std::map<int, Pace> paced;  // By transfer.
  std::vector<SpmdPort> ports;
  // The launch arguments that its nodes' bodies already use.
  std::vector<Argument> arguments;
};

// Work in the loop over micro-batches needs a value of the whole batch.
class NeedsWholeBatch : public PlanError {
 public:
  using PlanError::PlanError;
};

struct Partitioning {
  int stage_ranks = 1;
  int micro_batches = 1;
  int virtual_stages = 1;  // Of each pipeline rank.
  int zero = 0;
};

// Puts a transfer wherever a value is needed in another layout or on another stage; nothing else
// makes collectives. `results` name the values of `ir` that are read after a step.
SpmdGraph partition(const Ir& ir, const Assignment& assignment,
                    const std::vector<SpmdPort>& results, const Partitioning& how);

}  // namespace shardwright::internal
