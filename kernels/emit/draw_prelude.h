// The C function with which a CPU's kernel draws the random words of a run of elements.
#pragma once

namespace shardwright::internal::codegen {

// It follows kCommonPrelude. With AVX2, each 64-bit lane holds one word of one call of Philox in
// its low half, which is all that the multiplication reads. Compilers do not find that form
// themselves.
inline constexpr const char* kCpuDraw = R"(
#ifdef __AVX2__
typedef unsigned long long Counters __attribute__((vector_size(32)));
typedef unsigned long long StoredCounters __attribute__((vector_size(32), aligned(4), may_alias));
typedef int CounterHalves __attribute__((vector_size(32)));
#define SW_TIMES(x, factor) \
  (Counters)__builtin_ia32_pmuludq256((CounterHalves)(x), (CounterHalves)((Counters){0} + factor))
/* Four calls of Philox, for `counter` and the next three. */
SW_FUNCTION void philox4(unsigned* words, unsigned long long key, unsigned long long step,
                         unsigned long long counter) {
  Counters a = (Counters){0, 2, 1, 3} + counter, b = a >> 32;
  Counters c = (Counters){0} + step, d = c >> 32, k0 = (Counters){0} + key, k1 = k0 >> 32;
#define SW_ROUND4 { \
    const Counters p = SW_TIMES(a, 0xD2511F53u), q = SW_TIMES(c, 0xCD9E8D57u); \
    a = (q >> 32) ^ (b ^ k0); b = q; c = (p >> 32) ^ (d ^ k1); d = p; \
    k0 += 0x9E3779B9u; k1 += 0xBB67AE85u; }
  SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4 SW_ROUND4
  const Counters low = (a & 0xffffffffu) | b << 32, high = (c & 0xffffffffu) | d << 32;
  ((StoredCounters*)words)[0] = (Counters){low[0], high[0], low[2], high[2]};
  ((StoredCounters*)words)[1] = (Counters){low[1], high[1], low[3], high[3]};
}
#else
SW_FUNCTION void philox4(unsigned* words, unsigned long long key, unsigned long long step,
                         unsigned long long counter) {
#pragma omp simd
  for (int k = 0; k < 4; ++k) philox(words + 4 * k, key, step, counter + k);
}
#endif
/* The words of `count` elements from number `first` on. Those that do not fill four whole calls go
   through `spare`. */
SW_FUNCTION void draw(unsigned* lanes, long long key, long long step, unsigned long long first,
                      long long count) {
  for (long long done = 0; done < count;) {
    const unsigned long long element = first + done;
    const long long skipped = element & 3, left = count - done;
    if (skipped == 0 && left >= 16) {
      for (; done + 16 <= count; done += 16) philox4(lanes + done, key, step, (first + done) >> 2);
      continue;
    }
    unsigned spare[16];
    philox4(spare, key, step, element >> 2);
    const long long taken = left < 16 - skipped ? left : 16 - skipped;
    for (long long k = 0; k < taken; ++k) lanes[done + k] = spare[skipped + k];
    done += taken;
  }
}
)";

}  // namespace shardwright::internal::codegen
