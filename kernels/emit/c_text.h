// The text that the C and CUDA back ends share.
#pragma once

#include <string>
#include <vector>

#include "kernels/schedule/nest.h"

namespace shardwright::internal::codegen {

// The type of an element in memory. A 16-bit float is its bits.
std::string c_type(DType dtype);

// The arrays and statements of a nest, as the body of a function in which `block`, `thread`,
// `workspace`, `in0`..., `out0`... and `arg0`... are defined. With `ahead`, a GPU's serial
// loop asks the cache for the packs that it will fetch so many steps later.
std::string function_body(const Nest& nest, DeviceKind device, int ahead = 0);

// Definitions of the conversions, divisions and random functions that such bodies call. They need
// the macro SW_FUNCTION, and the functions float_bits, bits_float, sw_sqrt,
// sw_fabs, and sw_fmod, sw_rint and sw_copysign with their float32 forms.
extern const char* const kCommonPrelude;

}  // namespace shardwright::internal::codegen
