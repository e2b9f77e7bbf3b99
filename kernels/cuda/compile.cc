#include "kernels/cuda/compile.h"

#include <nvrtc.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "core/cuda/handles.h"
#include "kernels/cache.h"
#include "kernels/cpu/thread_pool.h"

namespace shardwright::internal {
namespace {

constexpr unsigned kMaxCompilers = 16;

void check(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  throw Error(fmt::format("NVRTC failed: {}", nvrtcGetErrorString(result)));
}

void destroy_program(nvrtcProgram program) { nvrtcDestroyProgram(&program); }

// Reads one of a program's results.
std::string result_of(nvrtcProgram program, decltype(&nvrtcGetCUBINSize) get_size,
                      decltype(&nvrtcGetCUBIN) get) {
  size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

std::string compile(const std::string& text, const std::vector<const char*>& flags) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, text.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const Owned<nvrtcProgram, destroy_program> owner(program);
  if (nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data()) != NVRTC_SUCCESS) {
    throw Error(
        fmt::format("NVRTC could not compile a kernel with {}:\n{}", fmt::join(flags, " "),
                    result_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str()));
  }
  return result_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

std::filesystem::path cached_cubin(const std::string& text, int architecture) {
  // Machine code and not PTX, so the driver has nothing to compile and may be older than NVRTC.
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  // Without contraction, a formula rounds alike in every kernel that it is fused into.
  const std::vector<const char*> flags = {target.c_str(), "--std=c++17", "--fmad=false"};
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key =
      fmt::format("nvrtc {}.{} {}\n{}", major, minor, fmt::join(flags, " "), text);
  return cached_file(key, ".cubin", [&](const std::filesystem::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    file << compile(text, flags) << std::flush;
    if (!file) throw Error("cannot write " + temporary.string());
  });
}

}  // namespace

std::map<std::string, std::filesystem::path> compile_cubins(const std::vector<std::string>& texts,
                                                            int architecture) {
  std::map<std::string, std::filesystem::path> cubins;
  std::vector<decltype(cubins)::iterator> distinct;
  for (const std::string& text : texts) {
    const auto [entry, added] = cubins.try_emplace(text);
    if (added) distinct.push_back(entry);
  }
  ThreadPool pool(
      static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 1U, kMaxCompilers)));
  pool.run(std::ssize(distinct), [&](int64_t i, int /*thread*/) {
    distinct[i]->second = cached_cubin(distinct[i]->first, architecture);
  });
  return cubins;
}

}  // namespace shardwright::internal
