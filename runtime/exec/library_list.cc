#include "runtime/exec/library_list.h"

#include "core/op/registry.h"
#include "kernels/devices.h"

namespace shardwright {

std::vector<ExpansionStatus> list_expansions() {
  std::vector<ExpansionStatus> all;
  for (const Library& library : libraries()) {
    for (const LibraryNode& node : library.nodes) {
      for (const Expansion& expansion : node.expansions) {
        const bool lacks_gpu =
            expansion.device == DeviceKind::kCuda && internal::cuda_device_count() == 0;
        all.push_back({library.name, node.name, expansion.name, expansion.environments,
                       lacks_gpu ? "it needs a GPU, and this host has " + internal::describe_gpus()
                                 : internal::why_not_here(expansion)});
      }
      if (node.body) all.push_back({library.name, node.name, internal::kPure});
    }
  }
  return all;
}

}  // namespace shardwright
