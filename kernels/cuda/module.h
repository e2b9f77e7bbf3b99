// What libshardwright_cuda.so exports.
#pragma once

#include "kernels/devices.h"

namespace shardwright::internal {

struct CudaModule {
  decltype(&make_cuda_device) make_device;
};

extern "C" const CudaModule shardwright_cuda_module;

}  // namespace shardwright::internal
