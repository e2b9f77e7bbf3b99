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
#include "parallel/plan/plan_data.h"
#include "runtime/exec/activity.h"
#include "runtime/exec/arena.h"
#include "runtime/exec/natives.h"

namespace shardwright::internal {

struct Route;

struct Launch {
  Kernel* kernel = nullptr;
  Operands operands;
  int64_t matrix_flops = 0;
  int call = -1;  // In the program, if it is one of its calls.
};

// One run of a transfer.
struct Exchange {
  int call = 0;
  std::vector<Launch> before;
  std::optional<Collective> collective;  // None where this rank has nothing to send or receive.
  int64_t members = 1;
  int64_t ticket = 0;
  std::vector<Launch> after;
  bool joins_next = false;
};

struct Start {
  Exchange* exchange = nullptr;
};

struct Wait {
  Exchange* exchange = nullptr;
};

using Step = std::variant<Launch, Start, Wait>;

// Steps that run again and again.
struct StepList {
  // Launches that are worth recording as one. Those with the same key have the same kernels and
  // operands.
  struct Stretch {
    using Key = std::pair<int, int>;

    int64_t first = 0;
    int64_t count = 0;
    Key key;
  };

  std::vector<Step> steps;
  std::vector<Stretch> stretches;  // In order.
};

class RankProgram {
 public:
  // Connects the communicator. The arguments outlive the program. That of a side plan has a
  // `host`, whose parameters it reads where they lie, and no `init`.
  RankProgram(const PlanData& plan, Device& device, Communicator& communicator, Activity& activity,
              RankProgram* host);
  ~RankProgram();

  const std::vector<Step>& init() const { return init_.steps; }
  // The part of `init` that rounds the parameters, to be run again when any has been written.
  const std::vector<Step>& rounding() const { return rounding_; }
  // All of a step but its update.
  const StepList& gradients() const { return gradients_; }
  const StepList& update() const { return update_; }

  // The number of a group that holds every rank of the job. They all call it together.
  int connect_all(Communicator& communicator);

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
  void compile(Device& device);
  void list_steps(Device& device);
  bool runs(const Entry& entry) const;
  void check_ports() const;
  void find_rounding();
  Operands operands_of(Run run) const;
  Exchange exchange_of(Run run) const;

  const PlanData& plan_;
  const Program& program_;
  int stage_;
  int rank_;  // Within the stage.
  RankProgram* host_;
  std::shared_ptr<Groups> groups_;      // Those of the communicator, so the host's too.
  std::map<int, std::byte*> borrowed_;  // The host's parameters, by their buffers here.
  std::unique_ptr<Arena> arena_;
  std::map<Run, std::unique_ptr<Route>> routes_;
  Natives natives_;
  std::map<const Call*, std::shared_ptr<Kernel>> kernels_;
  std::map<Run, Exchange> exchanges_;
  StepList init_;
  std::vector<Step> rounding_;
  StepList gradients_;
  StepList update_;
};

}  // namespace shardwright::internal
