// The methods that combine the partial results of a reduction. Each has a fixed order.
#pragma once

#include <vector>

#include "kernels/schedule/nest_writer.h"

namespace shardwright::internal::codegen {

// A reduction so far: a term for each part of its tuple.
struct Partial {
  std::vector<int> values;
  Combiner combiner = Combiner::kSum;
  const Reducer* reducer = nullptr;
};

// Combines `other` into a partial.
void combine(TermPool& pool, Partial& partial, const std::vector<int>& other);

// One element of each of these arrays.
std::vector<int> read_all(NestWriter& writer, const std::vector<int>& memories, int offset);
void write_all(NestWriter& writer, const std::vector<int>& memories, int offset,
               const std::vector<int>& values);

// Folds the first `count` elements of private arrays, one for each part, by halves, destroying
// them.
Partial fold_array(NestWriter& writer, const std::vector<int>& memories, int64_t count,
                   const Term& reduction);

// Folds each partial over a group of `count` adjacent threads, and gives all of them the result.
// The group is one warp, or a whole block of warps. `thread` is the term for a place in it.
void fold_threads(NestWriter& writer, std::vector<Partial>& partials, int thread, int64_t count);

// Folds each partial through shared memory, for any group: `count` threads, `stride` apart, in a
// block of `threads`.
void fold_any_threads(NestWriter& writer, Partial& partial, int64_t count, int64_t stride,
                      int64_t threads);

// What a running sum's elements are taken relative to: their maximum so far, or 0 while that is
// minus infinity, from which no difference can be taken.
int running_shift(TermPool& pool, int maximum);

// A running sum relative to `maximum`, made relative to `new_maximum`.
int rescale_running_sum(TermPool& pool, int sum, int maximum, int new_maximum);

}  // namespace shardwright::internal::codegen
