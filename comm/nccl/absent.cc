// Stands in for NCCL in a build without CUDA.
#include "comm/transports.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

constexpr const char* kWhy = "this build has no NCCL: it needs the CUDA Toolkit, cuDNN and NCCL";

}  // namespace

std::string nccl_version() { throw Error(kWhy); }
std::string make_nccl_id() { throw Error(kWhy); }

std::unique_ptr<Communicator> make_nccl_communicator(const std::string& /*id*/, int /*rank*/,
                                                     int /*size*/, Device& /*device*/) {
  throw Error(kWhy);
}

}  // namespace shardwright::internal
