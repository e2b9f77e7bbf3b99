// Runs one rank's part of a plan.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "core/base/array.h"
#include "core/device/device.h"
#include "core/io/file_value.h"
#include "parallel/plan/plan_data.h"
#include "runtime/exec/activity.h"

namespace shardwright::internal {

// A box of a named tensor.
struct Piece {
  std::string name;
  Shape shape;  // Of the whole tensor.
  Box box;
  Array data;
};

// Gives one box of a named tensor. The executor converts it to the type that it needs.
using Reader = std::function<Array(const std::string& name, const Box& box)>;

// A reader of whole arrays, which must outlive it.
Reader read_from(const Arrays& arrays);
Reader read_from(FileValue value);

// Selects ports of one kind by name. An empty set selects them all.
using PortNames = std::set<std::string, std::less<>>;

// Adds pieces to whole arrays, making those that are not there yet.
void assemble(std::vector<Piece> pieces, Arrays& arrays);
// Adds the ports that have no elements, and so come in no piece.
void add_empty_ports(const PlanData& plan, PortKind kind, const PortNames& names, Arrays& arrays);

// For each tensor that is written to a rank from outside: the bounding box of the rank's shard.
std::map<std::string, Box, std::less<>> needed_boxes(const PlanData& plan, int rank);

// A launch, or the start of a transfer or the wait for one.
struct TimedCall {
  Instruction instruction;
  double ms = 0;
};

// What a rank did in one step, counted as it ran.
struct StepStats {
  double compute_ms = 0;
  double comm_wait_ms = 0;
  double data_wait_ms = 0;
  int64_t matrix_flops = 0;
  int64_t bytes_sent = 0;
  // In a profiled step, the device's time for each call of the rank's program. A transfer has the
  // time for which it held the device up.
  std::vector<double> call_ms;
  std::vector<TimedCall> timeline;  // In a profiled step, each call's time in execution order.
};

struct RunOptions {
  // If false, parameters and optimizer state do not change. A skipped step never changes them.
  bool update = true;
  std::optional<double> lr = std::nullopt;  // Overrides the optimizer's learning rate.
  bool profile = false;
  // Work for the host, once the step is queued and while the device runs it.
  std::function<void()> meanwhile = {};
  // How many updates the optimizer has made. By default, one in each earlier step.
  std::optional<int64_t> updates_done = std::nullopt;
};

class Executor {
 public:
  // Connects the communicator, so every rank constructs at the same time. Allocates the arena,
  // compiles, and initialises the parameters and the optimizer's state. `plan` must have passed the
  // checker.
  Executor(std::shared_ptr<const PlanData> plan, Device& device, Communicator& communicator,
           std::shared_ptr<Activity> activity = std::make_shared<Activity>());
  // Loads an evaluation plan, which reads the parameters of `training` in place. `training` must
  // outlive this executor.
  Executor(std::shared_ptr<const PlanData> plan, Executor& training);
  ~Executor();

  // Runs step number `step`, counted from 1, and waits for it.
  StepStats run(int64_t step, const Reader& feeds, const RunOptions& options = {});
  // `feed` and then `run_fed` do what `run` does. `feed` involves no other rank, and changes
  // nothing but the input buffers.
  void feed(int64_t step, const Reader& feeds, StepStats& stats);
  void run_fed(int64_t step, const RunOptions& options, StepStats& stats);

  // All-reduces `number` by maximum. Every rank of the job must call it before that step.
  int32_t agree(int64_t step, int32_t number, StepStats& stats);

  // Calls `take` with each piece that this rank holds of each port of that kind, and that no lower
  // rank holds. Over all ranks, every element comes exactly once.
  void read(PortKind kind, const std::function<void(Piece)>& take, const PortNames& names = {});
  std::vector<Piece> read(PortKind kind, const PortNames& names = {});

  // Calls `take` with this rank's share of the parameters and the optimizer's state. Over all ranks
  // every element comes once, and the ranks that hold the same shards take turns.
  void read_share(const std::function<void(Piece)>& take);

  // Overwrites this rank's share of a parameter, a constant or the optimizer's state, if it has
  // one.
  void write(std::string_view name, const Reader& reader);

  // Calls `take` with each box that this rank holds of each port of that kind.
  void for_each_box(PortKind kind,
                    const std::function<void(const std::string&, const Box&)>& take) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
