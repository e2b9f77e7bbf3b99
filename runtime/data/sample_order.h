// The order in which a run takes its samples, as a function that any rank can compute.
#pragma once

#include <cstdint>

namespace shardwright::internal {

uint64_t random_bits(uint64_t key, uint64_t epoch, uint64_t element);

// Returns which of `count` samples a run takes as its number `sample`. Each epoch is a permutation.
int64_t shuffled_sample(int64_t sample, int64_t count, uint64_t seed);

}  // namespace shardwright::internal
