#include "launcher/worker/checkup.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>

#include "comm/transports.h"
#include "core/base/array.h"
#include "core/base/error.h"
#include "core/io/nvidia_libraries.h"
#include "core/io/shared_library.h"
#include "kernels/cpu/host_compiler.h"
#include "kernels/devices.h"
#include "launcher/os/host.h"

namespace shardwright::internal {
namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name"))
      return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return "unknown";
}

template <typename Find>
std::string or_why_not(const Find& find) {
  try {
    return find();
  } catch (const Error& error) {
    return fmt::format("{}{}", kUnusable, error.what());
  }
}

// Loads the modules, and says which of NVIDIA's libraries they got.
void add_nvidia_libraries(std::map<std::string, std::string>& facts) {
  facts["CUDA back end"] = or_why_not([] {
    module_symbol("cuda", "shardwright_cuda_module");
    return std::string("loads");
  });
  try {
    module_symbol("cusolver", "shardwright_open_cusolver");
  } catch (const Error& error) {
    facts["cuSOLVER"] = fmt::format("none, so no factorisations: {}", error.what());
  }
  facts.merge(describe_nvidia_libraries());
}

}  // namespace

std::map<std::string, std::string> host_facts(bool cuda) {
  utsname names = {};
  uname(&names);
  const double gibibytes = std::ldexp(static_cast<double>(usable_memory()), -30);
  std::map<std::string, std::string> facts = {
      {"Linux", fmt::format("{} {}", names.release, names.machine)},
      {"processor", processor_name()},
      {"cores", std::to_string(usable_cores())},
      {"memory", fmt::format("{:.0f} GiB", gibibytes)},
      {"GPUs", (cuda && cuda_device_count() == 0 ? std::string(kUnusable) : "") + describe_gpus()}};
  if (cuda) {
    facts["NCCL"] = or_why_not(nccl_version);
    add_nvidia_libraries(facts);
  } else {
    facts["MPI"] = mpi_version();
    facts["C compiler"] = or_why_not([] { return HostCompiler().version(); });
  }
  return facts;
}

double time_all_reduce(Device& device, Communicator& communicator, int group, int64_t members,
                       int64_t bytes) {
  constexpr int kRuns = 4;  // The first also connects the peers.
  const int64_t count = bytes / size_of(DType::kFloat32);
  Array values = Array::of<float>({count}, std::vector<float>(count, 1));
  const std::unique_ptr<Buffer> from = device.allocate(bytes);
  const std::unique_ptr<Buffer> to = device.allocate(bytes);
  device.upload(from->data(), values.bytes());
  device.synchronize();
  double quickest = HUGE_VAL;
  for (int run = 0; run < kRuns; ++run) {
    const auto began = std::chrono::steady_clock::now();
    communicator.wait(communicator.start(
        {.group = group, .send = from->data(), .receive = to->data(), .count = count}));
    device.synchronize();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    if (run > 0) quickest = std::min(quickest, took.count());
  }
  device.download(values.bytes(), to->data());
  if (values != Array::of<float>({count}, std::vector<float>(count, static_cast<float>(members))))
    throw Error("an all-reduce gave a wrong sum");
  return quickest;
}

}  // namespace shardwright::internal
