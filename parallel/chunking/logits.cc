#include "parallel/chunking/logits.h"

#include <algorithm>
#include <utility>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// The most elements that any holder has of a dimension.
int64_t largest_extent(const DimLayout& dim) {
  int64_t extent = 1;
  for (Factor factor : dim) {
    const int64_t blocks = block_count(factor.axes);
    factor.axes = {{blocks, 1}};
    int64_t largest = 0;
    for (int64_t block = 0; block < blocks; ++block)
      largest = std::max(largest, block_of(factor, {block, 0}).size());
    extent *= largest;
  }
  return extent;
}

bool is_forward_work(const Node& node) {
  return node.origin.role == Role::kForward ||
         (node.origin.role == Role::kBackward && node.origin.recompute);
}

class LogitsFinder {
 public:
  LogitsFinder(const SpmdGraph& spmd, const SpmdReaders& readers, int head)
      : spmd_(spmd), readers_(readers), head_(spmd.nodes[head]) {}

  Logits run() {
    const int result = head_.node.outputs[0];
    const Shape shape = shape_of(result);
    vocabulary_ = shape.back();
    add_wide(result, leading_dims(shape, shape.size() - 1));
    while (!pending_.empty()) {
      const int value = pending_.back();
      pending_.pop_back();
      const RowDims& dims = found_.wide.at(value);
      if (readers_.is_port[value]) refuse("they are an output of the plan", -1);
      add_node(spmd_.values[value].node, value, dims);
      for (const int reader : readers_.nodes[value]) add_node(reader, value, dims);
    }
    return std::move(found_);
  }

 private:
  Shape shape_of(int value) const { return global_shape(spmd_.values[value].layout); }

  bool is_wide(int value, const RowDims& dims) const {
    return !dims.empty() && 2 * elements_in_row(shape_of(value), dims) > vocabulary_;
  }

  // The forward and backward tasks of a stage can be joined, but no others.
  bool runs_with_head(const SpmdNode& node) const {
    return node.node.origin.stage == head_.node.origin.stage &&
           (node.schedule_slot == head_.schedule_slot ||
            (node.schedule_slot.in_loop() && head_.schedule_slot.in_loop()));
  }

  void refuse(const char* obstacle, int n) {
    if (!found_.obstacle.empty()) return;
    found_.obstacle = obstacle;
    found_.blocker = n;
  }

  void add_wide(int value, const RowDims& dims) {
    const auto [entry, is_new] = found_.wide.try_emplace(value, dims);
    if (is_new) pending_.push_back(value);
    if (entry->second != dims) refuse("they are read both by rows and by columns", -1);
  }

  // An input that is fed, or is not made row by row, exists whole in any case. A constant is made
  // where it is read, and has readers that have nothing to do with the logits.
  bool is_made_by_rows(int value, const RowDims& dims) const {
    const int n = spmd_.values[value].node;
    return n >= 0 && !spmd_.nodes[n].node.inputs.empty() && runs_with_head(spmd_.nodes[n]) &&
           row_use(spmd_, n, value, dims);
  }

  void add_node(int n, int value, const RowDims& dims) {
    const SpmdNode& node = spmd_.nodes[n];
    if (found_.nodes.contains(n)) return;
    const bool leaves = node.transfer >= 0 && spmd_.transfers[node.transfer].from_stage !=
                                                  spmd_.transfers[node.transfer].to_stage;
    if (leaves) return refuse("they are sent to another stage for", n);
    if (!runs_with_head(node)) return refuse("all micro-batches of them are needed by", n);
    const std::optional<RowUse> use = row_use(spmd_, n, value, dims);
    if (!use) {
      return refuse(node.transfer >= 0 ? "their rows move between ranks for"
                                       : "their rows are not taken one by one in",
                    n);
    }
    found_.nodes[n] = *use;
    for (size_t k = 0; k < use->inputs.size(); ++k) {
      const int input = node.node.inputs[k];
      if (is_wide(input, use->inputs[k]) && is_made_by_rows(input, use->inputs[k]))
        add_wide(input, use->inputs[k]);
    }
    size_t wide_outputs = 0;
    for (size_t k = 0; k < use->outputs.size(); ++k) {
      if (!is_wide(node.node.outputs[k], use->outputs[k])) continue;
      add_wide(node.node.outputs[k], use->outputs[k]);
      ++wide_outputs;
    }
    if (wide_outputs == 0) {
      found_.sinks.insert(n);
    } else if (wide_outputs < use->outputs.size()) {
      refuse("large and small results come together from", n);
    }
  }

