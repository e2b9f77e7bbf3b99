// Which type a result has when types meet. docs/types.md gives the rules.
#pragma once

#include "core/base/types.h"

namespace shardwright::internal {

// The type of arithmetic on both: the higher category (bool, integer, float) decides, and within
// one it is the smallest type that holds both. uint64 with a signed type is a TypeError.
DType promote(DType a, DType b);
// Whether `promote` has an answer.
bool can_promote(DType a, DType b);

// The type in which values of this type are computed: float32 for the two 16-bit floats.
DType widen(DType dtype);
// Whether it is float16 or bfloat16.
bool is_half(DType dtype);
// The type itself if it is a float, else float32.
DType as_float(DType dtype);

// The least and the greatest value of bool or an integer type.
int64_t lowest_of(DType dtype);
uint64_t highest_of(DType dtype);
// The value of bool or an integer type that `bits` wraps to. A uint64 is held as its bits.
int64_t wrapped(int64_t bits, DType dtype);

// Below, a number is an Attr that holds a bool, an int64_t, a uint64_t or a double. Any other is a
// TypeError.

// The type of arithmetic on a tensor and a number. It is the tensor's, unless the number is of a
// higher category: then int64 or float32.
DType number_type(const Attr& number, DType beside);
// Whether a number is in a type's range, and whole if the type is. A float type holds any.
bool holds(DType dtype, const Attr& number);
// The type of a constant that stands for a number: `number_type`, or, for an integer which that
// cannot hold, int64 or uint64.
DType constant_type(const Attr& number, DType beside);
// A number as the nearest double.
double real_of(const Attr& number);

}  // namespace shardwright::internal
