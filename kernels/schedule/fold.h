// The ways in which partial results of a reduction become one. Each has a fixed order.
#pragma once

#include <vector>

#include "kernels/schedule/nest_writer.h"

namespace shardwright::internal::codegen {

struct Partial {
  int value = 0;
  Combiner combiner = Combiner::kSum;
};

int combine(TermPool& pool, Combiner combiner, int a, int b);

// Folds the first `count` elements of a private array by halves, destroying them.
int fold_array(NestWriter& writer, int memory, int64_t count, Combiner combiner);

// Folds each partial over a group of `count` adjacent threads, and gives all of them the result.
// The group is one warp, or a whole block of warps. `thread` is the term for a place in it.
void fold_threads(NestWriter& writer, std::vector<Partial>& partials, int thread, int64_t count);

// The sum of exp(x - maximum) over the elements so far and `x`, from the `sum` and `maximum`
// before.
int grow_running_sum(TermPool& pool, int sum, int maximum, int x);

// A running sum relative to `maximum`, made relative to `new_maximum`.
int rescale_running_sum(TermPool& pool, int sum, int maximum, int new_maximum);

}  // namespace shardwright::internal::codegen
