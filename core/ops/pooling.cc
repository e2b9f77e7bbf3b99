// Pools go over one dimension at a time, the last first. The winner of a tie is then the first in
// row-major order, as in PyTorch.
#include <fmt/format.h>

#include <limits>

#include "core/ops/convolution_sizes.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMostUnrolled = 4;

// Window o has the elements o * stride + tap * dilation - before, of those that there are.
struct Windows {
  explicit Windows(const Attrs& attrs) {
    const Shape& all = attr<Shape>(attrs, "windows");
    axis = all[0], size = all[1], count = all[2], taps = all[3];
    stride = all[4], dilation = all[5], before = all[6];
  }

  int64_t last() const { return (count - 1) * stride + (taps - 1) * dilation - before; }

  int64_t axis, size, count, taps, stride, dilation, before;
};

// Folds `count` terms. A few are written out, so that the loop over the image is the innermost.
// Many take a loop, which all the folds of a body share, as a template can vectorise only one such
// index.
class Fold {
 public:
  Fold(Body& body, int64_t count) : body_(body), count_(count) {}

  Expr operator()(Combiner combiner, const std::function<Expr(Expr)>& term) {
    if (count_ > kMostUnrolled) {
      if (loop_.empty()) loop_ = {body_.index(count_)};
      return body_.reduce(combiner, term(loop_[0]), loop_);
    }
    Expr total = term(body_.integer(0));
    for (int64_t i = 1; i < count_; ++i)
      total = binary(code_of(combiner), total, term(body_.integer(i)));
    return total;
  }

 private:
  Body& body_;
  int64_t count_;
  Exprs loop_;
};

class WindowReader {
 public:
  explicit WindowReader(Body& body) : windows(body.attrs()), fold(body, windows.taps), body_(body) {
    Shape shape = body.shape(0);
    shape[windows.axis] = windows.count;
    at = body.indices(shape);
  }

  // `function` of a tap's element, or `outside`.
  Expr read(Expr tap, const std::function<Expr(Expr)>& function, Expr outside) const {
    const Expr place = at[windows.axis] * body_.integer(windows.stride) +
                       tap * body_.integer(windows.dilation) - body_.integer(windows.before);
    const bool overhangs = windows.before > 0 || windows.last() >= windows.size;
    Exprs from = at;
    from[windows.axis] = overhangs ? nearest_within(place, windows.size) : place;
    const Expr value = function(body_.load(0, from));
    return overhangs ? select(binary(Code::kEqual, from[windows.axis], place), value, outside)
                     : value;
  }

  Expr folded(Combiner combiner) {
    const Expr none = body_.add(identity_of(combiner, widen(body_.dtype(0))));
    return fold(combiner, [&](Expr tap) { return read(tap, std::identity(), none); });
  }

  Windows windows;
  Fold fold;
  Exprs at;

 private:
  Body& body_;
};

void sum_body(Body& body) {
  WindowReader reader(body);
  body.store(reader.at, reader.folded(Combiner::kSum), body.dtype(0));
}

// Also gives the first tap that has the largest element, or a NaN.
void max_body(Body& body) {
  WindowReader reader(body);
  const Expr top = reader.folded(Combiner::kMax);
  const Expr none = body.integer(reader.windows.taps - 1, DType::kInt32);
  const Expr winner = reader.fold(Combiner::kMin, [&](Expr tap) {
    const auto if_it_wins = [&](Expr x) {
      const Expr is_nan = unary(Code::kNot, binary(Code::kEqual, x, x));
      return select(binary(Code::kOr, binary(Code::kEqual, x, top), is_nan),
                    cast(tap, DType::kInt32), none);
    };
    return reader.read(tap, if_it_wins, none);
  });
  body.store(reader.at, top, body.dtype(0));
  // A byte would make a vector of 64 elements, and leave most of a short loop to scalar code.
  body.store(reader.at, winner, DType::kInt32);
}

