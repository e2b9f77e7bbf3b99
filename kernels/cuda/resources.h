// What a kernel asks of a GPU, as the compiler tells it. Needs no device.
#pragma once

#include <map>
#include <string>

namespace shardwright::internal {

struct Resources {
  int registers = 0;    // Of a thread.
  int stack_bytes = 0;  // What a thread keeps in slow memory, spilled registers included.
  int spilled_bytes = 0;
  // How many loads and stores of global memory the code has, by their width in bytes.
  std::map<int, int> accesses;
};

// For each entry of a CUDA text. `architecture` is 90 for sm_90.
std::map<std::string, Resources> resources_of(const std::string& text, int architecture);

}  // namespace shardwright::internal
