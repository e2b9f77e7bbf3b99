// Counts GPUs with the driver alone, and loads the CUDA module only to use one.
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <map>

#include "core/error.h"
#include "core/module.h"
#include "kernels/cuda/module.h"

namespace shardwright::internal {
namespace {

struct Census {
  int gpus = 0;
  std::string remark;  // Why there are no more.
  void* driver = nullptr;
};

Census ask_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return {0, fmt::format("there is no NVIDIA driver ({})", dlerror())};
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  const auto explain =
      reinterpret_cast<int (*)(int, const char**)>(dlsym(driver, "cuGetErrorString"));
  int gpus = 0;
  int status = start(0);
  if (status == 0) status = count(&gpus);
  if (status == 0) return {gpus, fmt::format("this process sees {}", gpus), driver};
  const char* text = nullptr;
  explain(status, &text);
  return {0, fmt::format("the NVIDIA driver gives error {} ({})", status,
                         text != nullptr ? text : "unknown")};
}

const Census& census() {
  static const Census once = ask_driver();
  return once;
}

}  // namespace

int cuda_device_count() { return census().gpus; }

std::string describe_gpus() {
  if (census().gpus == 0) return "none: " + census().remark;
  const auto name_of =
      reinterpret_cast<int (*)(char*, int, int)>(dlsym(census().driver, "cuDeviceGetName"));
  std::map<std::string, int> counts;
  for (int gpu = 0; gpu < census().gpus; ++gpu) {
    std::array<char, 256> name = {};
    name_of(name.data(), name.size() - 1, gpu);
    ++counts[name.data()];
  }
  int version = 0;
  reinterpret_cast<int (*)(int*)>(dlsym(census().driver, "cuDriverGetVersion"))(&version);
  std::string text;
  for (const auto& [name, count] : counts) text += fmt::format("{} x {}, ", count, name);
  return text + fmt::format("CUDA driver {}.{}", version / 1000, version % 1000 / 10);
}

std::unique_ptr<Device> make_cuda_device(int ordinal) {
  if (ordinal < 0 || ordinal >= census().gpus) {
    throw Error(fmt::format("cannot use GPU {}: {}", ordinal, census().remark));
  }
  const void* module = module_symbol("cuda", "shardwright_cuda_module");
  return static_cast<const CudaModule*>(module)->make_device(ordinal);
}

}  // namespace shardwright::internal
