// What one group of NCCL's calls does when its stream comes to it.
#pragma once

#include <nccl.h>

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "tests/fake_gpu/nccl_links.h"

namespace fake_gpu {

struct NcclCall {
  enum class Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kSend, kReceive };

  Kind kind = Kind::kAllReduce;
  const void* from = nullptr;
  void* to = nullptr;
  size_t count = 0;  // As nccl.h defines it for the kind.
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  int peer = 0;
};

// In bytes, or 0 for a type that is not imitated.
size_t size_of(ncclDataType_t type);

// Reads its operands from when it is made, and writes collectives' results when it ends.
class NcclKernel {
 public:
  NcclKernel(const std::vector<NcclCall>& calls, int rank, const std::vector<Link>& links);

  Transfers::State advance();
  const Greeting& lost_peer() const { return transfers_.lost_peer(); }

 private:
  void add_collective(const NcclCall& call);
  void add_point_to_point(const NcclCall& call);

  int rank_;
  int size_;
  Transfers transfers_;
  std::list<std::vector<std::byte>> received_;
  std::vector<std::function<void()>> endings_;
};

}  // namespace fake_gpu
