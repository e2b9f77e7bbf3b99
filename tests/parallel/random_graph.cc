#include "tests/parallel/random_graph.h"

#include <numeric>

#include "core/graph/index.h"
#include "tests/arrays.h"
#include "tests/parallel/random_marks.h"
#include "tests/parallel/random_typed_graph.h"

namespace shardwright::testing {
namespace {

constexpr int64_t kMaxElements = 600;

// Grows a graph from a pool of tensors. Values stay near 1, and no op has a kink where rounding
// noise could land, so that any difference between layouts is a fault.
class Grower {
 public:
  explicit Grower(uint64_t seed)
      : dice_(seed),
        case_{Graph(seed)},
        batch_(dice_.between(1, 9)),
        mixes_samples_(dice_.chance(40)) {}

  RandomCase run(bool marked) {
    pool_.push_back(linear(dice_.chance(25) ? embedded() : input(random_shape())));
    for (int64_t left = dice_.between(1, 9); left > 0; --left) {
      const Tensor x = dice_.chance(70) ? pool_.back() : dice_.pick(pool_);
      const Tensor y = grow(x);
      if (y.ndim() >= 1 && y.ndim() <= 5 && element_count(y.shape()) <= kMaxElements)
        pool_.push_back(y);
    }
    Tensor loss = loss_of(pool_.back());
    if (dice_.chance(40)) loss = loss + loss_of(dice_.pick(pool_)) * 0.5;
    if (dice_.chance(20)) loss = loss + ops::square(dice_.pick(parameters_)).sum() * 0.1;
    case_.outputs = {loss, pool_.back(), dice_.pick(pool_)};

    PlanOptions& options = case_.options;
    options.devices = static_cast<int>(dice_.between(1, 8));
    options.num_micro_batches = dice_.chance(50) ? 1 : static_cast<int>(dice_.between(2, 5));
    options.pipeline_schedule =
        dice_.pick<PipelineSchedule>({PipelineSchedule::kGPipe, PipelineSchedule::kOneFOneB});
    options.fused_attention = dice_.chance(70);
    options.precision = Precision::kFp64;
    options.clip_norm = dice_.chance(50) ? 0.05 : 0;
    // With a large eps, since AdamW magnifies a gradient that is only rounding noise.
    if (dice_.chance(90))
      options.optimizer =
          dice_.pick<optim::Optimizer>({optim::SGD{0.1}, optim::AdamW{.lr = 0.01, .eps = 1e-3}});
    if (marked) mark_randomly(loss, options.devices, dice_);
    return std::move(case_);
  }

 private:
  std::string fresh_name(const char* kind) { return kind + std::to_string(names_++); }

  Shape random_shape() {
    Shape shape = {batch_};
    for (int64_t left = dice_.between(1, 2); left > 0; --left) shape.push_back(dice_.between(1, 6));
    return shape;
  }

  Tensor feed(Array array) {
    const std::string name = fresh_name("x");
    const bool has_batch = !array.shape().empty() && array.shape()[0] == batch_;
    Tensor x = case_.graph.input(name, array.shape(), array.dtype(),
                                 has_batch ? std::optional(0) : std::nullopt);
    case_.feeds[name] = std::move(array);
    return x;
  }

  Tensor input(const Shape& shape) {
    return feed(random_array(shape, dice_.seed(), DType::kFloat32));
  }

  // Sometimes one that is already in use.
  Tensor parameter(const Shape& shape) {
    for (const Tensor& known : parameters_) {
      if (known.shape() == shape && dice_.chance(50)) return known;
    }
    const std::string name = fresh_name("w");
    parameters_.push_back(
        dice_.chance(50)
            ? case_.graph.parameter(name, shape, init::normal(0.5))
            : case_.graph.parameter(name, random_array(shape, dice_.seed(), DType::kFloat32)));
    return parameters_.back();
  }

  Tensor embedded() {
    const int64_t rows = dice_.between(1, 7);
    const Tensor ids = feed(random_ids({batch_, dice_.between(1, 4)}, rows, dice_.seed()));
    return ops::embedding(ids, parameter({rows, dice_.between(1, 6)}));
  }

  // An axis of `x`, which is not the first unless samples may mix.
  int64_t axis(const Tensor& x) {
    return dice_.between(mixes_samples_ || x.ndim() == 1 ? 0 : 1, x.ndim() - 1);
  }

