// A plan specialised for one rank: its arena, its compiled kernels, and a flat list of steps with
// every address filled in, so that running a step decides and allocates nothing.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "comm/communicator.h"
#include "core/device/device.h"
#include "kernels/library/skip.h"
#include "parallel/plan/plan_data.h"
#include "runtime/exec/activity.h"
#include "runtime/exec/arena.h"
#include "runtime/exec/natives.h"

namespace shardwright::internal {

struct Route;

struct KernelLaunch {
  Kernel* kernel = nullptr;
  Operands operands;
  int64_t matrix_flops = 0;
  int call = -1;  // Its index among the program's calls, or -1.
  // Set in place of `kernel` for a call that may skip the launches after it.
  std::optional<Skip> skip = std::nullopt;
};

// One transfer for one micro-batch: the collective, and the copies that pack and unpack it.
struct Exchange {
  int call = 0;
  std::vector<KernelLaunch> before;
  std::optional<Collective> collective;  // None where this rank has nothing to send or receive.
  int64_t members = 1;
  int64_t ticket = 0;
  std::vector<KernelLaunch> after;
  bool joins_next = false;
};

struct Start {
  Exchange* exchange = nullptr;
};

struct Wait {
  Exchange* exchange = nullptr;
};

using RankStep = std::variant<KernelLaunch, Start, Wait>;

// The steps of one phase, which run in every training step.
struct StepList {
  // Consecutive launches that are worth recording as one CUDA graph. Those with the same key have
  // the same kernels and operands.
  struct Stretch {
    using Key = std::pair<int, int>;

    int64_t first = 0;
    int64_t count = 0;
    Key key;
  };

  std::vector<RankStep> steps;
  std::vector<Stretch> stretches;  // In order.
};

class RankProgram {
 public:
  // Connects the communicator. The arguments outlive the program. An evaluation plan's program is
  // given the `training` program, whose parameters it reads in place, and has no `init`.
  RankProgram(const PlanData& plan, Device& device, Communicator& communicator, Activity& activity,
              RankProgram* training);
  ~RankProgram();

  const std::vector<RankStep>& init() const { return init_.steps; }
  // The part of `init` that fills the bf16 weight cache. Run it again after writing a parameter.
  const std::vector<RankStep>& refresh_weight_cache() const { return weight_cache_steps_; }
  // The forward and backward passes: all of a training step but the optimizer's update.
  const StepList& gradients() const { return gradients_; }
  const StepList& update() const { return update_; }

  // Returns the number of a process group of all the job's ranks. All must call it together.
  int connect_all(Communicator& communicator);

  // The address of a port's buffer, and where the port lies in that.
  Placement port_placement(size_t port) const { return program_.placement_of(port); }
  std::byte* port_address(size_t port, int micro_batch) const {
    return arena_->address(program_.port_buffers[port], micro_batch);
  }

 private:
  using Run = std::pair<int, int>;  // A call and a micro-batch.
  // The axes that divide each stage into groups, or nothing for the group of the whole job.
  using Groups = std::vector<std::optional<AxisList>>;

  void connect(Communicator& communicator);
  void connect_groups(Communicator& communicator) const;
  void borrow_parameters();
  void copy_parameters();
  void compile(Device& device);
  void list_steps(Device& device);
  bool runs(const Entry& entry) const;
  void check_ports() const;
  void find_weight_cache_steps();
  Operands operands_of(Run run) const;
  Exchange exchange_of(Run run) const;

  const PlanData& plan_;
  // An evaluation plan's program, with its calls moved to where `training_` has the parameters.
  std::unique_ptr<Program> adapted_;
  const Program& program_;
  int stage_;
  int rank_;  // The rank within its pipeline stage.
  RankProgram* training_;
  std::shared_ptr<Groups> groups_;      // The communicator's, shared with `training_`.
  std::map<int, std::byte*> borrowed_;  // The parameters of `training_`, by their buffers here.
  // For each parameter that cannot be read in place: its copy, and its port in `training_`.
  std::vector<std::pair<Call, size_t>> parameter_copies_;
  std::unique_ptr<Arena> arena_;
  std::map<Run, std::unique_ptr<Route>> routes_;
  Natives natives_;
  std::map<const Call*, std::shared_ptr<Kernel>> kernels_;
  std::map<Run, Exchange> exchanges_;
  StepList init_;
  std::vector<RankStep> weight_cache_steps_;
  StepList gradients_;
  StepList update_;
};

}  // namespace shardwright::internal
