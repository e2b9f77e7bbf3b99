#include "core/random.h"

#include <xxhash.h>

#include <cmath>
#include <numbers>

namespace shardwright::internal {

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
  return std::sqrt(-2 * std::log((words[0] + 1.0) * 0x1p-32)) *
         std::cos(2 * std::numbers::pi * (words[1] * 0x1p-32));
}

uint64_t random_key(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

}  // namespace shardwright::internal
