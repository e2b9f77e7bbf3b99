// Runs a large matmul, and all that reads its result, on a chunk of rows at a time. For a language
// model's head this is the chunked (fused linear) cross-entropy, in which the logits never exist
// whole.
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/base/promotion.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace fuse {
namespace {

constexpr int kNoRows = -1;

// For each input of a call and then each output, the dimension that counts the rows.
using RowDims = std::vector<int>;

// Its first index must be the rows, which it neither folds nor computes with.
std::optional<RowDims> generated_row_dims(const Call& call, int64_t rows) {
  const Compute& body = call.body;
  if (body.extents.empty() || body.extents[0] != rows) return std::nullopt;
  const auto is_row = [&](int term) { return plain_index(body, term) == 0; };
  std::vector<std::optional<int>> dims(call.inputs.size() + call.outputs.size());
  const auto agrees = [&](size_t operand, const View& view, const TermList& at) {
    const auto found = std::ranges::find_if(at, is_row);
    const int dim = found == at.end() ? kNoRows : static_cast<int>(found - at.begin());
    const bool fits = dim == kNoRows || view.shape[dim] == rows;
    return fits && std::ranges::count_if(at, is_row) <= 1 &&
           std::exchange(dims[operand], dim).value_or(dim) == dim;
  };
  for (const Term& term : body.terms) {
    const bool fine = term.code == Code::kLoad
                          ? agrees(term.integer, call.inputs[term.integer], term.args)
                          : std::ranges::none_of(term.args, is_row) &&
                                (term.code != Code::kReduce || (term.integer & 1) == 0);
    if (!fine) return std::nullopt;
  }
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    const Store& store = body.stores[k];
    if (is_row(store.value) || std::ranges::none_of(store.at, is_row) ||
        !agrees(call.inputs.size() + k, call.outputs[k], store.at))
      return std::nullopt;
  }
  RowDims result;
  for (const std::optional<int>& dim : dims) result.push_back(dim.value_or(kNoRows));
  return result;
}

// The rows are a matmul's own, or with `summed` those that it sums over. Chunks then add to one
// result, which must not be rounded to 16 bits each time.
std::optional<RowDims> matmul_row_dims(const Call& call, bool summed) {
  if (call.kind != CallKind::kMatMul) return std::nullopt;
  const bool has_bias = call.inputs.size() == 3;
  if (!summed) return has_bias ? RowDims{1, kNoRows, kNoRows, 1} : RowDims{1, kNoRows, 1};
  if (has_bias || is_half(call.outputs[0].dtype)) return std::nullopt;
  return RowDims{2, 1, kNoRows};
}

// The elements from one row of a view to the next, if no row reaches into another's.
std::optional<int64_t> row_pitch(const View& view, int dim) {
  if (dim == kNoRows) return std::nullopt;
  View row = view;
  row.shape[dim] = 1;
  if (reach(row) > view.strides[dim] * size_of(view.dtype)) return std::nullopt;
  return view.strides[dim];
}

std::optional<int64_t> chunk_of(const Call& call) {
  if (call.kind != CallKind::kMatMul) return std::nullopt;
  const Shape& shape = call.outputs[0].shape;
  if (shape[0] != 1 || !widens_enough_to_chunk(shape[2], call.inputs[0].shape[2]))
    return std::nullopt;
  const int64_t chunk = rows_in_chunk(shape[1], shape[2], call.outputs[0].dtype);
  return chunk < shape[1] ? std::optional(chunk) : std::nullopt;
}

class Chunker {
 public:
  Chunker(Steps& steps, size_t first)
      : steps_(steps),
        first_(first),
        rows_(steps.list[first].call.outputs[0].shape[1]),
        columns_(steps.list[first].call.outputs[0].shape[2]) {}

  // Returns the place of the step after the chunks, or after the matmul if it stays whole.
  size_t run(int64_t chunk) {
    if (!find_members() || !sort_others()) return first_ + 1;
    std::vector<Step> made;
    for (size_t step : before_) made.push_back(std::move(steps_.list[step]));
    for (int64_t begin = 0; begin < rows_; begin += chunk)
      add_chunk({begin, std::min(begin + chunk, rows_)}, made);
    const size_t next = first_ + made.size();
    for (size_t step : after_) made.push_back(std::move(steps_.list[step]));
    const auto at = [&](size_t step) { return steps_.list.begin() + static_cast<int64_t>(step); };
    steps_.list.insert(steps_.list.erase(at(first_), at(members_.rbegin()->first + 1)),
                       std::make_move_iterator(made.begin()), std::make_move_iterator(made.end()));
    return next;
  }

 private:
  bool is_large(const View& view) const { return large_.contains(view.buffer); }

  std::optional<RowDims> row_dims(const Call& call) const {
    if (call.kind == CallKind::kGenerated) return generated_row_dims(call, rows_);
    if (call.kind != CallKind::kMatMul) return std::nullopt;
    const View& a = call.inputs[0];
    const bool summed = !large_.empty() && !(is_large(a) && a.strides[1] == columns_);
    if (a.shape[summed ? 2 : 1] != rows_) return std::nullopt;
    return matmul_row_dims(call, summed);
  }

  // The members are the matmul, and every step that reads a large result of an earlier member.
  bool find_members() {
    for (size_t step = first_; step < steps_.list.size(); ++step) {
      const Call& call = steps_.list[step].call;
      const auto large = [&](const View& view) { return is_large(view); };
      if (std::ranges::any_of(call.outputs, large)) return false;
      if (step != first_ && std::ranges::none_of(call.inputs, large)) continue;
      const std::optional<RowDims> dims = row_dims(call);
      if (!dims || !admit(call, *dims)) return false;
      members_[step] = *dims;
    }
    return true;
  }

  // A chunk may read of another member's result only the same rows.
  bool admit(const Call& call, const RowDims& dims) {
    for (size_t k = 0; k < call.inputs.size(); ++k) {
      const auto written = pitches_.find(call.inputs[k].buffer);
      if (written == pitches_.end()) continue;
      if (!written->second || written->second != row_pitch(call.inputs[k], dims[k])) return false;
    }
    for (size_t k = 0; k < call.outputs.size(); ++k) {
      const View& view = call.outputs[k];
      const std::optional<int64_t> pitch = row_pitch(view, dims[call.inputs.size() + k]);
      if (pitches_.try_emplace(view.buffer, pitch).first->second != pitch) return false;
      if (pitch != columns_) continue;
      // A whole result could have been written over a whole input, but not over its chunks.
      if (steps_.live_out[view.buffer] || has_flag(call, "accumulate")) return false;
      large_.insert(view.buffer);
    }
    return !large_.empty();
  }

  // The steps among the members go before the chunks, unless they must follow one. False if a
  // member must then follow one of those. Transfers keep their order.
  bool sort_others() {
    struct Touched {
      std::set<int> read;
      std::set<int> written;

      bool orders(const Call& call) const {
        const auto is_written = [&](const View& view) { return written.contains(view.buffer); };
        const auto is_read = [&](const View& view) { return read.contains(view.buffer); };
        return std::ranges::any_of(call.inputs, is_written) ||
               std::ranges::any_of(call.outputs, is_written) ||
               std::ranges::any_of(call.outputs, is_read);
      }
      void add(const Call& call) {
        for (const View& view : call.inputs) read.insert(view.buffer);
        for (const View& view : call.outputs) written.insert(view.buffer);
      }
    } members, later;
    bool transfers_follow = false;
    for (size_t step = first_; step <= members_.rbegin()->first; ++step) {
      const Call& call = steps_.list[step].call;
      const bool is_transfer = call.kind == CallKind::kTransfer;
      if (members_.contains(step)) {
        if (later.orders(call)) return false;
        members.add(call);
      } else if (members.orders(call) || later.orders(call) || (is_transfer && transfers_follow)) {
        later.add(call);
        after_.push_back(step);
        transfers_follow |= is_transfer;
      } else {
        before_.push_back(step);
      }
    }
    return true;
  }

  void add_chunk(Range rows, std::vector<Step>& made) {
    std::map<int, int> renamed;
    for (int buffer : large_) {
      renamed[buffer] = static_cast<int>(steps_.buffers.size());
      steps_.buffers.push_back({steps_.buffers[buffer].dtype, {rows.size(), columns_}});
      steps_.live_out.push_back(false);
    }
    for (const auto& [step, dims] : members_) {
      Call& call = made.emplace_back(steps_.list[step]).call;
      if (call.kind == CallKind::kGenerated) call.body.extents[0] = rows.size();
      if (dims.back() == kNoRows && rows.begin > 0) call.attrs["accumulate"] = true;
      auto next = dims.begin();
      for_each_view(call, [&](View& view) {
        const int dim = *next++;
        if (dim == kNoRows) return;
        view.shape[dim] = rows.size();
        if (is_large(view)) {
          view.buffer = renamed.at(view.buffer);
        } else {
          view.offset += rows.begin * view.strides[dim];
        }
      });
    }
  }

  Steps& steps_;
  size_t first_;
  int64_t rows_;
  int64_t columns_;
  std::map<size_t, RowDims> members_;
  std::set<int> large_;                            // Buffers, of which each chunk gets its own.
  std::map<int, std::optional<int64_t>> pitches_;  // Of the buffers that members write.
  std::vector<size_t> before_;
  std::vector<size_t> after_;
};

}  // namespace