  Tensor linear(const Tensor& x) {
    const int64_t inner = x.shape().back();
    const int64_t outer = dice_.between(1, 6);
    return dice_.chance(30) ? ops::MatMul(false, true)(x, parameter({outer, inner}))
                            : ops::matmul(x, parameter({inner, outer}));
  }

  // Something that broadcasts against `x`.
  Tensor partner(const Tensor& x) {
    for (auto other = pool_.rbegin(); other != pool_.rend(); ++other) {
      if (other->shape() == x.shape() && dice_.chance(40)) return *other;
    }
    if (dice_.chance(20)) return input(x.shape());
    Shape shape = x.shape();
    shape.erase(shape.begin(), shape.begin() + dice_.between(dice_.chance(20) ? 0 : 1, x.ndim()));
    for (int64_t& size : shape) size = dice_.chance(20) ? 1 : size;
    return parameter(shape);
  }

  Tensor reshaped(const Tensor& x) {
    const int64_t count = element_count(x.shape());
    if (mixes_samples_) return x.reshape(dice_.factors(count, dice_.between(1, 4)));
    Shape shape = dice_.factors(count / x.shape()[0], dice_.between(1, 3));
    if (dice_.chance(70)) shape.insert(shape.begin(), 1);
    shape[0] *= x.shape()[0];
    return x.reshape(shape);
  }

  Tensor transposed(const Tensor& x) {
    std::vector<int64_t> order(x.ndim());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[axis(x)], order[axis(x)]);
    return x.transpose(order);
  }

  Tensor attended(const Tensor& x) {
    if (x.ndim() != 3) return linear(x);
    const int64_t key_heads = dice_.between(1, 3);
    const auto heads = [&](int64_t count, int64_t size = 2) {
      return ops::matmul(x, parameter({x.shape()[2], count * size}))
          .reshape({x.shape()[0], x.shape()[1], count, size});
    };
    Tensor q = heads(key_heads * dice_.between(1, 3));
    const Tensor angles = case_.graph.arange(x.shape()[1], DType::kFloat32).reshape({-1, 1});
    if (dice_.chance(50)) q = ops::rotary(q, ops::cos(angles), ops::sin(angles));
    const Tensor k = heads(key_heads);
    const Tensor v = heads(key_heads, dice_.between(1, 3));
    return any_attention(q, k, v).reshape({x.shape()[0], x.shape()[1], -1});
  }

  Tensor any_attention(const Tensor& q, const Tensor& k, const Tensor& v) {
    const ops::AttentionOptions options = attention_options(q.shape());
    if (dice_.chance(15)) return ops::attention(q, k, v, options.causal);
    if (options.starts && dice_.chance(40)) return ops::packed_attention(q, k, v, options.starts);
    if (dice_.chance(80)) return ops::attention(q, k, v, options);
    std::vector<Operand> inputs;
    for (const Tensor& heads : {q, k, v}) inputs.emplace_back(ops::swapaxes(heads, 1, 2));
    if (options.mask || options.bias)
      inputs.emplace_back(options.mask ? options.mask : options.bias);
    const ops::ScaledDotProductAttention attend(options.dropout_p, options.causal);
    return ops::swapaxes(attend.apply(inputs)[0], 1, 2);
  }

  ops::AttentionOptions attention_options(const Shape& q) {
    const auto of_tokens = [&](int64_t count) {
      return feed(random_ids({q[0], q[1]}, count, dice_.seed()));
    };
    // It broadcasts to the scores.
    const auto mask_shape = [&](int64_t batch) {
      Shape shape = {batch, q[2], q[1], q[1]};
      for (int64_t& size : shape) size = dice_.chance(35) ? 1 : size;
      return shape;
    };
    ops::AttentionOptions options{.causal = dice_.chance(50)};
    if (dice_.chance(25)) options.dropout_p = 0.3;
    if (dice_.chance(20)) options.window = dice_.between(1, 3);
    if (dice_.chance(20)) options.query_offset = dice_.between(-2, 2);
    if (dice_.chance(20)) options.softcap = 1.5;
    if (dice_.chance(25)) options.mask = input(mask_shape(q[0])) > -0.5;
    if (dice_.chance(25))
      options.bias = dice_.chance(70) ? parameter(mask_shape(1)) : input(mask_shape(q[0]));
    if (dice_.chance(25)) options.key_mask = of_tokens(3);
    if (dice_.chance(25)) options.documents = of_tokens(2);
    if (dice_.chance(25)) options.starts = of_tokens(q[1]);
    if (dice_.chance(25)) options.sinks = parameter({q[2]});
    return options;
  }

