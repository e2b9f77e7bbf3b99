// Random numbers as a pure function of a key, a step and an element's place in its whole tensor.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardwright::internal {

// Philox4x32-10. The key is (low, high) of `key`; the counter is (low, high) of `element` and then
// (low, high) of `step`.
std::array<uint32_t, 4> philox(uint64_t key, uint64_t step, uint64_t element);

// A number in [0, 1): the top 24 bits of word 0, times 2^-24, so that float32 holds it exactly.
double random_uniform(uint64_t key, uint64_t step, uint64_t element);

// Box-Muller in float64: sqrt(-2 log((word 0 + 1) 2^-32)) cos(2 pi word 1 2^-32). The log and the
// cos are our own, so that the bits depend on no host's library.
double random_normal(uint64_t key, uint64_t step, uint64_t element);

// The 32 random bits of an element, for dropout and stochastic rounding: word `element % 4` of
// philox(key, step, element / 4). One call of Philox thus serves four neighbours.
uint32_t random_word(uint64_t key, uint64_t step, uint64_t element);

// Dropout with probability `p` drops an element if its `random_word` is less than this, which is
// p 2^32 rounded down, and at most 2^32 - 1. `element` is the row-major place in the whole tensor.
uint32_t dropout_threshold(double p);

// Stochastic rounding to one of the two bfloat16 numbers around `x`, each with a probability that
// makes the mean `x`: adds the low 16 bits of `word` to those of `x`, and then clears them.
float round_stochastically(float x, uint32_t word);

// The key of the random stream called `name` in a graph with this seed.
uint64_t random_key(uint64_t seed, std::string_view name);

}  // namespace shardwright::internal
