// Splits the condition under which a query sees a key into the parts that attention takes.
//
// The condition is a conjunction, and each of its terms is sorted by the loops that it varies with
// and by its form. For example
//
//   key <= query  and  query - key < 512  and  padding[batch, key] != 0
//
// has two terms that depend only on key - query. Evaluating them on each diagonal gives the band
// from -511 to 0. The third does not vary with the query, so it is the key mask. A term of no known
// form stays in a dense mask, so the parts always add up to the condition, whatever the data.
#pragma once

#include "core/ops/attention_spec.h"
#include "core/passes/attention/tracer.h"

namespace shardwright::internal::masks {

// Each int is a formula, or -1 if there is no such part.
struct Visibility {
  // The band: the least and the greatest key - query.
  int64_t lowest = 0;
  int64_t highest = 0;
  int starts = -1;
  int query_documents = -1;
  int key_documents = -1;
  bool same_documents = false;  // Whether the two are one list.
  int key_mask = -1;
  int query_mask = -1;  // A query for which it is false sees nothing.
  int dense_mask = -1;

  int whole = -1;           // All the above as one formula, which reads no stored band.
  bool sees_a_key = false;  // Whether every query is certain to.
};

// The terms of a conjunction, each simplified by knowing that the others hold.
std::vector<int> conjuncts_of(int condition, Formulas& formulas);

Visibility visibility_of(int condition, Tracer& tracer);

// The condition that a band stands for, and the reverse.
int band_condition(const AttentionSpec& spec, Formulas& formulas);
void set_band(const Visibility& visibility, const Extents& extents, AttentionSpec& spec);

}  // namespace shardwright::internal::masks
