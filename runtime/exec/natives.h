// The kernels that plug-ins run, on one rank.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/device/device.h"
#include "core/op/library.h"

namespace shardwright::internal {

class Natives {
 public:
  Natives() = default;
  Natives(const Natives&) = delete;
  Natives& operator=(const Natives&) = delete;
  // Tears the environments down, the last first.
  ~Natives();

  // Sets up what the call's expansion needs. This object outlives the kernel.
  std::shared_ptr<Kernel> prepare(const Call& call, Device& device);

 private:
  Handles handles_;
  std::vector<std::string> order_;
};

}  // namespace shardwright::internal
