// What planning needs to know of a GPU.
#pragma once

#include <cstdint>
#include <string>

namespace shardwright {

struct GpuFacts {
  std::string name;
  int architecture = 0;  // 90 for sm_90.
  int64_t memory_bytes = 0;
};

namespace internal {

// That of an H100, which a GPU is taken to be if nothing says otherwise.
constexpr int kDefaultArchitecture = 90;

}  // namespace internal
}  // namespace shardwright
