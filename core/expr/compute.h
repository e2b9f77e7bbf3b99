// Tensor expressions: the body of an op, and the body of a fused kernel.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/types.h"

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
  kMod,  // Integers only, and only of a value >= 0 by a value > 0.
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
  // (key, step, element) -> float64. See core/base/random.h.
  kUniform,
  kNormal,
  kRandomWord,  // The same arguments -> uint32.
  // (float32, uint32) -> a float32 that bfloat16 holds exactly. See core/base/random.h.
  kStochasticRound,
  // Folds its argument over the indices whose bits are set in `integer`, by `combiner`. With a
  // `reducer` it folds the tuple of its arguments, and is part number `component` of the result.
  kReduce,
};

// The numbers of some terms. A body is copied often, and this keeps that to one allocation.
using TermList = absl::InlinedVector<int, 4>;

struct Reducer;

struct Term {
  Code code = Code::kConstant;
  DType type = DType::kInt64;
  TermList args;  // Earlier terms.
  int64_t integer = 0;
  double real = 0;
  Combiner combiner = Combiner::kSum;
  uint8_t component = 0;
  const Reducer* reducer = nullptr;  // Set only for Combiner::kCustom.

  bool operator==(const Term&) const = default;
};

// An associative and commutative function of two tuples. Its kArgument terms number the parts of
// the first tuple, and then those of the second.
struct Reducer {
  std::vector<Term> terms;
  TermList results;
  std::vector<Term> identities;

  // Rebuilds the terms with `make`, which gets each term and what it has made of its arguments.
  template <typename Value, typename Make>
  std::vector<Value> apply(const std::vector<Value>& a, const std::vector<Value>& b,
                           const Make& make) const {
    std::vector<Value> made;
    for (const Term& term : terms) {
      std::vector<Value> args;
      for (const int arg : term.args) args.push_back(made[arg]);
      const auto part = static_cast<size_t>(term.integer);
      made.push_back(term.code != Code::kArgument ? make(term, args)
                     : part < a.size()            ? a[part]
                                                  : b[part - a.size()]);
    }
    std::vector<Value> parts;
    for (const int result : results) parts.push_back(made[result]);
    return parts;
  }
};

constexpr size_t kMaxComponents = 16;

// One copy of each reducer, which lives as long as the process. A malformed one is a ValueError.
const Reducer* intern(const Reducer& reducer);

// Whether two reductions are parts of one tuple.
bool are_siblings(const Term& a, const Term& b);
// The part of the same tuple that has this number.
Term sibling_of(Term reduction, size_t component);

// How many arguments a term takes that is neither a load nor a reduction.
size_t arity_of(Code code);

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
// What a reduction of no elements gives.
Term identity_of(const Term& reduction);

// The binary operation of a combiner: kAdd, kMax or kMin.
Code code_of(Combiner combiner);

std::string describe(Code code);
std::string describe(const Compute& compute);

}  // namespace shardwright::internal
