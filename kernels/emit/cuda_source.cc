#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "kernels/emit/c_text.h"
#include "kernels/generate.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal {
namespace {

constexpr const char* kCudaPrelude = R"(
#define SW_FUNCTION static __device__ __forceinline__
#define SW_LIBRARY(name) \
  SW_FUNCTION double sw_##name(double x) { return name(x); } \
  SW_FUNCTION float sw_##name##f(float x) { return name##f(x); }
SW_LIBRARY(fabs) SW_LIBRARY(exp) SW_LIBRARY(log) SW_LIBRARY(sqrt)
SW_LIBRARY(tanh) SW_LIBRARY(erf) SW_LIBRARY(sin) SW_LIBRARY(cos)
SW_LIBRARY(tan) SW_LIBRARY(atan) SW_LIBRARY(log1p) SW_LIBRARY(expm1)
SW_LIBRARY(floor) SW_LIBRARY(ceil) SW_LIBRARY(rint) SW_LIBRARY(trunc)
#define SW_LIBRARY2(name) \
  SW_FUNCTION double sw_##name(double x, double y) { return name(x, y); } \
  SW_FUNCTION float sw_##name##f(float x, float y) { return name##f(x, y); }
SW_LIBRARY2(pow) SW_LIBRARY2(atan2) SW_LIBRARY2(fmod) SW_LIBRARY2(copysign)
#define scalar_log log
#define scalar_cos cos
#define float_bits __float_as_uint
#define bits_float __uint_as_float
#if __CUDA_ARCH__ >= 800
#define SW_HAS_CONVERSIONS
SW_FUNCTION unsigned short to_bfloat16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
SW_FUNCTION unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
SW_FUNCTION float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#endif
template <typename T, int Width>
struct alignas(sizeof(T) * Width) Pack { T lanes[Width]; };
template <int Width, typename T, int Count>
SW_FUNCTION void fetch(T (&lanes)[Count], const T* memory) {
#pragma unroll
  for (int first = 0; first < Count; first += Width) {
    const Pack<T, Width> pack = *(const Pack<T, Width>*)(memory + first);
#pragma unroll
    for (int k = 0; k < Width; ++k) lanes[first + k] = pack.lanes[k];
  }
}
template <int Width, typename T, int Count>
SW_FUNCTION void flush(const T (&lanes)[Count], T* memory) {
#pragma unroll
  for (int first = 0; first < Count; first += Width) {
    Pack<T, Width> pack;
#pragma unroll
    for (int k = 0; k < Width; ++k) pack.lanes[k] = lanes[first + k];
    *(Pack<T, Width>*)(memory + first) = pack;
  }
}
)";

// No pointer is `restrict`, because an output may be an input.
std::string parameters(const Call& call) {
  std::string text;
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    text += fmt::format("const {}* in{}, ", codegen::c_type(call.inputs[k].dtype), k);
  }
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    text += fmt::format("{}* out{}, ", codegen::c_type(call.outputs[k].dtype), k);
  }
  text += "char* workspace";
  for (size_t k = 0; k < call.arguments.size(); ++k) text += fmt::format(", long long arg{}", k);
  return text;
}

}  // namespace

CudaSource generate_cuda(const Call& call) {
  CudaSource source{std::string(kCudaPrelude) + codegen::kCommonPrelude, {}};
  for (const codegen::Nest& nest : codegen::lower_call(call, DeviceKind::kCuda)) {
    if (nest.blocks > std::numeric_limits<int32_t>::max()) {
      throw ValueError(fmt::format("\"{}\" needs {} blocks, and a GPU launches at most 2^31 - 1.",
                                   call.name, nest.blocks));
    }
    // A profiler shows the entry's name.
    std::string entry = fmt::format("{}_{}", nest.pattern, source.launches.size());
    std::replace(entry.begin(), entry.end(), ' ', '_');
    source.text += fmt::format(
        "\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n"
        "  const int block = blockIdx.x, thread = threadIdx.x;\n{}}}\n",
        nest.threads, entry, parameters(call), codegen::function_body(nest, DeviceKind::kCuda));
    source.launches.push_back({entry,
                               {static_cast<uint32_t>(nest.blocks), 1, 1},
                               {static_cast<uint32_t>(nest.threads), 1, 1}});
  }
  return source;
}

}  // namespace shardwright::internal
