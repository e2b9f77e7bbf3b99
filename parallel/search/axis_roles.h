// What each degree shards, in any graph. The recipes and the search both take their shardings from
// here, and those depend on neither the machine, the precision nor any name.
//
// A mesh axis has a role, which fixes the nodes that define it:
//
//   dp   every node shards its batch
//   tp   attention shards its heads, an embedding its rows, and every wide matmul its weight: the
//        tensor parallelism of Megatron-LM. With sp, the nodes between them shard the sequence
//   cp   attention shards its heads and all else the sequence, as in DeepSpeed Ulysses
//   ep   the experts' matmuls shard the experts, and the other matmuls the batch, as in GShard
//
// Every other choice makes the fewest elements cross the axis (eliminate.h). Take
// y = gelu(x @ A) @ B under tp, with x of width w and a hidden layer of 4w:
//
//   A by columns, B by rows   y is all-reduced, and so is x's gradient            2w a token
//   A by rows, B by columns   the hidden layer is, and so is its gradient    8w a token
//
// So Megatron's column-parallel and row-parallel pair comes out, whichever way the weights lie.
#pragma once

#include "parallel/search/shardings.h"

namespace shardwright::internal {

// Whether the part is an attention, of queries, keys and values.
bool is_attention_part(const Part& part);

// The indices of an attention's heads: the key heads, and then the query heads that share each.
std::vector<int> head_indices(const Part& attention);

// Whether the part is a matmul with a weight for each of several batches, as experts have.
bool has_experts(const Part& part);

// Every axis of `mesh` must have a role other than kAnything. The result has one micro-batch.
ShardingCandidate shard_by_roles(const SearchGraph& graph, const Mesh& mesh,
                                 const Constraints& constraints);

}  // namespace shardwright::internal
