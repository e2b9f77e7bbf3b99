// From a schedule to something that runs on arrays.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/array_view.h"
#include "kernels/te/schedule.h"

namespace shardwright::internal::te {
struct LoweredState;
class Runner;
struct FunctionAccess;
}  // namespace shardwright::internal::te

namespace shardwright::te {

// Later changes to its schedule leave it alone.
class Lowered {
 public:
  const Tensors& tensors() const;
  // The loop nest.
  const std::string& to_string() const;

 private:
  friend struct internal::te::FunctionAccess;
  explicit Lowered(std::shared_ptr<const internal::te::LoweredState> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const internal::te::LoweredState> state_;
};

class Function {
 public:
  // C, or CUDA C++. It includes no header, and holds none of the user's names.
  std::string source() const;

  // Takes a dense array for each tensor, and fills those that are computed. The first call
  // compiles. For "cuda", arrays on the host are copied to GPU 0 and back, and it waits.
  void operator()(const std::vector<ArrayView>& arrays) const;
  // The same for arrays on the host, with no compiler and no GPU. Threads, barriers and every
  // access are checked, and a fault is an Error. It is slow.
  void interpret(const std::vector<ArrayView>& arrays) const;

 private:
  friend struct internal::te::FunctionAccess;
  explicit Function(std::shared_ptr<internal::te::Runner> runner) : runner_(std::move(runner)) {}

  std::shared_ptr<internal::te::Runner> runner_;
};

// `tensors` are the function's arguments: every placeholder that it reads, and the results. Infers
// bounds, and refuses a read that is out of them, or a schedule that is not legal.
Lowered lower(const Schedule& schedule, const Tensors& tensors);

// It needs no device.
Function build(const Lowered& lowered, DeviceKind target = DeviceKind::kCpu);

}  // namespace shardwright::te
