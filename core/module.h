// Back ends that are loaded on demand, so that other processes never pay for their libraries.
#pragma once

#include <string>

namespace shardwright::internal {

// The address of `symbol` in lib/libshardwright_<name>.so, where lib/ is beside the folder of the
// running program. The module stays loaded. Throws an Error that says why if it cannot be.
void* module_symbol(const std::string& name, const char* symbol);

}  // namespace shardwright::internal
