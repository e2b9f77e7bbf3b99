#include "runtime/data/sample_order.h"

#include <bit>
#include <utility>

#include "core/base/random.h"

namespace shardwright::internal {
namespace {

constexpr int kShuffleRounds = 8;

// Element `index` of a permutation of [0, count). A Feistel network permutes the enclosing power of
// four; applied again until the value is in range, it permutes the range, in under four tries on
// average. It ends because the cycle through `index` comes back to `index`.
uint64_t shuffled(uint64_t index, uint64_t count, uint64_t key, uint64_t epoch) {
  const uint64_t half_bits = (std::bit_width(count - 1) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kShuffleRounds; ++round) {
      left = std::exchange(right, left ^ (random_bits(key, epoch, round << 32 | right) & mask));
    }
    index = left << half_bits | right;
  } while (index >= count);
  return index;
}

}  // namespace

uint64_t random_bits(uint64_t key, uint64_t epoch, uint64_t element) {
  const auto words = philox(key, epoch, element);
  return uint64_t{words[1]} << 32 | words[0];
}

int64_t shuffled_sample(int64_t sample, int64_t count, uint64_t seed) {
  return static_cast<int64_t>(
      shuffled(sample % count, count, random_key(seed, "$data.order"), sample / count));
}

}  // namespace shardwright::internal