  Tensor sliced(const Tensor& x) {
    const int64_t along = axis(x);
    const int64_t size = x.shape()[along];
    if (dice_.chance(35)) return ops::concat({x, ops::tanh(x)}, along);
    if (dice_.chance(50)) return dice_.pick(ops::split(x, dice_.divisor(size), along));
    const int64_t start = dice_.between(0, size - 1);
    return ops::narrow(x, along, start, dice_.between(1, size - start));
  }

  Tensor reduced(const Tensor& x) {
    const Axes axes = {axis(x)};
    const bool keep = dice_.chance(50);
    switch (dice_.between(0, 3)) {
      case 0:
        return x.sum(axes, keep);
      case 1:
        return x.mean(axes, keep);
      // Noise of its own, so that there are no ties.
      case 2:
        return (x + input(x.shape())).max(axes, keep);
      default:
        return x * 0.5 - x.mean(axes, true);
    }
  }

  Tensor normed(const Tensor& x) {
    const Tensor weight = parameter({x.shape().back()});
    return dice_.chance(50) ? ops::rms_norm(x, weight, 0.1)
                            : ops::layer_norm(x, weight, parameter(weight.shape()), 0.1);
  }

  // Ops that are differentiated through their parts, or that move elements about.
  Tensor composed(const Tensor& x) {
    const int64_t along = axis(x);
    const int64_t size = x.shape()[along];
    Shape widths(2 * x.ndim());
    widths[2 * along] = widths[2 * along + 1] = dice_.between(1, 2);
    std::vector<Subscript> subscripts(along, Slice());
    switch (dice_.between(0, 8)) {
      case 0:
        return ops::cumsum(x, along) / size;
      case 1:
        return dice_.chance(50) ? ops::pad(x, widths, "constant", 1)
                                : ops::pad(x, widths, "reflect");
      case 2:
        subscripts.emplace_back(Slice{.step = dice_.pick<int64_t>({-2, -1, 2})});
        return ops::index(x, subscripts);
      case 3:
        return ops::take(x, case_.graph.constant(random_ids({3}, size, dice_.seed())), along);
      case 4:
        return ops::stack({x, ops::roll(x, {1}, {along})}, -1);
      case 5:
        return ops::logsumexp(x, {along}, true) - ops::var(x, {along}, true, 0);
      case 6:
        return ops::prod(ops::tanh(x), {along}, true);
      case 7:
        return ops::einsum("...i,ji->...j",
                           {x, parameter({dice_.between(1, 4), x.shape().back()})});
      default:
        return ops::log_softmax(ops::softplus(x), along);
    }
  }

  // Channels are made to fall into groups, of one channel each in a depthwise convolution.
  Tensor convolved(const Tensor& x) {
    const int64_t groups = dice_.between(1, 4);
    const int64_t channels = groups * dice_.between(1, 2);
    const int64_t outputs = groups * dice_.between(1, 3);
    const Tensor rows = x.reshape({x.shape()[0], -1, x.ndim() > 1 ? x.shape().back() : 1});
    const Tensor image = ops::Conv()(rows, parameter({channels, rows.shape()[1], 1}));
    const int64_t taps = dice_.between(1, 3);
    const ops::Sliding sliding{.stride = {dice_.between(1, 2)}, .padding = {taps / 2}};
    if (dice_.chance(25))
      return ops::ConvTranspose({}, groups)(image, parameter({channels, outputs / groups, taps}));
    const Tensor weight = parameter({outputs, channels / groups, taps});
    return dice_.chance(50) ? ops::Conv(sliding, groups)(image, weight)
                            : ops::Conv(sliding, groups)(image, weight, parameter({outputs}));
  }

