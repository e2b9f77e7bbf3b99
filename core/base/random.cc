#include "core/base/random.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace shardwright::internal {
namespace {

// The next two repeat the steps of their namesakes in kernels/emit/prelude.cc, which explains them.
double unit_log(double x) {
  double halvings = 0;
  for (int bits = 32; bits > 0; bits /= 2) {
    const auto scale = static_cast<double>(uint64_t{1} << bits);
    if (x * scale >= std::numbers::sqrt2) continue;
    x *= scale;
    halvings += bits;
  }
  const double ratio = (x - 1) / (x + 1);
  double series = 0;
  for (int power = 21; power > 0; power -= 2) series = series * (ratio * ratio) + 1.0 / power;
  return 2 * ratio * series - halvings * std::numbers::ln2;
}

double turn_cos(double turns) {
  const double angle = 2 * std::numbers::pi * (std::abs(turns - 0.5) - 0.25);
  double series = 1;
  for (int power = 23; power > 1; power -= 2)
    series = 1 - series * (angle * angle * (1.0 / (power * (power - 1))));
  return angle * series;
}

}  // namespace

std::array<uint32_t, 4> philox(uint64_t key, uint64_t step, uint64_t element) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto high = [](uint64_t word) { return static_cast<uint32_t>(word >> 32); };
  std::array<uint32_t, 4> counter = {low(element), high(element), low(step), high(step)};
  uint32_t key0 = low(key);
  uint32_t key1 = high(key);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter[2];
    counter = {high(second) ^ counter[1] ^ key0, low(second), high(first) ^ counter[3] ^ key1,
               low(first)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return counter;
}

double random_uniform(uint64_t key, uint64_t step, uint64_t element) {
  return (philox(key, step, element)[0] >> 8) * 0x1p-24;
}

double random_normal(uint64_t key, uint64_t step, uint64_t element) {
  const std::array<uint32_t, 4> words = philox(key, step, element);
  return std::sqrt(-2 * unit_log((words[0] + 1.0) * 0x1p-32)) * turn_cos(words[1] * 0x1p-32);
}

uint32_t random_word(uint64_t key, uint64_t step, uint64_t element) {
  return philox(key, step, element / 4)[element % 4];
}

uint32_t dropout_threshold(double p) {
  return static_cast<uint32_t>(std::clamp(p * 0x1p32, 0.0, 0x1p32 - 1));
}

float round_stochastically(float x, uint32_t word) {
  if (std::isnan(x)) return x;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + (word & 0xffffU)) & 0xffff0000U);
}

uint64_t random_key(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

}  // namespace shardwright::internal