// Each element sums the windows that hold it or, given the winners, those that it won.
void spread_body(Body& body) {
  const Windows w(body.attrs());
  Shape shape = body.shape(0);
  shape[w.axis] = w.size;
  const Exprs at = body.indices(shape);
  const Expr padded = at[w.axis] + body.integer(w.before);
  const Expr stride = body.integer(w.stride);
  const int64_t span = (w.taps - 1) * w.dilation + 1;
  Fold fold(body, (span + w.stride - 1) / w.stride);
  const Expr total = fold(Combiner::kSum, [&](Expr back) {
    const Expr window = padded / stride - back;
    const Expr offset = padded - window * stride;
    Exprs from = at;
    from[w.axis] = nearest_within(window, w.count);
    const Expr dilation = body.integer(w.dilation);
    const Expr tap = body.input_count() > 1
                         ? cast(body.load(1, from), DType::kInt64)
                         : binary(Code::kMin, offset / dilation, body.integer(w.taps - 1));
    const Expr holds = binary(Code::kAnd, binary(Code::kEqual, from[w.axis], window),
                              binary(Code::kEqual, tap * dilation, offset));
    const Expr grad = body.load(0, from);
    return select(holds, grad, like(grad, 0));
  });
  body.store(at, total, body.dtype(0));
}

// How many of x's last dimensions are pooled.
int64_t pooled_dims(const Tensor& x, const Attrs& attrs) {
  const auto given = attr<int64_t>(attrs, "spatial_dims");
  const int64_t dims = given == 0 ? x.ndim() - 2 : given;
  if (dims >= 1 && dims < x.ndim()) return dims;
  throw ValueError(fmt::format("x has shape {}, but must be [batch, channels, ...] with {} more",
                               to_string(x.shape()),
                               given == 0 ? "one or" : std::to_string(given)));
}

// The attributes of each dimension's pass, the last dimension first.
std::vector<Attrs> passes_of(const Tensor& x, const Attrs& attrs) {
  const int64_t dims = pooled_dims(x, attrs);
  const Shape taps = per_dimension(attrs, "kernel_size", dims, 1);
  const Shape stride =
      attr<Shape>(attrs, "stride").empty() ? taps : per_dimension(attrs, "stride", dims, 1);
  const Shape dilation = per_dimension(attrs, "dilation", dims, 1);
  const Shape padding = padding_of(attrs, dims);
  std::vector<Attrs> passes;
  for (int64_t d = dims; d-- > 0;) {
    const int64_t axis = x.ndim() - dims + d;
    const int64_t size = checked_count("the size of a pooled dimension", x.shape()[axis], 1);
    const int64_t after = padding[dims + d];
    const bool rounds_up = attr<bool>(attrs, "ceil_mode");
    int64_t count = window_count(padding[d] + size + after + (rounds_up ? stride[d] - 1 : 0),
                                 taps[d], stride[d], dilation[d]);
    if (rounds_up && (count - 1) * stride[d] >= padding[d] + size) --count;
    passes.push_back(
        {{"windows", Shape{axis, size, count, taps[d], stride[d], dilation[d], padding[d]}},
         {"after", after}});
  }
  return passes;
}

Tensor starts_of(const Tensor& x, const Windows& w) {
  return iota(x, w.count) * w.stride - w.before;
}

Tensors max_pool(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = inputs[0];
  Tensor places;
  int64_t inner = 1;
  for (const Attrs& pass : passes_of(x, attrs)) {
    const Tensors found =
        apply(TensorAccess::ir(x),
              {.op = &builtin_op("WindowMax"), .attrs = pass, .inputs = values_of({x})});
    x = found[0];
    if (!attr<bool>(attrs, "return_indices")) continue;
    const Windows w(pass);
    const Tensor place =
        along_axis(starts_of(x, w), w.axis, x) + found[1].astype(DType::kInt64) * w.dilation;
    places = places ? place * inner + ops::gather_elements(places, place, w.axis) : place;
    inner *= w.size;
  }
  return places ? Tensors{x, places} : Tensors{x};
}

Tensor avg_pool(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = inputs[0];
  require_float("x", x.dtype());
  Tensor counts = scalar(x, int64_t{1}, DType::kInt64);
  for (const Attrs& pass : passes_of(x, attrs)) {
    const Windows w(pass);
    x = apply("WindowSum", {x}, pass);
    const bool with_padding = attr<bool>(attrs, "count_include_pad");
    const int64_t end = w.size + (with_padding ? attr<int64_t>(pass, "after") : 0);
    const auto taps_below = [&](int64_t limit) {
      return ops::clip(ops::floor_divide(limit + w.dilation - 1 - starts_of(x, w), w.dilation), 0,
                       w.taps);
    };
    const bool is_even = w.last() < end && (with_padding || w.before == 0);
    counts = is_even
                 ? counts * w.taps
                 : counts * along_axis(taps_below(end) - taps_below(with_padding ? -w.before : 0),
                                       w.axis, x);
  }
  const auto divisor = attr<int64_t>(attrs, "divisor_override");
  return divisor != 0 ? x / divisor : x / counts.astype(x.dtype());
}

