// Back ends that are loaded on demand, so that other processes never pay for their libraries.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright::internal {

// The folder that has bin/ and lib/: the one above the program or library that holds this code.
std::filesystem::path installation();

// The address of `symbol` in the installation's lib/libshardwright_<name>.so. The module stays
// loaded, as do the libraries that core/io/nvidia_libraries.h finds for it. Throws an Error that
// says why if it cannot be.
void* module_symbol(const std::string& name, const char* symbol);

}  // namespace shardwright::internal
