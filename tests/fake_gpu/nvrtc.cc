// Wraps the real NVRTC, so that each cubin carries its source for the emulator.
#include <nvrtc.h>

#include <map>
#include <mutex>

#include "tests/fake_gpu/cubin.h"
#include "tests/fake_gpu/cudart.h"

#define REAL(function) \
  reinterpret_cast<decltype(&(function))>(fake_gpu::real_symbol(NVRTC_SONAME, #function))

namespace {

struct Program {
  std::string source;
  std::string architecture;
};

std::mutex mutex;
std::map<nvrtcProgram, Program> programs;

Program& find(nvrtcProgram handle) {
  const std::lock_guard lock(mutex);
  return programs[handle];
}

std::string trailer_of(nvrtcProgram handle) {
  return fake_gpu::cubin_trailer(find(handle).architecture, find(handle).source);
}

}  // namespace

// A version that no real NVRTC has, so that a cache keeps these cubins apart from the real ones.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  FAKE_GPU_TRY(REAL(nvrtcVersion)(major, minor));
  *minor += 100;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* handle, const char* source, const char* name,
                               int header_count, const char* const* headers,
                               const char* const* header_names) {
  FAKE_GPU_TRY(REAL(nvrtcCreateProgram)(handle, source, name, header_count, headers, header_names));
  find(*handle) = {source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* options) {
  for (int i = 0; i < count; ++i) {
    const std::string_view option = options[i];
    if (option.starts_with("--gpu-architecture=") || option.starts_with("-arch="))
      find(handle).architecture = option.substr(option.find('=') + 1);
  }
  return REAL(nvrtcCompileProgram)(handle, count, options);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram handle, size_t* size) {
  FAKE_GPU_TRY(REAL(nvrtcGetCUBINSize)(handle, size));
  if (*size > 0) *size += trailer_of(handle).size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram handle, char* cubin) {
  size_t size = 0;
  FAKE_GPU_TRY(REAL(nvrtcGetCUBINSize)(handle, &size));
  if (size > 0) trailer_of(handle).copy(cubin + size, std::string::npos);
  return REAL(nvrtcGetCUBIN)(handle, cubin);
}
