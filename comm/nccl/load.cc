// Forwards to the NCCL module.
#include "comm/nccl/module.h"
#include "core/io/shared_library.h"

namespace shardwright::internal {
namespace {

const NcclModule& nccl() {
  return *static_cast<const NcclModule*>(module_symbol("nccl", "shardwright_nccl_module"));
}

}  // namespace

std::string nccl_version() { return nccl().version(); }
std::string make_nccl_id() { return nccl().make_id(); }

std::unique_ptr<Communicator> make_nccl_communicator(const std::string& id, int rank, int size,
                                                     Device& device) {
  return nccl().make_communicator(id, rank, size, device);
}

}  // namespace shardwright::internal
