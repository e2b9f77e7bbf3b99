// What the stand-ins for NVIDIA's libraries share: the pretend GPUs, their memory and their
// streams. docs/development.md describes `with-fake-gpus`, which preloads them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace fake_gpu {

// An environment variable's value.
std::string variable(const char* name, const char* otherwise = "");

// The card that every pretend GPU imitates: $FAKE_GPU_MODEL, which is h100 or a100.
struct Model {
  std::string name;  // It begins with "Fake", so that no figure is taken for a real card's.
  int major = 0;     // The compute capability.
  int minor = 0;
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  size_t memory_bytes = 0;  // $FAKE_GPU_MEMORY_MIB overrides the card's.
};
const Model& model();

// The host's number for each GPU that $CUDA_VISIBLE_DEVICES leaves to this process.
const std::vector<int>& visible_gpus();

// What this thread last gave to cudaSetDevice, or -1.
int current_device();

// Whether $FAKE_GPU_REFUSE, a list with commas, tells a library to find no way to do this.
bool is_told_to_refuse(std::string_view what);

// Adds a line to the file $FAKE_GPU_LOG, if that is set, for tests to read.
void log(const std::string& line);

// Prints why a call is refused, since NVIDIA's status codes say little, and returns the status.
void explain(const std::string& why);
template <typename Status>
Status refuse(Status status, const std::string& why) {
  explain(why);
  return status;
}

// Ends the process, for what a real GPU would answer with a hang or with wrong numbers.
[[noreturn]] void undefined_behaviour(const std::string& what);
constexpr int kBrokenRuleStatus = 70;

// A function of the real library that a stand-in wraps. It loads the library if need be.
void* real_symbol(const char* library, const char* name);

// Where the bytes at a device address really are. Only queued work may use them. It is undefined
// behaviour, reported with `what`, unless they all lie in one live allocation.
std::byte* device_bytes(const void* address, size_t bytes, std::string_view what);

// Fills memory with bits that are a NaN in every float type, and far out of range as an index.
void fill_with_junk(std::byte* memory, size_t bytes);

// Queues work on a stream of the current device, or adds it to the graph that the stream is
// capturing. It runs later, on another thread and perhaps many times, so it must own its arguments.
// `name` decides how long events say that it took.
cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work);

// c = a b, or c += a b, for dense row-major a[m, k], b[k, n] and c[m, n]. A flag says that an
// operand is stored as its transpose. T is float or double.
template <typename T>
void multiply(int64_t m, int64_t n, int64_t k, const T* a, bool transposed_a, const T* b,
              bool transposed_b, T* c, bool accumulate = false);

}  // namespace fake_gpu
