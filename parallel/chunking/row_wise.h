// Finds whether an SPMD node works row by row, and which dimensions of its operands are the rows.
//
// The rows of logits [batch, seq, classes] are their first two dimensions, taken as one. A node is
// row-wise if each operand has either all the rows or none, and a result's row depends only on the
// same row of the inputs. A node that reduces over all the rows as its last act counts too, since
// its results for several chunks of rows can be combined.
#pragma once

#include <optional>
#include <vector>

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// The dimensions of a value that count its rows, from the outermost digit of a row's number to the
// innermost. Dimensions of size 1 are left out. It is empty for a value that has no rows.
using RowDims = std::vector<int>;

struct RowUse {
  std::vector<int> indices;  // Those of its body that count the rows.
  std::vector<RowDims> inputs;
  std::vector<RowDims> outputs;
  std::optional<Combiner> combiner;  // Set if it reduces over the rows.
};

// How node `n` uses the rows, given that `dims` are those of `value`, which it reads or writes.
// There is none if the node is not row-wise.
std::optional<RowUse> row_use(const SpmdGraph& spmd, int n, int value, const RowDims& dims);

// The dimensions among the first `count` that are larger than 1.
RowDims leading_dims(const Shape& shape, size_t count);

// Whether each row's elements lie together, and the rows in order.
bool rows_are_outermost(const Shape& shape, const RowDims& dims);

int64_t elements_in_row(const Shape& shape, const RowDims& dims);

// A matmul, a convolution, attention or the like. A look-up becomes a generated kernel.
bool runs_in_a_library(const SpmdNode& node);

}  // namespace shardwright::internal
