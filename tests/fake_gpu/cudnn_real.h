// The real cuDNN, which builds graphs and execution plans with no GPU once it is given a device's
// properties in place of a handle.
#pragma once

#include <cudnn.h>

#include <string>
#include <vector>

#include "tests/fake_gpu/fake.h"

// The real library's function of this name.
#define REAL_CUDNN(name)                                                         \
  ([] {                                                                          \
    static void* const kAddress = fake_gpu::real_symbol("libcudnn.so.9", #name); \
    return reinterpret_cast<decltype(&(name))>(kAddress);                        \
  }())

namespace fake_gpu::cudnn {

// Has a heuristics descriptor choose its engines for `model()`.
void give_device_properties(cudnnBackendDescriptor_t heuristics);

// An attribute of type CUDNN_TYPE_INT64.
int64_t real_integer(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name);

// What the real library says of an engine configuration that its heuristics gave.
struct Engine {
  explicit Engine(cudnnBackendDescriptor_t configuration);

  std::string name;  // The engine's number and its knobs, as in "eng10_k24=1".
  bool on_tensor_cores = false;
  bool deterministic = true;
  bool compiled_at_run_time = false;
  int64_t workspace_bytes = 0;
};

}  // namespace fake_gpu::cudnn