// Window o is from floor(o * size / count) up to ceil((o + 1) * size / count).
Tensor adapted(const Tensor& x, int64_t axis, int64_t count, bool largest) {
  const int64_t size = checked_count("the size of a pooled dimension", x.shape()[axis], 1);
  if (size % count == 0) {
    const int64_t taps = size / count;
    const Attrs pass = {{"windows", Shape{axis, size, count, taps, taps, 1, 0}}};
    return largest ? apply("WindowMax", {x}, pass) : apply("WindowSum", {x}, pass) / taps;
  }
  const Tensor window = ops::expand_dims(iota(x, count), 1);
  const Tensor first = ops::floor_divide(window * size, count);
  const Tensor end = ops::floor_divide((window + 1) * size + (count - 1), count);
  const int64_t taps = size / count + 2;
  const Tensor places = first + iota(x, taps);
  const Tensor elements = ops::gather(x, ops::minimum(places, end - 1), axis);
  if (largest) {
    const Attrs pass = {{"windows", Shape{axis + 1, taps, 1, taps, taps, 1, 0}}};
    return ops::squeeze(apply("WindowMax", {elements}, pass), {axis + 1});
  }
  const Tensor sum =
      ops::where(along_axis(places < end, axis + 1, elements), elements, 0).sum({axis + 1});
  return sum / along_axis((end - first).reshape({count}), axis, x).astype(x.dtype());
}

Tensor adaptive_pool(Tensor x, const Attrs& attrs, bool largest) {
  require_float("x", x.dtype());
  const int64_t dims = pooled_dims(x, attrs);
  const Shape counts = per_dimension(attrs, "output_size", dims, 1);
  Axes axes;
  for (int64_t d = 0; d < dims; ++d) axes.push_back(x.ndim() - dims + d);
  if (!largest && element_count(counts) == 1) return x.mean(axes, true);
  for (int64_t d = dims; d-- > 0;) x = adapted(x, axes[d], counts[d], largest);
  return x;
}

// The class pools all dimensions but the first two, and the functions the last one, two or three.
Op& declare_pool(OpList& op, const char* name, const char* function, const char* settings,
                 const char* doc) {
  Op& made = op(name)
                 .inputs({"x"})
                 .doc(doc)
                 .settings(settings)
                 .function(function)
                 .attr("spatial_dims", int64_t{0})
                 .batches(Batching::kBatchInFirst);
  for (int dims = 1; dims <= kMostSpatialDims; ++dims) {
    made.function(fmt::format("{}{}d", function, dims),
                  fmt::format("Tensor x, {}, int spatial_dims={}", settings, dims));
  }
  return made;
}

}  // namespace

void declare_pooling(OpList& op) {
  declare_pool(op, "MaxPool", "max_pool",
               "int[] kernel_size, int[] stride=None, int[] padding=0, int[] dilation=1, bool "
               "ceil_mode=False, bool return_indices=False",
               "The largest element of each window of x[batch, channels, ...], and if asked its "
               "place in the channel. The first of a tie gets the gradient.")
      .composite(max_pool);
  declare_pool(op, "AvgPool", "avg_pool",
               "int[] kernel_size, int[] stride=None, int[] padding=0, bool ceil_mode=False, bool "
               "count_include_pad=True, int divisor_override=None, int[] dilation=1",
               "The mean of each window.")
      .attr("divisor_override", int64_t{0})
      .composite(avg_pool);
  declare_pool(op, "AdaptiveAvgPool", "adaptive_avg_pool", "int[] output_size",
               "AvgPool, with the windows that give that size.")
      .composite(
          [](const Tensors& x, const Attrs& attrs) { return adaptive_pool(x[0], attrs, false); });
  declare_pool(op, "AdaptiveMaxPool", "adaptive_max_pool", "int[] output_size",
               "MaxPool, with the windows that give that size.")
      .composite(
          [](const Tensors& x, const Attrs& attrs) { return adaptive_pool(x[0], attrs, true); });

  op("WindowSum").inputs({"x"}).body(sum_body).gradient([](const Backward& b) {
    return apply("WindowSpread", {b.dy()}, b.attrs);
  });
  op("WindowMax").inputs({"x"}).body(max_body).saves(1).gradient([](const Backward& b) {
    return apply("WindowSpread", {b.dy(), b.outputs[1]}, b.attrs);
  });
  op("WindowSpread").inputs({"dy", "winners?"}).body(spread_body);
}

}  // namespace shardwright::internal
