#include "core/module.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

#include "core/error.h"

namespace shardwright::internal {

void* module_symbol(const std::string& name, const char* symbol) {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  const std::filesystem::path file =
      program.parent_path().parent_path() / "lib" / fmt::format("libshardwright_{}.so", name);
  void* module = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = module != nullptr ? dlsym(module, symbol) : nullptr;
  if (address == nullptr) {
    throw Error(
        fmt::format("cannot load the {} back end: {}. Libraries that it needs are looked for in "
                    "LD_LIBRARY_PATH, then where they were when it was built.",
                    name, dlerror()));
  }
  return address;
}

}  // namespace shardwright::internal
