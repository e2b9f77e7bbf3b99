// Tensor expressions: the body of an op, and the body of a fused kernel.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/types.h"

namespace shardwright::internal {

// What a term computes. Arithmetic takes arguments of the term's own type and is never done in
// a 16-bit float, which only loads, casts and stores see. Integers wrap around, and a bool result
// is whether the integer one is not 0. Subscripts and indices are int64.
enum class Code : uint8_t {
  kConstant,  // `real` for a float type, else `integer`, which holds a uint64 as its bits.
  kIndex,     // Index number `integer`, counted from 0 within this shard.
  kPosition,  // The same index, counted within the whole tensor. Not in a localised body.
  kKey,       // The random key `integer`. Not in a localised body.
  kArgument,  // Launch argument number `integer`, an int64. Only in a localised body.
  kLoad,      // Input number `integer`; the arguments are its subscripts.
  // To bool: != 0. Float to integer: toward zero and clamped, with 0 for NaN. To bfloat16: through
  // float32.
  kCast,
  // One argument.
  kNeg,
  kAbs,
  kExp,
  kLog,
  kSqrt,
  kTanh,
  kErf,
  kSin,
  kCos,
  kTan,
  kAtan,
  kLog1p,
  kExpm1,
  kFloor,
  kCeil,
  kRound,  // Ties go to even.
  kTrunc,
  kBitNot,  // Integers only.
  kNot,     // Bools only.
  // Two arguments.
  kAdd,
  kSub,
  kMul,
  kDiv,  // On integers, only of a value >= 0 by a value > 0.
  kMod,  // Integers only, likewise.
  // Python's // and %, on integers and floats. An integer divided by 0 gives 0 in both.
  kFloorDiv,
  kFloorMod,
  kPow,    // An integer to a negative power is 0, unless it is 1 or -1.
  kAtan2,  // (y, x)
  kMax,    // NaN wins, as it does in kMin and in reductions.
  kMin,
  kLess,
  kLessEqual,
  kEqual,
  kXor,  // Bit by bit, on bools and integers, as are kAnd and kOr.
  kAnd,
  kOr,
  // (condition, if true, if false). Both sides may be evaluated, so every load must be in bounds
  // whatever the condition is.
  kSelect,
  // (key, step, element) -> float64. See core/random.h.
  kUniform,
  kNormal,
  // Folds its argument over the indices whose bits are set in `integer`, by `combiner`.
  kReduce,
};

// The numbers of some terms. A body is copied often, and this keeps that to one allocation.
using TermList = absl::InlinedVector<int, 4>;

struct Term {
  Code code = Code::kConstant;
  DType type = DType::kInt64;
  TermList args;  // Earlier terms.
  int64_t integer = 0;
  double real = 0;
  Combiner combiner = Combiner::kSum;

  bool operator==(const Term&) const = default;
};

// Writes term `value`, which has the output's type, at the subscripts `at`.
struct Store {
  TermList at;
  int value = 0;

  bool operator==(const Store&) const = default;
};

constexpr int kMaxIndices = 32;

// A flat expression over numbered indices. Store k writes output k, once for each value of the
// indices in its subscripts. A reduction binds its indices only within its argument, so a later
// term may range over them again: `x[i, j] - max_j(x[i, j])` has two indices.
//
// An output may be the very elements of an input. Each element is then read only by the iteration
// that writes it, and that iteration's loads come before any of its stores.
struct Compute {
  Shape extents;
  std::vector<Term> terms;
  std::vector<Store> stores;

  bool operator==(const Compute&) const = default;
};

// For each term, the bits of the indices that its value varies with.
std::vector<uint64_t> free_indices(const Compute& compute);

// The constant that leaves a value unchanged under `combiner`.
Term identity_of(Combiner combiner, DType type);

// kAdd, kMax or kMin.
Code code_of(Combiner combiner);

std::string describe(Code code);
std::string describe(const Compute& compute);

}  // namespace shardwright::internal
