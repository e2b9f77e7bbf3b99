// Runs one rank's part of a plan.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "core/array.h"
#include "core/device.h"
#include "parallel/plan_data.h"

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

// Adds pieces to whole arrays, making those that are not there yet.
void assemble(const std::vector<Piece>& pieces, Arrays& arrays);

// What a rank did in one step, counted as it ran.
struct StepStats {
  double compute_ms = 0;
  double comm_wait_ms = 0;
  double data_wait_ms = 0;
  int64_t matrix_flops = 0;
  int64_t bytes_sent = 0;
};

class Executor {
 public:
  // Connects the communicator, so every rank constructs at the same time. Allocates the arena,
  // compiles, and initialises the parameters and the optimizer's state. `plan` has been checked.
  Executor(std::shared_ptr<const PlanData> plan, Device& device, Communicator& communicator);
  ~Executor();

  // Runs step number `step`, counted from 1, and waits for it. Without `update`, parameters and
  // state do not change. Nor do they if the gradient norm is not finite.
  StepStats run(int64_t step, const Reader& feeds, bool update = true);

  // Calls `take` with each piece that this rank holds of each port of that kind, and that no lower
  // rank holds. Over all ranks, every element comes exactly once. A `name` picks one port.
  void read(PortKind kind, const std::function<void(Piece)>& take, std::string_view name = {});
  std::vector<Piece> read(PortKind kind, std::string_view name = {});

  // Overwrites this rank's share of a parameter or of the optimizer's state, if it has one.
  void write(std::string_view name, const Reader& reader);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
