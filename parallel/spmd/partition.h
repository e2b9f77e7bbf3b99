// From a graph for one device and its cuts to the graph that every rank of a stage runs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "parallel/plan/plan_data.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// When something happens in a step. The prologue and the epilogue pass values between stages in
// both directions, and so have several rounds. The loop's rounds are in
// parallel/pipeline/schedule.h.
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
};

struct SpmdNode {
  Node node;  // Its inputs and outputs are spread values.
  NodeSharding sharding;
  ScheduleSlot schedule_slot;
  bool free = false;
  int transfer = -1;  // Between stages, the node is on the sender's.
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
  int virtual_stages = 1;  // Of each pass; see parallel/pipeline/schedule.h.
  int zero = 0;
};

// Puts a transfer wherever a value is needed in another layout or on another stage; nothing else
// makes collectives. `results` name the values of `ir` that are read after a step.
SpmdGraph partition(const Ir& ir, const Assignment& assignment,
                    const std::vector<SpmdPort>& results, const Partitioning& how);

}  // namespace shardwright::internal
