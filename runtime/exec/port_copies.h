// Copies between the host and a port, which may have gaps between its rows.
#pragma once

#include <span>

#include "core/device/device.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Reads or writes a port's elements in row-major order. Each call goes on where the last ended.
class PortCursor {
 public:
  PortCursor(Device& device, std::byte* buffer, DType dtype, const Placement& placement);

  void read(std::span<std::byte> to);
  // What lies in the gaps is other tensors', and is left as it is.
  void write(std::span<const std::byte> from);

 private:
  template <typename Visit>
  void for_each_row(int64_t bytes, bool writes, const Visit& visit);

  Device& device_;
  std::byte* buffer_;
  Placement bytes_;  // The port's placement, counted in bytes.
  int64_t done_ = 0;
};

}  // namespace shardwright::internal
