#include "tests/fake_gpu/cudnn_real.h"

#include <algorithm>
#include <map>
#include <memory>

namespace fake_gpu::cudnn {
namespace {

void check(cudnnStatus_t status, const std::string& what) {
  if (status != CUDNN_STATUS_SUCCESS)
    undefined_behaviour("the real cuDNN could not " + what + ": status " + std::to_string(status));
}

cudnnBackendDescriptor_t create(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t descriptor = nullptr;
  check(REAL_CUDNN(cudnnBackendCreateDescriptor)(type, &descriptor), "make a descriptor");
  return descriptor;
}

using Owned = std::shared_ptr<std::remove_pointer_t<cudnnBackendDescriptor_t>>;

// Reads an attribute into `values`, which must have room for it, and drops the unused ones.
template <typename T>
std::vector<T> get(cudnnBackendDescriptor_t from, cudnnBackendAttributeName_t name,
                   cudnnBackendAttributeType_t type, std::vector<T> values = std::vector<T>(1)) {
  int64_t count = std::ssize(values);
  check(REAL_CUDNN(cudnnBackendGetAttribute)(from, name, type, count, &count, values.data()),
        "give attribute " + std::to_string(name));
  values.resize(count);
  return values;
}

// An attribute that holds descriptors is read into ones that the caller has made.
std::vector<Owned> get_descriptors(cudnnBackendDescriptor_t from, cudnnBackendAttributeName_t name,
                                   cudnnBackendDescriptorType_t type, size_t most) {
  std::vector<Owned> owned;
  std::vector<cudnnBackendDescriptor_t> raw;
  while (raw.size() < most) {
    raw.push_back(create(type));
    owned.emplace_back(raw.back(), REAL_CUDNN(cudnnBackendDestroyDescriptor));
  }
  owned.resize(get(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raw).size());
  return owned;
}

// In the form in which cuDNN serializes a device. What `model()` lacks is from NVIDIA's data
// sheets.
std::string properties_json() {
  const Model& card = model();
  const bool hopper = card.major == 9;
  constexpr int kReservedSharedBytes = 1024;
  const std::map<std::string, int64_t> numbers = {
      {"deviceVer", 100 * card.major + 10 * card.minor},
      {"multiProcessorCount", card.multiprocessors},
      {"warpSize", 32},
      {"maxSharedMemoryPerBlock", 48 << 10},
      {"maxSharedMemoryPerBlockOptin", card.shared_bytes_per_multiprocessor - kReservedSharedBytes},
      {"reservedSharedMemoryPerBlock", kReservedSharedBytes},
      {"maxRegistersPerSM", 65536},
      {"regsPerBlock", 65536},
      {"maxCtasPerSM", 32},
      {"maxThreadsPerBlock", 1024},
      {"maxThreadsPerSM", 2048},
      {"totalGlobalMem", card.memory_bytes},
      {"l2CacheSize", (hopper ? 50 : 40) << 20},
      {"smClockRateKHz", hopper ? 1'980'000 : 1'410'000},
      {"memClockRateKHz", hopper ? 2'619'000 : 1'593'000},
      {"supportCoopLaunch", 1},
      {"pciDeviceId", 0},
      {"isTccDriver", 0},
      {"cudaDeviceId", 0},
      {"driverVer", CUDART_VERSION}};
  std::string json = R"({"maxBlockSize":[1024,1024,64],"maxGridSize":[2147483647,65535,65535],)";
  for (const auto& [name, number] : numbers)
    json += '"' + name + "\":" + std::to_string(number) + ",";
  return json + R"("deviceName":")" + card.name + "\"}";
}

}  // namespace

void give_device_properties(cudnnBackendDescriptor_t heuristics) {
  static const auto kProperties = [] {
    cudnnBackendDescriptor_t properties = create(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    const std::string json = properties_json();
    check(
        REAL_CUDNN(cudnnBackendSetAttribute)(properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                             CUDNN_TYPE_CHAR, std::ssize(json), json.data()),
        "read a device's properties");
    check(REAL_CUDNN(cudnnBackendFinalize)(properties), "accept a device's properties");
    return properties;
  }();
  check(REAL_CUDNN(cudnnBackendSetAttribute)(heuristics, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
                                             CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &kProperties),
        "take a device's properties");
}

int64_t real_integer(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  return get<int64_t>(descriptor, name, CUDNN_TYPE_INT64)[0];
}

Engine::Engine(cudnnBackendDescriptor_t configuration) {
  const Owned engine = get_descriptors(configuration, CUDNN_ATTR_ENGINECFG_ENGINE,
                                       CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)[0];
  name = "eng" + std::to_string(real_integer(engine.get(), CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const Owned& knob :
       get_descriptors(configuration, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                       CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    const int type =
        get<int>(knob.get(), CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE)[0];
    name += "_k" + std::to_string(type) + "=" +
            std::to_string(real_integer(knob.get(), CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
  }
  const auto numerics =
      get(engine.get(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
          std::vector<cudnnBackendNumericalNote_t>(CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
  on_tensor_cores = std::ranges::count(numerics, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) != 0;
  deterministic = std::ranges::count(numerics, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) == 0;
  const auto behaviours =
      get(engine.get(), CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
          std::vector<cudnnBackendBehaviorNote_t>(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT));
  compiled_at_run_time =
      std::ranges::count(behaviours, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) != 0;
  workspace_bytes = real_integer(configuration, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE);
}

}  // namespace fake_gpu::cudnn
