// A kind of device, and whether somebody asked for it.
#pragma once

#include "core/base/types.h"

namespace shardwright {

// It converts to and from a DeviceKind, so `options.device = DeviceKind::kCpu` asks for the CPU.
// Where nothing is asked for, the host that runs the job decides: see kernels/host_gpus.h.
struct DeviceChoice {
  DeviceChoice() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  DeviceChoice(DeviceKind kind, bool is_asked_for = true)
      : kind(kind), is_asked_for(is_asked_for) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator DeviceKind() const { return kind; }

  DeviceKind kind = DeviceKind::kCpu;
  bool is_asked_for = false;
};

}  // namespace shardwright
