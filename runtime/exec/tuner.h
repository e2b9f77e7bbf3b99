// Autotuning: lets kernels time their variants, on data like a job's own.
#pragma once

#include <map>

#include "core/base/array.h"
#include "core/device/device.h"

namespace shardwright::internal {

// A GPU multiplies zeros faster than other numbers, as they draw less power, so unwritten memory
// can rank algorithms wrongly. The operands are therefore filled first, but only when the device
// says that it is about to time something: a choice that is in the kernel cache costs no filling.
class Tuner {
 public:
  // The buffers in `borrowed` hold a running job's parameters, and are left as they are.
  Tuner(Device& device, const std::map<int, std::byte*>& borrowed);
  Tuner(const Tuner&) = delete;
  Tuner& operator=(const Tuner&) = delete;
  ~Tuner();

  // Picks the kernel's fastest variant. It may overwrite any operand that is not borrowed.
  void tune(Kernel& kernel, const Call& call, const Operands& operands);

 private:
  void fill_operands();
  void fill(const View& view, std::byte* first, bool is_signed);

  Device& device_;
  const std::map<int, std::byte*>& borrowed_;
  // The call that is being tuned, until its operands are filled.
  const Call* call_ = nullptr;
  const Operands* operands_ = nullptr;
  std::map<std::pair<DType, bool>, Array> patterns_;
};

}  // namespace shardwright::internal
