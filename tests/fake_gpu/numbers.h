// Arithmetic on the host, for the stand-ins that compute.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fake_gpu {

enum class FloatType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

size_t size_of(FloatType type);

// Element `index` of an array. Storing rounds to the nearest, with ties to even.
double load(FloatType type, const std::byte* array, int64_t index);
void store(FloatType type, std::byte* array, int64_t index, double value);

// A function of OpenBLAS, which has LAPACK too. It is loaded on first use, since the stand-ins are
// in every process of a job, its compilers included.
void* blas_symbol(const char* name);

}  // namespace fake_gpu
