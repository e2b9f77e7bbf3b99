// The loops, compiled for any processor, and the choice among instruction sets.
#include "kernels/cpu/simd/table.h"

namespace shardwright::internal::simd {
namespace {

struct Portable {
  static constexpr int kBytes = 16;
#ifdef __aarch64__
  static constexpr int kRegisters = 32;
#else
  static constexpr int kRegisters = 16;
#endif
  using Words [[gnu::vector_size(kBytes)]] = uint64_t;

  static Words multiply_low_halves(Words a, Words b) { return (a & 0xffffffff) * (b & 0xffffffff); }
};

std::vector<const InstructionSet*> find_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    sets.push_back(&kAvx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace

constinit const InstructionSet kPortable = {"portable", kKernelsOf<Portable, float>,
                                            kKernelsOf<Portable, double>};

const std::vector<const InstructionSet*>& instruction_sets() {
  static const std::vector<const InstructionSet*> sets = find_instruction_sets();
  return sets;
}

}  // namespace shardwright::internal::simd
