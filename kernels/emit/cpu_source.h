// Loop nests as C that includes nothing.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "kernels/schedule/nest.h"

namespace shardwright::internal::codegen {

// What a nest compiles to. It runs one block.
using CpuFunction = void (*)(std::byte* const* inputs, std::byte* const* outputs,
                             std::byte* workspace, const int64_t* arguments, int64_t block);

// A CpuFunction's definition from its parameter list onward. Equal nests have equal text.
std::string cpu_function(const Nest& nest);

// A file that defines `functions[k]` under the name `cpu_function_name(k)`.
std::string cpu_file(std::span<const std::string> functions);
std::string cpu_function_name(size_t number);

}  // namespace shardwright::internal::codegen
