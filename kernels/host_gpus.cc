// Finds this host's GPUs with the driver alone, which a build without CUDA can do too.
#include "kernels/host_gpus.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "core/base/error.h"
#include "kernels/devices.h"

namespace shardwright::internal {
namespace {

constexpr const char* kHowToAskForCpu =
    R"(To run on the CPU, ask for it with --device cpu or device="cpu".)";

// From cuda.h, which a build may lack.
constexpr int kErrorStubLibrary = 34;
constexpr int kErrorNoDevice = 100;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

class Driver {
 public:
  static const Driver& get() {
    static const Driver once;
    return once;
  }

  int gpus() const { return gpus_; }
  // Why there are no more.
  const std::string& remark() const { return remark_; }
  // Whether it fails in a way that it would not on a host with no GPU.
  bool is_broken() const {
    return status_ != 0 && status_ != kErrorNoDevice && status_ != kErrorStubLibrary;
  }

  std::string version() const {
    int number = 0;
    ask("cuDriverGetVersion", &number);
    return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  }

  std::string name_of(int gpu) const {
    std::array<char, 256> name = {};
    ask("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), gpu);
    return name.data();
  }

  GpuFacts facts_of(int gpu) const {
    int major = 0;
    int minor = 0;
    size_t bytes = 0;
    ask("cuDeviceGetAttribute", &major, kComputeCapabilityMajor, gpu);
    ask("cuDeviceGetAttribute", &minor, kComputeCapabilityMinor, gpu);
    ask("cuDeviceTotalMem_v2", &bytes, gpu);
    return {name_of(gpu), 10 * major + minor, static_cast<int64_t>(bytes)};
  }

 private:
  Driver() : library_(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) {
      remark_ = fmt::format("there is no NVIDIA driver ({})", dlerror());
      return;
    }
    int count = 0;
    status_ = call("cuInit", 0U);
    if (status_ == 0) status_ = call("cuDeviceGetCount", &count);
    if (status_ == 0) gpus_ = count;
    remark_ = status_ == 0 ? fmt::format("this process sees {}", gpus_) : explain(status_);
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"))
      remark_ += fmt::format(", with CUDA_VISIBLE_DEVICES=\"{}\"", visible);
  }

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) throw Error(fmt::format("the NVIDIA driver has no {}", name));
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <typename... Arguments>
  void ask(const char* name, Arguments... arguments) const {
    if (const int status = call(name, arguments...); status != 0)
      throw Error(fmt::format("{} in {}", explain(status), name));
  }

  std::string explain(int status) const {
    const char* text = nullptr;
    call("cuGetErrorString", status, &text);
    return fmt::format("the NVIDIA driver gives error {} ({})", status,
                       text != nullptr ? text : "unknown");
  }

  void* library_;
  int status_ = 0;
  int gpus_ = 0;
  std::string remark_;
};

// The bus shows a GPU whose driver is missing, or which a container was not given.
bool has_gpu_on_bus() {
  const auto word_in = [](const std::filesystem::path& path) {
    std::string word;
    std::ifstream(path) >> word;
    return word;
  };
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    // Class 3 is that of display and 3D controllers. NVIDIA's switches and sound have others.
    if (word_in(entry.path() / "vendor") == "0x10de" &&
        word_in(entry.path() / "class").starts_with("0x03"))
      return true;
  }
  return false;
}

bool host_has_gpu() {
  static const bool once =
      Driver::get().gpus() > 0 || Driver::get().is_broken() || has_gpu_on_bus();
  return once;
}

bool user_hides_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || std::string_view(visible) == "-1");
}

}  // namespace

int cuda_device_count() { return why_build_lacks_cuda().empty() ? Driver::get().gpus() : 0; }

std::string describe_gpus() {
  if (const std::string why = why_build_lacks_cuda(); !why.empty()) return "none: " + why;
  const Driver& driver = Driver::get();
  if (driver.gpus() == 0) return "none: " + driver.remark();
  std::map<std::string, int> counts;
  for (int gpu = 0; gpu < driver.gpus(); ++gpu) ++counts[driver.name_of(gpu)];
  std::string text;
  for (const auto& [name, count] : counts) text += fmt::format("{} x {}, ", count, name);
  return text + "CUDA driver " + driver.version();
}

std::optional<GpuFacts> local_gpu() {
  if (cuda_device_count() == 0) return std::nullopt;
  return Driver::get().facts_of(0);
}

DeviceChoice choose_device(DeviceChoice wanted) {
  if (wanted.is_asked_for) return wanted;
  if (user_hides_gpus()) return DeviceKind::kCpu;
  return {host_has_gpu() ? DeviceKind::kCuda : DeviceKind::kCpu, /*is_asked_for=*/false};
}

void require_gpus(int needed) {
  if (cuda_device_count() >= needed) return;
  const std::string need = fmt::format("the job needs {} GPU{}", needed, needed == 1 ? "" : "s");
  if (const std::string why = why_build_lacks_cuda(); !why.empty())
    throw ValueError(fmt::format("{}, but {}. {}", need, why, kHowToAskForCpu));
  const Driver& driver = Driver::get();
  if (driver.gpus() == 0 && host_has_gpu() && !user_hides_gpus()) {
    throw Error(fmt::format("this host has an NVIDIA GPU that cannot be used: {}. {}",
                            driver.remark(), kHowToAskForCpu));
  }
  throw ValueError(
      fmt::format("{} on this host, but {}. {}", need, driver.remark(), kHowToAskForCpu));
}

void refuse_silent_cpu(DeviceChoice device) {
  if (device == DeviceKind::kCpu && choose_device(device) == DeviceKind::kCuda) {
    throw Error(fmt::format(
        "this host has an NVIDIA GPU, but the job was planned for the CPU on a host with none. To "
        "use GPUs, give --device cuda or device=\"cuda\". {}",
        kHowToAskForCpu));
  }
}

}  // namespace shardwright::internal
