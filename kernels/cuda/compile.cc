#include "kernels/cuda/compile.h"

#include <nvrtc.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <utility>

#include "core/device/cuda_handles.h"
#include "kernels/cache.h"
#include "kernels/cpu/thread_pool.h"

namespace shardwright::internal {
namespace {

constexpr unsigned kMaxCompilers = 16;

void check(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  throw Error(fmt::format("NVRTC failed: {}", nvrtcGetErrorString(result)));
}

std::pair<int, int> nvrtc_version() {
  std::pair<int, int> version;
  check(nvrtcVersion(&version.first, &version.second));
  return version;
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

using Program = Owned<nvrtcProgram, destroy_program>;

std::vector<std::string> flags_for(int architecture) {
  // Machine code and not PTX, so the driver has nothing to compile and may be older than NVRTC.
  // Without contraction, a formula rounds alike in every kernel that it is fused into.
  return {fmt::format("--gpu-architecture=sm_{}", architecture), "--std=c++17", "--fmad=false"};
}

std::string log_of(const Program& program) {
  return result_of(program.get(), nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str();
}

Program compile(const std::string& text, const std::vector<std::string>& flags) {
  nvrtcProgram handle = nullptr;
  check(nvrtcCreateProgram(&handle, text.c_str(), "kernel.cu", 0, nullptr, nullptr));
  Program program(handle);
  std::vector<const char*> words;
  for (const std::string& flag : flags) words.push_back(flag.c_str());
  if (nvrtcCompileProgram(handle, static_cast<int>(words.size()), words.data()) != NVRTC_SUCCESS) {
    throw Error(fmt::format("NVRTC could not compile a kernel with {}:\n{}", fmt::join(flags, " "),
                            log_of(program)));
  }
  return program;
}

std::filesystem::path cached_cubin(const std::string& text, int architecture) {
  const std::vector<std::string> flags = flags_for(architecture);
  const auto [major, minor] = nvrtc_version();
  const std::string key =
      fmt::format("nvrtc {}.{} {}\n{}", major, minor, fmt::join(flags, " "), text);
  return cached_file(key, ".cubin", [&](const std::filesystem::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    file << result_of(compile(text, flags).get(), nvrtcGetCUBINSize, nvrtcGetCUBIN) << std::flush;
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

CompilerReport compiler_report(const std::string& text, int architecture) {
  std::vector<std::string> flags = flags_for(architecture);
  flags.emplace_back("--ptxas-options=--verbose");
  // From 12.9 on NVRTC has a cache of its own, and a hit does not run the assembler.
  if (nvrtc_version() >= std::pair(12, 9)) flags.emplace_back("--no-cache");
  const Program program = compile(text, flags);
  return {log_of(program), result_of(program.get(), nvrtcGetPTXSize, nvrtcGetPTX)};
}

}  // namespace shardwright::internal