void chunk_rows(Steps& steps) {
  for (size_t step = 0; step < steps.list.size();) {
    const std::optional<int64_t> chunk = chunk_of(steps.list[step].call);
    step = chunk ? Chunker(steps, step).run(*chunk) : step + 1;
  }
}

}  // namespace fuse

// A hidden layer is at most about four times as wide as its input, and is mostly saved anyway.
bool widens_enough_to_chunk(int64_t columns, int64_t input_columns) {
  constexpr int64_t kLeastWidening = 5;
  return columns >= kLeastWidening * input_columns;
}

// A chunk's matmuls still fill a GPU, and the sum over chunks moves little beside their work.
int64_t rows_in_chunk(int64_t rows, int64_t columns, DType dtype) {
  constexpr int64_t kLeastRows = 8192;
  constexpr int64_t kLeastColumns = 8192;
  constexpr int64_t kLeastBytes = int64_t{256} << 20;
  constexpr int64_t kMostChunks = 16;
  constexpr int64_t kTile = 256;
  const int64_t chunks =
      std::min({rows / kLeastRows, rows * columns * size_of(dtype) / kLeastBytes, kMostChunks});
  if (chunks < 2 || columns < kLeastColumns) return rows;
  return codegen::divide_up(rows, chunks * kTile) * kTile;
}

}  // namespace shardwright::internal
