#include "kernels/cpu/jit.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "core/base/error.h"
#include "kernels/cpu/host_compiler.h"
#include "kernels/emit/cpu_source.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal {
namespace {

// Starting the compiler and the linker costs about as much as compiling two functions.
constexpr size_t kFunctionsInFile = 8;

struct LoadedFunction {
  std::shared_ptr<void> library;
  codegen::CpuFunction run = nullptr;
};

struct CpuLaunch {
  std::shared_ptr<LoadedFunction> function;
  int64_t tasks = 1;
};

class JitKernel : public Kernel {
 public:
  JitKernel(std::vector<CpuLaunch> launches, ParallelFor parallel_for)
      : launches_(std::move(launches)), parallel_for_(std::move(parallel_for)) {}

  void launch(const Operands& operands) override {
    for (const CpuLaunch& launch : launches_) {
      // Two words of captures fit in a std::function without an allocation.
      const auto task = [&operands, run = launch.function->run](int64_t block) {
        run(operands.inputs.data(), operands.outputs.data(), operands.workspace,
            operands.arguments.data(), block);
      };
      if (launch.tasks == 1) {
        task(0);
      } else {
        parallel_for_(launch.tasks, task);
      }
    }
  }

 private:
  std::vector<CpuLaunch> launches_;
  ParallelFor parallel_for_;
};

// Functions to compile together, and where each goes.
struct CompileBatch {
  std::vector<std::string> sources;
  std::vector<LoadedFunction*> functions;
};

void load(const HostCompiler& compiler, const CompileBatch& batch) {
  const std::filesystem::path path = compiler.compile(codegen::cpu_file(batch.sources));
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw Error(fmt::format(
        "Cannot load a compiled kernel: {}. SHARDWRIGHT_CACHE must be a folder that code can run "
        "from.",
        dlerror()));
  }
  const std::shared_ptr<void> library(handle, dlclose);
  for (size_t k = 0; k < batch.functions.size(); ++k) {
    void* address = dlsym(handle, codegen::cpu_function_name(k).c_str());
    if (address == nullptr)
      throw Error(fmt::format("Cannot load a compiled kernel: {}.", dlerror()));
    *batch.functions[k] = {library, reinterpret_cast<codegen::CpuFunction>(address)};
  }
}

// The batches depend on nothing but the set of sources, so ranks with equal work share files.
void load_all(const std::map<std::string, std::shared_ptr<LoadedFunction>>& functions) {
  if (functions.empty()) return;
  std::vector<CompileBatch> batches((functions.size() + kFunctionsInFile - 1) / kFunctionsInFile);
  size_t dealt = 0;
  for (const auto& [source, function] : functions) {
    CompileBatch& batch = batches[dealt++ % batches.size()];
    batch.sources.push_back(source);
    batch.functions.push_back(function.get());
  }
  const HostCompiler compiler;
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(
      std::clamp<size_t>(std::thread::hardware_concurrency(), 1, batches.size()));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t k = next++; k < batches.size(); k = next++) load(compiler, batches[k]);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace

std::vector<std::shared_ptr<Kernel>> compile_for_cpu(std::span<const Call* const> generated_calls,
                                                     ParallelFor parallel_for) {
  std::map<std::string, std::shared_ptr<LoadedFunction>> functions;
  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Call* call : generated_calls) {
    std::vector<CpuLaunch> launches;
    for (const codegen::Nest& nest : codegen::lower_call(*call, DeviceKind::kCpu)) {
      std::shared_ptr<LoadedFunction>& function = functions[codegen::cpu_function(nest)];
      if (!function) function = std::make_shared<LoadedFunction>();
      launches.push_back({function, nest.blocks});
    }
    kernels.push_back(std::make_shared<JitKernel>(std::move(launches), parallel_for));
  }
  load_all(functions);
  return kernels;
}

}  // namespace shardwright::internal
