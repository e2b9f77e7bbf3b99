// What a GPU does when cuBLASLt or cuDNN has no way to run a call.
#pragma once

#include <string>

#include "kernels/cuda/kernels.h"

namespace shardwright::internal {

struct Fallback {
  std::shared_ptr<Kernel> kernel;
  std::string how;  // Ends the sentence "The call runs ...".
};

// For a call that `library` has refused. A matmul is offered to it again without the bias epilogue.
// Anything else, and a matmul that is refused again, gets a kernel from handwritten/.
Fallback fall_back(Gpu& gpu, VendorLibrary& library, const Call& call);

}  // namespace shardwright::internal
