#include "core/io/shared_library.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include "core/base/error.h"
#include "core/io/nvidia_libraries.h"

namespace shardwright::internal {

std::filesystem::path installation() {
  static const char kHere = 0;
  Dl_info unused;
  void* found = nullptr;
  dladdr1(&kHere, &unused, &found, RTLD_DL_LINKMAP);
  // The loader has no name for the running program.
  const char* library = static_cast<const link_map*>(found)->l_name;
  const std::filesystem::path file = *library != '\0'
                                         ? std::filesystem::weakly_canonical(library)
                                         : std::filesystem::read_symlink("/proc/self/exe");
  return file.parent_path().parent_path();
}

void* module_symbol(const std::string& name, const char* symbol) {
  const std::filesystem::path file =
      installation() / "lib" / fmt::format("libshardwright_{}.so", name);
  try {
    load_nvidia_libraries_of(file);
    void* module = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* address = module != nullptr ? dlsym(module, symbol) : nullptr;
    if (address == nullptr) throw Error(dlerror());
    return address;
  } catch (const Error& error) {
    throw Error(fmt::format("cannot load the {} back end: {}", name, error.what()));
  }
}

}  // namespace shardwright::internal
