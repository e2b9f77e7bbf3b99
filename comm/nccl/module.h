// What libshardwright_nccl.so exports.
#pragma once

#include "comm/transports.h"

namespace shardwright::internal {

struct NcclModule {
  decltype(&nccl_version) version;
  decltype(&make_nccl_id) make_id;
  decltype(&make_nccl_communicator) make_communicator;
};

extern "C" const NcclModule shardwright_nccl_module;

}  // namespace shardwright::internal
