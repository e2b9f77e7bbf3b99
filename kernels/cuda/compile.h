// NVRTC, which needs no device.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace shardwright::internal {

// For each distinct text, a cubin in the disk cache. `architecture` is 90 for sm_90. Those that are
// not there yet compile in parallel; a failure is an Error with the compiler's log.
std::map<std::string, std::filesystem::path> compile_cubins(const std::vector<std::string>& texts,
                                                            int architecture);

struct CompilerReport {
  std::string log;  // With the assembler's account of each entry.
  std::string ptx;
};

// Compiles with the flags of `compile_cubins`, but with no cache.
CompilerReport compiler_report(const std::string& text, int architecture);

}  // namespace shardwright::internal
