// A plan as data: what the checker, the cost figures and the workers all read.
#pragma once

#include <string>
#include <vector>

#include "core/device/call.h"
#include "parallel/layout/layout.h"

namespace shardwright::internal {

// The parts of a step, in order. kInit runs once, before the first step.
enum class Phase : uint8_t { kInit, kPrologue, kForward, kBackward, kEpilogue, kUpdate };

enum class TransferKind : uint8_t {
  kSlice,  // Within each rank.
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kSend,  // Any other move, by box intersection.
};

// One change of a tensor's layout or stage. Each rank derives its own messages from it.
struct Transfer {
  TransferKind kind = TransferKind::kSend;
  std::string name;
  Phase phase = Phase::kForward;
  DType dtype = DType::kFloat32;
  TensorLayout from;
  TensorLayout to;
  int from_stage = 0;
  int to_stage = 0;
  AxisList group;  // Only ranks that differ on these axes alone exchange anything.
  // It is in a bucket with the next transfer that its ranks start, and they go as one collective.
  bool joins_next = false;

  bool operator==(const Transfer&) const = default;
};

// A launch argument: `constant`, plus `scale` times the start of the holder's block of `block`.
struct Argument {
  int64_t constant = 0;
  Factor block;
  int64_t scale = 1;

  bool operator==(const Argument&) const = default;
};

struct Instruction {
  enum class Kind : uint8_t {
    kLaunch,
    // Of a kTransfer call. Between stages, the sender's has no output and the receiver's no input.
    kStart,
    kWait,
  };

  Kind kind = Kind::kLaunch;
  int call = 0;  // In the program.

  bool operator==(const Instruction&) const = default;
};

struct Task {
  Phase phase = Phase::kForward;
  std::vector<Instruction> instructions;

  bool operator==(const Task&) const = default;
};

// One run of a task.
struct Entry {
  int task = 0;
  int micro_batch = 0;

  bool operator==(const Entry&) const = default;
};

// A buffer's place in the arena. Micro-batch t uses slot t % slots, each `bytes` after the last.
struct Allocation {
  int64_t offset = 0;
  int64_t bytes = 0;
  int slots = 1;
  bool per_micro_batch = false;  // Whether each micro-batch has a value of its own.

  bool operator==(const Allocation&) const = default;
};

enum class PortKind : uint8_t {
  kFeed,       // Written before each step.
  kParameter,  // Kept from step to step. A buffer is one too.
  kState,      // The optimizer's, likewise: "<parameter>:<moment>".
  kGradient,   // Readable after a step, under its parameter's name.
  kOutput,     // Readable after a step.
  kConstant,   // Written once, before the first step.
  // A parameter in bfloat16, under its name. It is made in kInit, and kept up by the update.
  kWeightCache,
};

// Names of the feed and the outputs that the planner adds.
constexpr std::string_view kLossOutput = "$loss";
constexpr std::string_view kGradNormOutput = "$grad_norm";
constexpr std::string_view kLearningRateOutput = "$lr";

// A named tensor that the outside reads or writes. An input may have several, in other layouts.
struct Port {
  PortKind kind = PortKind::kFeed;
  std::string name;
  DType dtype = DType::kFloat32;
  TensorLayout layout;

  bool operator==(const Port&) const = default;
};

// Where a tensor lies in a buffer, in elements. Its row-major elements come in rows of `width`,
// which begin `pitch` apart. By default it is dense, and starts where the buffer does.
struct Placement {
  int64_t offset = 0;
  int64_t width = 0;
  int64_t pitch = 0;

  bool is_dense() const { return pitch == width; }
  // The place of the element with that row-major number.
  int64_t of(int64_t element) const {
    return offset + (is_dense() ? element : element / width * pitch + element % width);
  }
  bool operator==(const Placement&) const = default;
};

// The work of every rank of a stage whose shards have these shapes.
struct Program {
  // The size of such a rank's block of each of the stage's uneven factors, in each micro-batch.
  std::vector<int64_t> signature;
  std::vector<Call> calls;
  // For each call, the buffer that is its workspace, or -1.
  std::vector<int> workspaces;
  std::vector<Task> tasks;
  std::vector<Entry> order;
  std::vector<Allocation> buffers;
  std::vector<int> port_buffers;  // For each of the stage's ports.
  int64_t arena_bytes = 0;
  // For each port, where it lies in its buffer. Empty if all have the default placement.
  std::vector<Placement> port_placements = {};

  Placement placement_of(size_t port) const {
    return port_placements.empty() ? Placement() : port_placements[port];
  }
  bool operator==(const Program&) const = default;
};

struct Stage {
  std::vector<Port> ports;
  std::vector<Factor> uneven;
  std::vector<Program> programs;  // Just one, if all shards are equal.

  bool operator==(const Stage&) const = default;
};

struct PlanData {
  DeviceKind device = DeviceKind::kCpu;
  int stage_ranks = 1;  // Stage s has ranks [s * stage_ranks, (s + 1) * stage_ranks).
  int micro_batches = 1;
  std::vector<Argument> arguments;  // The table that calls' arguments are numbered in.
  std::vector<Transfer> transfers;
  std::vector<Stage> stages;

  int ranks() const { return stage_ranks * static_cast<int>(stages.size()); }
  const Stage& stage_of(int rank) const { return stages[rank / stage_ranks]; }
  const Program& program_of(int rank) const;
  bool operator==(const PlanData&) const = default;
};

// The signature of the program that a rank of this stage runs.
std::vector<int64_t> signature_of(const Stage& stage, int64_t rank, int micro_batches);

const Transfer& transfer_of(const PlanData& plan, const Call& call);

// Where a buffer lies in the arena during one micro-batch.
int64_t offset_of(const Allocation& buffer, int micro_batch);

// What the plan says that one rank will do in each step.
struct RankCost {
  int64_t arena_bytes = 0;
  int64_t matrix_flops = 0;
  int64_t bytes_sent = 0;  // Handed to the communicator, padding included.
};
RankCost cost_of(const PlanData& plan, int rank);

// Throws a PlanError unless the plan is well formed, its ranks agree on every transfer, it finishes
// with unbuffered sends, and no buffer is overwritten while it is needed. Safe on any data.
void check_plan(const PlanData& plan);

std::string describe(Phase phase);
std::string describe(TransferKind kind);  // "all_reduce"
std::string describe(const PlanData& plan);

}  // namespace shardwright::internal
