// Lets the rows whose target is ignored skip the head, as most rows of chat data can.
//
// Shapes are static, so the rows are sorted: those that are wanted come first, in their order. A
// chunk that then holds none of them is skipped. With chunks of two rows:
//
//     targets      -100  7  -100  -100  3  5  -100  -100
//     sorted rows  [1 4] [5 0] [2 3] [6 7]         Three are wanted, so two chunks run.
//
// The results are put back in the first order, with zeros for the rows that did not run. That is
// exact: the loss leaves such a row out, and its gradient is zero.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "parallel/chunking/logits.h"
#include "parallel/chunking/splice.h"

namespace shardwright::internal {

// A value with one bool for each row of the logits, which is true where the row can change no
// result. There is one if a single loss with an `ignore_index` is all that reads them.
struct IgnoredRows {
  int value = 0;
  RowDims dims;
};
std::optional<IgnoredRows> find_ignored_rows(const SpmdGraph& spmd, const Logits& logits);

// Whether zeros may stand for the ignored rows of the results of node `n`, which is in a loop. They
// may for the loss's own values and for gradients, but not for a function of the rows' losses.
bool may_skip_rows_of(const SpmdGraph& spmd, const Logits& logits, const IgnoredRows& ignored,
                      int n);

// A dense tensor of rows, each of `pitch` elements.
struct RowTensor {
  BufferPlace place;
  DType dtype = DType::kFloat32;
  int64_t pitch = 0;
};

// Adds the calls that sort one holder's rows to a list, and those that put them back.
class RowSorter {
 public:
  RowSorter(Origin origin, int64_t rows, int64_t chunk_rows, const Target& target, CallList& list)
      : origin_(std::move(origin)),
        rows_(rows),
        chunk_rows_(chunk_rows),
        target_(target),
        list_(list) {}

  // This comes first.
  void find_order(BufferPlace ignored);
  View wanted_count() const { return dense_view_at(count_, {DType::kInt64, {}}); }
  BufferPlace sorted(const RowTensor& tensor);
  // A place for the sorted rows of `tensor`, from which `restore_order` will fill it.
  BufferPlace to_restore(const RowTensor& tensor);
  void restore_order();

 private:
  class SmallGraph;

  Origin origin_;
  int64_t rows_;
  int64_t chunk_rows_;
  const Target& target_;
  CallList& list_;
  BufferPlace count_;    // How many rows are wanted.
  BufferPlace order_;    // For each sorted row, the row that it was.
  BufferPlace sources_;  // For each row, the sorted row that it is, or -1 if that does not run.
  std::vector<std::pair<BufferPlace, RowTensor>> restored_;
};

}  // namespace shardwright::internal
