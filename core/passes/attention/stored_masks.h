// Finds the structure in a constant array, such as a mask that an exporter computed ahead of time.
#pragma once

#include "core/passes/attention/formulas.h"

namespace shardwright::internal::masks {

// The simplest formula for a view of `array`: a constant, a counter, a function of key - query, or
// a load that leaves out the loops along which the array repeats.
int formula_of_array(const Array& array, Strided view, Formulas& formulas);

}  // namespace shardwright::internal::masks
