#include "core/graph/index.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "core/graph/ir.h"
#include "core/ops/ops.h"

namespace shardwright {
namespace {

constexpr int64_t kPastAnyEnd = std::numeric_limits<int64_t>::max();

// Slices come first, as one op. Then dimensions are dropped and added, and then tensors pick.
class Indexing {
 public:
  Indexing(const Tensor& x, const std::vector<Subscript>& subscripts, Location at)
      : x_(x), from_(x.shape()), at_(at) {
    const auto count = [&]<typename T>(T) {
      return std::count_if(subscripts.begin(), subscripts.end(),
                           [](const Subscript& one) { return std::holds_alternative<T>(one); });
    };
    const int64_t spare = std::ssize(from_) - count(int64_t{}) - count(Slice()) - count(Tensor());
    if (spare < 0) throw ValueError(title() + "there are more indices than dimensions");
    if (count(Ellipsis()) > 1) throw ValueError(title() + "there may be only one ellipsis");
    for (const Subscript& subscript : subscripts) {
      note_run(subscript);
      if (const auto* number = std::get_if<int64_t>(&subscript)) add(*number);
      if (const auto* slice = std::get_if<Slice>(&subscript)) add(*slice);
      if (const auto* tensor = std::get_if<Tensor>(&subscript)) add(*tensor);
      if (std::holds_alternative<NewAxis>(subscript)) visible_dims_.push_back(-1);
      for (int64_t i = 0; std::holds_alternative<Ellipsis>(subscript) && i < spare; ++i)
        add(Slice());
    }
    while (begin_.size() < from_.size()) add(Slice());
  }

  Tensor run() {
    if (slices_ || picks_.empty()) x_ = ops::strided_slice({x_, at_}, begin_, end_, strides_);
    Shape shape;
    for (int64_t dim : visible_dims_) shape.push_back(dim < 0 ? 1 : x_.shape()[dim]);
    if (shape != x_.shape()) x_ = x_.reshape(shape, at_);
    return picks_.empty() ? x_ : pick(shape);
  }

 private:
  std::string title() const {
    return fmt::format("{}indexing \"{}\", of shape {}: ", internal::describe(at_), x_.name(),
                       to_string(from_));
  }

  // NumPy counts integers among the tensors when it asks whether those stand together.
  void note_run(const Subscript& subscript) {
    const bool picks =
        std::holds_alternative<int64_t>(subscript) || std::holds_alternative<Tensor>(subscript);
    if (picks && !in_run_) ++runs_;
    in_run_ = picks;
  }

  void take(int64_t begin, int64_t end, int64_t stride) {
    slices_ |= begin != 0 || end != kPastAnyEnd || stride != 1;
    begin_.push_back(begin);
    end_.push_back(end);
    strides_.push_back(stride);
  }

  void add(int64_t number) {
    const int64_t size = from_[begin_.size()];
    if (number < -size || number >= size) {
      throw ValueError(fmt::format("{}index {} of dimension {} must be from {} to {}", title(),
                                   number, begin_.size(), -size, size - 1));
    }
    take(number, number == -1 ? kPastAnyEnd : number + 1, 1);
  }

  void add(const Slice& slice) {
    visible_dims_.push_back(std::ssize(begin_));
    const bool rises = slice.step > 0;
    take(slice.start.value_or(rises ? 0 : kPastAnyEnd),
         slice.stop.value_or(rises ? kPastAnyEnd : -kPastAnyEnd), slice.step);
  }

  void add(const Tensor& indices) {
    if (!is_integer(indices.dtype())) {
      throw TypeError(
          fmt::format("{}a tensor of indices must hold integers, not {}. A mask would "
                      "make the shape depend on the data; use where or masked_fill.",
                      title(), to_string(indices.dtype())));
    }
    picks_.emplace_back(std::ssize(visible_dims_), indices);
    add(Slice());
  }

  // The picked dimensions become one, and their indices one row-major index.
  Tensor pick(const Shape& shape) {
    const int64_t place = runs_ == 1 ? picks_[0].first : 0;
    Axes order;
    Shape merged;
    for (int64_t d = 0; d < std::ssize(shape); ++d) {
      if (std::any_of(picks_.begin(), picks_.end(),
                      [d](const auto& one) { return one.first == d; }))
        continue;
      order.push_back(d);
      merged.push_back(shape[d]);
    }
    merged.insert(merged.begin() + place, 1);
    Tensor flat;
    for (size_t i = 0; i < picks_.size(); ++i) {
      const auto& [dim, indices] = picks_[i];
      order.insert(order.begin() + place + static_cast<int64_t>(i), dim);
      merged[place] *= shape[dim];
      const Primitive wrap = ops::WrapIndices(shape[dim]);
      const Operand own(wrap({indices, at_}), at_);
      flat = !flat ? std::get<Tensor>(own.value)
                   : ops::where({own < 0, at_}, -1, own + Operand(flat, at_) * shape[dim]);
    }
    if (!std::is_sorted(order.begin(), order.end())) x_ = x_.transpose(order, at_);
    if (picks_.size() > 1) x_ = x_.reshape(merged, at_);
    return ops::gather({x_, at_}, flat, place);
  }

  Tensor x_;
  Shape from_;
  Location at_;
  Shape begin_;
  Shape end_;
  Shape strides_;
  bool slices_ = false;
  Shape visible_dims_;  // For each dimension that the tensors see: the one of x that it is, or -1.
  std::vector<std::pair<int64_t, Tensor>> picks_;  // By their places in `visible_dims_`.
  int runs_ = 0;
  bool in_run_ = false;
};

}  // namespace

Tensor ops::index(const Tensor& x, const std::vector<Subscript>& subscripts, Location at) {
  return Indexing(x, subscripts, at).run();
}

}  // namespace shardwright
