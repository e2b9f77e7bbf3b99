// Attention's dropout: Philox4x32-10 of core/base/random.h, with a query in each lane.
//
// One call of Philox decides four neighbouring weights of a query. A query's first weight may be
// any of the four, so each lane gathers its decisions as bits, and then shifts out those that came
// before its first key.
#pragma once

#include "kernels/cpu/simd/vectors.h"

namespace shardwright::internal::simd {

template <typename Isa, typename T>
class DropoutLoops {
  using V = Vectors<Isa, T>;
  using Integer = typename V::Integer;
  using Integers = typename V::Integers;
  // Each lane holds a 32-bit word of Philox in its low half. The high half may be anything.
  using Words = typename Isa::Words;
  static constexpr int kWordLanes = Isa::kBytes / sizeof(uint64_t);
  // This many vectors go through Philox's rounds together, to hide the latency of its products.
  static constexpr int kTogether = Isa::kRegisters / 8;
  // The keys that are decided at once. Their bits fit in a lane of any `Integers`.
  static constexpr int64_t kKeys = 32;

 public:
  static void dropout_factors(const DropoutStream& stream, int64_t first_key, int64_t keys, T kept,
                              T* factors) {
    for (int64_t done = 0; done < keys; done += kKeys) {
      const int64_t count = keys - done < kKeys ? keys - done : kKeys;
      Integer decisions[kQueryBlock];
      for (int query = 0; query < kQueryBlock; query += kTogether * kWordLanes)
        decide(stream, query, first_key + done, count, decisions + query);
      for (int64_t query = 0; query < kQueryBlock; query += V::kLanes) {
        Integers bits;
        __builtin_memcpy(&bits, decisions + query, sizeof(bits));
        for (int64_t key = done; key < done + count; ++key, bits >>= 1) {
          V::store(factors + key * kQueryBlock + query,
                   (bits & 1) != 0 ? V::splat(kept) : V::splat(0));
        }
      }
    }
  }

 private:
  // For each query from `query` on, sets bit j of its decisions if it keeps key `first_key + j`.
  static void decide(const DropoutStream& stream, int query, int64_t first_key, int64_t keys,
                     Integer* decisions) {
    Words elements[kTogether];
    __builtin_memcpy(elements, stream.first_element.data() + query, sizeof(elements));
    uint64_t most_skipped = 0;
    for (Words& element : elements) {
      element += static_cast<uint64_t>(first_key);
      for (int lane = 0; lane < kWordLanes; ++lane) most_skipped |= element[lane] % 4;
    }
    Words kept[kTogether] = {};
    for (uint64_t call = 0; 4 * call < most_skipped + keys; ++call) {
      Words words[kTogether][4];
      philox(stream, elements, call, words);
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
#pragma GCC unroll 4
        for (int word = 0; word < 4; ++word) {
          // The difference wraps around, and so has its top bit set, if the weight is kept.
          const Words difference = (stream.threshold - uint64_t{1}) - (words[i][word] & 0xffffffff);
          kept[i] |= difference >> 63 << (4 * call + word);
        }
      }
    }
    for (int i = 0; i < kTogether; ++i) {
      const Words own = kept[i] >> (elements[i] & 3);
      for (int lane = 0; lane < kWordLanes; ++lane)
        decisions[i * kWordLanes + lane] = static_cast<Integer>(own[lane]);
    }
  }

  // The four words of the counter `element / 4 + call`, for each element.
  [[gnu::always_inline]] static void philox(const DropoutStream& stream, const Words* elements,
                                            uint64_t call, Words (*words)[4]) {
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) {
      words[i][0] = (elements[i] >> 2) + call;
      words[i][1] = words[i][0] >> 32;
      words[i][2] = Words{} + stream.step;
      words[i][3] = words[i][2] >> 32;
    }
    Words low_key = Words{} + stream.key;
    Words high_key = low_key >> 32;
    for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
        Words* x = words[i];
        const Words first = Isa::multiply_low_halves(x[0], Words{} + 0xD2511F53);
        const Words second = Isa::multiply_low_halves(x[2], Words{} + 0xCD9E8D57);
        x[0] = (second >> 32) ^ x[1] ^ low_key;
        x[1] = second;
        x[2] = (first >> 32) ^ x[3] ^ high_key;
        x[3] = first;
      }
      low_key += 0x9E3779B9;
      high_key += 0xBB67AE85;
    }
  }
};

}  // namespace shardwright::internal::simd