  // Look-ups, picks for each sample, and slices and concatenation along the batch.
  Tensor indexed(const Tensor& x) {
    if (x.ndim() == 1) return linear(x);
    const int64_t rows = x.shape()[0];
    const int64_t along = axis(x);
    const auto ids = [&](const Shape& shape, int64_t count) {
      return feed(random_ids(shape, count, dice_.seed()));
    };
    switch (dice_.between(0, mixes_samples_ ? 6 : 4)) {
      case 0:
        return ops::index(x, {case_.graph.arange(rows), ids({rows}, x.shape()[1])});
      case 1:
        return ops::take_along_axis(x, ids(x.shape(), x.shape()[along]), along);
      case 2:
        return ops::Scatter(along, "sum")(x, ids(x.shape(), x.shape()[along]), ops::tanh(x));
      // Two inputs go through one layer together and are then compared, as in DPO.
      case 3: {
        const Tensor both = linear(ops::concat({x, input(x.shape())}, 0));
        return ops::index(both, {Slice{.stop = rows}}) - ops::index(both, {Slice{.start = rows}});
      }
      case 4:
        return ops::concat({x, ops::tanh(x)}, 0);
      case 5:
        return ops::index(x, {ids({dice_.between(1, 4)}, rows)});
      default:
        return ops::index(x, {Slice{.start = dice_.between(0, rows - 1), .step = 2}});
    }
  }

  // Adds the extremes of an input of any element type.
  Tensor with_typed_input(const Tensor& x) {
    const Tensor given = feed(random_elements(x.shape(), random_dtype(dice_.seed()), dice_.seed()));
    const Axes axes = {dice_.between(0, x.ndim() - 1)};
    const Tensor extreme = dice_.chance(50) ? given.max(axes, true) : given.min(axes, true);
    return x + ops::tanh(extreme.astype(DType::kFloat32) / 100);
  }

  // Keeps a running mean of `x`, and subtracts what it was before the step. A second buffer, of any
  // element type, keeps whether the mean has been large.
  Tensor with_buffer(const Tensor& x) {
    const Tensor mean = x.detach().mean({0}, true);
    const Array never(random_dtype(dice_.seed()), mean.shape());
    const Tensor was_large = case_.graph.buffer(fresh_name("b"), never);
    ops::assign(was_large, (ops::not_equal(was_large, 0) | (mean > 0.123)).astype(never.dtype()));
    const Tensor running =
        case_.graph.buffer(fresh_name("b"), Array(DType::kFloat32, mean.shape()));
    Tensor centred = x - running;
    ops::assign(running, running * 0.5 + mean * 0.5);
    return centred;
  }

  Tensor grow(const Tensor& x) {
    if (dice_.chance(8)) return convolved(x);
    if (x.ndim() == 3 && dice_.chance(10)) return attended(x);
    if (dice_.chance(12)) return indexed(x);
    if (dice_.chance(8)) return dice_.chance(50) ? with_typed_input(x) : with_buffer(x);
    if (dice_.chance(20)) return composed(x);
    switch (dice_.between(0, 17)) {
      case 0:
      case 1:
        return linear(x);
      case 2:
        return x + partner(x);
      case 3:
        return partner(x) - x;
      case 4:
        return x * partner(x);
      case 5:
        return x / (ops::square(partner(x)) + 1);
      case 6:
        return dice_.chance(50) ? ops::gelu(x, "tanh") : -ops::silu(x);
      case 7:
        return ops::where(input(x.shape()) > 0, x, ops::tanh(x));
      case 8:
        return reshaped(x);
      case 9:
        return transposed(x);
      case 10:
        return sliced(x);
      case 11:
        return reduced(x);
      case 12:
        return ops::softmax(x, axis(x));
      case 13:
        return normed(x);
      case 14:
        return ops::dropout(x, 0.3);
      case 15:
        return x.ndim() > 2 || mixes_samples_ ? ops::MatMul(false, true)(x, ops::sigmoid(x))
                                              : linear(x);
      case 16:
        return x + ops::broadcast_to(partner(x), x.shape());
      default:
        return attended(x);
    }
  }

  Tensor loss_of(const Tensor& x) {
    if (dice_.chance(35)) return ops::mse_loss(x, input(x.shape()));
    if (dice_.chance(50) || x.shape().back() == 1) return (x * input(x.shape())).sum();
    Shape shape = x.shape();
    shape.pop_back();
    Array targets = random_ids(shape, x.shape().back(), dice_.seed());
    for (int64_t i = 0; i < targets.size(); ++i) {
      if (dice_.chance(20)) targets.set(i, -100);
    }
    return ops::cross_entropy(x, feed(std::move(targets)));
  }

  Dice dice_;
  RandomCase case_;
  int64_t batch_;
  bool mixes_samples_;
  int names_ = 0;
  std::vector<Tensor> pool_;
  std::vector<Tensor> parameters_;
};

}  // namespace

RandomCase random_case(uint64_t seed, bool marked) { return Grower(seed).run(marked); }

}  // namespace shardwright::testing