  const SpmdGraph& spmd_;
  const SpmdReaders& readers_;
  const SpmdNode& head_;
  int64_t vocabulary_ = 0;
  Logits found_;
  std::vector<int> pending_;
};

}  // namespace

SpmdReaders::SpmdReaders(const SpmdGraph& spmd)
    : nodes(spmd.values.size()), is_port(spmd.values.size()) {
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    for (const int input : spmd.nodes[n].node.inputs) nodes[input].push_back(n);
  }
  for (const SpmdPort& port : spmd.ports) is_port[port.value] = true;
}

std::optional<HeadMatmul> as_head_matmul(const SpmdGraph& spmd, int n,
                                         const HeadChunkLimits& limits) {
  const Node& node = spmd.nodes[n].node;
  if (!node.body || !node.op->is(kBilinear) || !is_forward_work(node)) return std::nullopt;
  const SpmdValue& result = spmd.values[node.outputs[0]];
  const Shape shape = global_shape(result.layout);
  if (shape.size() < 2 || shape.back() < limits.least_columns || element_count(shape) == 0)
    return std::nullopt;
  const RowDims dims = leading_dims(shape, shape.size() - 1);
  const std::optional<RowUse> use =
      dims.empty() ? std::nullopt : row_use(spmd, n, node.outputs[0], dims);
  if (!use || use->inputs[0].empty() == use->inputs[1].empty()) return std::nullopt;
  const int rows = use->inputs[0].empty() ? 1 : 0;
  HeadMatmul head{.vocabulary = shape.back(),
                  .depth = elements_in_row(global_shape(spmd.values[node.inputs[rows]].layout),
                                           use->inputs[rows]),
                  .rows = 1,
                  .columns = largest_extent(result.layout.dims.back()),
                  .dtype = result.dtype};
  for (const int dim : dims) head.rows *= largest_extent(result.layout.dims[dim]);
  return head;
}

bool ends_in_reductions(const SpmdGraph& spmd, const SpmdReaders& readers, int matmul) {
  // The queries are the largest part of a fused QKV projection, and at least a third of it.
  constexpr int64_t kSmallerBy = 4;
  const auto size_of_value = [&](int value) {
    return element_count(global_shape(spmd.values[value].layout));
  };
  const int result = spmd.nodes[matmul].node.outputs[0];
  const int64_t least = size_of_value(result) / kSmallerBy;
  // The readers of a recomputed copy are the loss's gradient, which may reduce nothing itself.
  bool is_reduced = spmd.nodes[matmul].node.origin.role == Role::kBackward;
  std::set<int> seen;
  for (std::vector<int> pending = {result}; !pending.empty();) {
    const int value = pending.back();
    pending.pop_back();
    for (const int n : readers.nodes[value]) {
      const SpmdNode& reader = spmd.nodes[n];
      if (!is_forward_work(reader.node) || !seen.insert(n).second) continue;
      if (runs_in_a_library(reader)) return false;
      for (const int output : reader.node.outputs) {
        if (size_of_value(output) > least) {
          pending.push_back(output);
        } else {
          is_reduced |= !reader.free;
        }
      }
    }
  }
  return is_reduced;
}

Logits find_logits(const SpmdGraph& spmd, const SpmdReaders& readers, int head) {
  return LogitsFinder(spmd, readers, head).run();
}

}  // namespace shardwright::internal
