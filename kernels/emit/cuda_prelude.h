// The definitions that generated CUDA begins with.
#pragma once

#include <string>

namespace shardwright::internal::codegen {

// With `quick_math`, float32 exponentials and reciprocals are the hardware's own; see
// core/device/call.h. Where there is no such hardware, as in a test on the host, plain C stands for
// each instruction.
std::string cuda_prelude(bool quick_math);

}  // namespace shardwright::internal::codegen
