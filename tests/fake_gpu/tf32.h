// TF32, as the stand-ins imitate it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace fake_gpu {

// To the nearest number with 10 bits of mantissa, with ties away from zero, as cvt.rna.tf32 does.
inline float round_to_tf32(double value) {
  const auto single = static_cast<float>(value);
  if (!std::isfinite(single)) return single;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(single) + 0x1000U) & ~0x1fffU);
}

}  // namespace fake_gpu
