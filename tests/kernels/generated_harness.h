// Writing generated calls by hand, and checking each way of running them against `evaluate`.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/device/device.h"
#include "core/expr/body.h"

namespace shardwright::internal::codegen {

// A call with a dense buffer for each input, and then for each output.
Call make_call(const std::vector<TensorType>& inputs, const std::function<void(Body&)>& write);

// Launch argument `number`, which `Buffers` sets to number + 3.
Expr argument(Body& body, int number);
Expr clamp(Expr value, int64_t low, int64_t high);

// Host memory for a call. Outputs, gaps and the workspace are filled too, so stray writes show.
class Buffers {
 public:
  // Floats are in [-1, 1], or with `whole_numbers` integers as the other types are: -3 to 8.
  explicit Buffers(const Call& call, bool whole_numbers = false);

  Operands operands();
  double get(const View& view, int64_t offset) const;
  void set(const View& view, int64_t offset, double value);

  // Expects each element within `tolerance` of the other's, relative to its buffer's largest.
  void expect_near(const Buffers& expected, double tolerance) const;
  bool same_bits(const Buffers& other) const { return bytes_ == other.bytes_; }

 private:
  const Call* call_;
  std::map<int, DType> types_;
  std::map<int, std::vector<std::byte>> bytes_;
  std::vector<std::byte> workspace_;
};

// Kernels that run their tasks on one thread, first to last or the reverse.
std::vector<std::shared_ptr<Kernel>> compile(const std::vector<Call>& calls, bool reversed = false);

// From `start`, expects `kernel` and both back ends' interpreted nests to agree with `evaluate`.
void expect_correct(const Call& call, Kernel& kernel, const Buffers& start, double tolerance);

// The templates of the call's phases: "split column, column".
std::string templates_of(const Call& call, DeviceKind device);

}  // namespace shardwright::internal::codegen
