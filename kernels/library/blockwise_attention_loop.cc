// The launches of blockwise attention. kernels/library/blockwise_attention.h has the method.
#include <array>
#include <limits>

#include "core/expr/body.h"
#include "core/ops/attention_parts.h"
#include "kernels/fuse/views.h"
#include "kernels/library/blockwise_attention.h"

namespace shardwright::internal {
namespace {

// A block's place along the five dimensions of the scores: sample, key head, query, group and key.
using ScoreBlock = std::array<Range, 5>;
enum ScoreDim : uint8_t { kSampleDim, kKeyHeadDim, kQueryDim, kGroupDim, kKeyDim };

Shape shape_of_block(const ScoreBlock& block) {
  Shape shape;
  for (const Range& range : block) shape.push_back(range.size());
  return shape;
}

// A generated call over the scores of a block, whose operands broadcast to them.
class BlockBody {
 public:
  explicit BlockBody(const Shape& shape) : body(types_, attrs_, 0), at(body.indices(shape)) {}

  int add_input(const View& view) {
    call_.inputs.push_back(view);
    types_.push_back({view.dtype, view.shape});
    return static_cast<int>(types_.size()) - 1;
  }

  Expr load(const View& view) { return body.load_broadcast(add_input(view), at); }

  void store(const View& view, Expr value) {
    Exprs subscripts = at;
    for (size_t d = 0; d < at.size(); ++d) {
      if (view.shape[d] == 1) subscripts[d] = body.integer(0);
    }
    body.store(subscripts, value, view.dtype);
    call_.outputs.push_back(view);
  }

  Expr argument(int number) { return body.add({.code = Code::kArgument, .integer = number}); }

  Call finish() {
    call_.body = body.compute();
    return call_;
  }

 private:
  std::vector<TensorType> types_;
  Attrs attrs_;
  Call call_;

 public:
  Body body;
  Exprs at;
};

class AttentionLoop {
 public:
  explicit AttentionLoop(CallLoop& loop)
      : loop_(loop),
        call_(loop.call()),
        spec_(AttentionSpec::from(call_.attrs)),
        sizes_(BlockwiseSizes::of_call(call_)),
        blocks_(spec_, sizes_),
        narrow_(call_.inputs[0].dtype),
        wide_(widen(narrow_)) {}

  void run() {
    const bool is_gradient = call_.kind == kBlockwiseAttentionGradCall;
    scores_ = new_scores(wide_);
    weights_ = new_scores(narrow_);
    if (is_gradient) {
      by_weight_ = new_scores(wide_);
      by_product_ = new_scores(narrow_);
      if (spec_.bias_gradient) by_score_ = new_scores(wide_);
      for (size_t k = 1; k < call_.outputs.size(); ++k) clear(call_.outputs[k]);
    }
    for (int64_t sample = 0; sample < sizes_.batch; sample += blocks_.samples) {
      for (int64_t head = 0; head < sizes_.key_heads; head += blocks_.key_heads) {
        for (const auto& [queries, keys] : blocks_.rows) {
          block_ = {Range{sample, sample + blocks_.samples}, Range{head, head + blocks_.key_heads},
                    queries, Range{0, sizes_.group}, keys};
          is_gradient ? backward() : forward();
        }
      }
    }
  }

 private:
  using enum AttentionInput;
  // The launch arguments, which let all the blocks of one shape share a kernel: the block's first
  // key, and its first query's diagonal counted from that key.
  enum LaunchArgument : uint8_t { kFirstKey, kDiagonal };

  struct Softmax {
    Expr weight;
    Expr log_sum_exp;
    Expr slope;  // Of the score with respect to the product of q and k.
  };

  void forward() {
    multiply(of_queries(call_.inputs[0]), transposed(of_keys(call_.inputs[1])), matrices(scores_));
    BlockBody b(shape_of_block(block_));
    const Softmax softmax = softmax_of(b);
    b.store(elements(weights_), softmax.weight * dropout_factor(b));
    b.store(in_block(call_.outputs[1], {kSampleDim, kKeyHeadDim, kQueryDim}), softmax.log_sum_exp);
    launch(b);
    multiply(matrices(weights_), of_keys(call_.inputs[2]), of_queries(call_.outputs[0]));
  }

  void backward() {
    const View q = of_queries(call_.inputs[0]);
    const View k = of_keys(call_.inputs[1]);
    const View dy = of_queries(call_.inputs[3]);
    multiply(q, transposed(k), matrices(scores_));
    multiply(dy, transposed(of_keys(call_.inputs[2])), matrices(by_weight_));

    BlockBody b(shape_of_block(block_));
    const Softmax softmax = softmax_of(b);
    const Expr kept = softmax.weight * dropout_factor(b);
    const Expr share = kept * b.load(elements(by_weight_));
    const Expr by_score =
        share - softmax.weight * b.body.reduce(Combiner::kSum, share, {b.at[kKeyDim]});
    b.store(elements(weights_), kept);
    b.store(elements(by_product_), by_score * softmax.slope);
    if (spec_.bias_gradient) b.store(elements(by_score_), by_score);
    launch(b);

    multiply(matrices(by_product_), k, of_queries(call_.outputs[0]));
    multiply(transposed(matrices(by_product_)), q, of_keys(call_.outputs[1]), /*adds=*/true);
    multiply(transposed(matrices(weights_)), dy, of_keys(call_.outputs[2]), /*adds=*/true);
    if (spec_.bias_gradient) add_to_bias_gradient();
  }

  Softmax softmax_of(BlockBody& b) const {
    const Expr unseen = b.body.constant(-std::numeric_limits<double>::infinity(), wide_);
    const Expr zero = like(unseen, 0);
    Expr slope = like(unseen, spec_.scale);
    Expr score = b.load(elements(scores_)) * slope;
    if (spec_.softcap != 0) {
      const Expr capped = unary(Code::kTanh, score * (1 / spec_.softcap));
      score = capped * spec_.softcap;
      slope = slope * (1 - capped * capped);
    }
    if (spec_.has(kBias)) score = score + b.load(optional_input(kBias));
    for (const Expr seen : conditions(b)) score = select(seen, score, unseen);

    const Exprs row = {b.at[kKeyDim]};
    const Expr sink = spec_.has(kSinks) ? b.load(optional_input(kSinks)) : unseen;
    const Expr largest = binary(Code::kMax, b.body.reduce(Combiner::kMax, score, row), sink);
    // A row that sees nothing has a total of 0, and must give zeros and not NaN.
    const Expr top = select(binary(Code::kEqual, largest, unseen), zero, largest);
    const Expr power = unary(Code::kExp, score - top);
    Expr total = b.body.reduce(Combiner::kSum, power, row);
    if (spec_.has(kSinks)) total = total + unary(Code::kExp, sink - top);
    return {power * select(binary(Code::kEqual, total, zero), zero, 1 / total),
            top + unary(Code::kLog, total), slope};
  }

  // A query sees a key where all of these are true.
  Exprs conditions(BlockBody& b) const {
    const Expr key = b.at[kKeyDim];
    const Expr diagonal = b.argument(kDiagonal) + b.at[kQueryDim];
    const auto at_most = [](Expr low, Expr high) { return binary(Code::kLessEqual, low, high); };
    const auto load = [&](AttentionInput input) { return b.load(optional_input(input)); };
    Exprs all;
    if (spec_.causal || spec_.window_right >= 0)
      all.push_back(at_most(key, diagonal + b.body.integer(spec_.causal ? 0 : spec_.window_right)));
    if (spec_.window_left >= 0)
      all.push_back(at_most(diagonal - b.body.integer(spec_.window_left), key));
    if (spec_.has(kStarts)) all.push_back(at_most(load(kStarts), b.argument(kFirstKey) + key));
    if (spec_.has(kQueryDocuments)) {
      const Expr own = load(kQueryDocuments);
      all.push_back(binary(Code::kEqual, own, load(kKeyDocuments)));
    }
    for (const AttentionInput mask : {kKeyMask, kMask}) {
      if (spec_.has(mask)) all.push_back(load(mask));
    }
    return all;
  }

  Expr dropout_factor(BlockBody& b) const {
    const double p = spec_.dropout_p;
    const Expr factor = b.body.constant(p < 1 ? 1 / (1 - p) : 0, wide_);
    if (p == 0) return factor;
    const Expr row = b.load(optional_input(kDropoutRows));
    const Expr element = row * b.body.integer(sizes_.keys) + b.argument(kFirstKey) + b.at[kKeyDim];
    const int seed = b.add_input(whole_input(kDropoutSeed));
    return select(is_weight_dropped(b.body, seed, element, p), like(factor, 0), factor);
  }

  void add_to_bias_gradient() {
    const View sum = in_block(call_.outputs[3], {kSampleDim, kKeyHeadDim, kQueryDim, kKeyDim});
    BlockBody b(shape_of_block(block_));
    Exprs repeated;
    for (size_t d = 0; d < block_.size(); ++d) {
      if (sum.shape[d] != block_[d].size()) repeated.push_back(b.at[d]);
    }
    const Expr part = b.body.reduce(Combiner::kSum, b.load(elements(by_score_)), repeated);
    b.store(sum, b.load(sum) + part);
    launch(b);
  }

  void clear(const View& dense) {
    const View flat{dense.buffer, dense.dtype, dense.offset, {element_count(dense.shape)}, {1}};
    BlockBody b(flat.shape);
    b.store(flat, b.body.constant(0, flat.dtype));
    loop_.add(b.finish());
  }

  void launch(BlockBody& b) {
    const int64_t first_key = block_[kKeyDim].begin;
    loop_.add(b.finish(), {first_key, spec_.diagonal(block_[kQueryDim].begin) - first_key});
  }

  void multiply(const View& a, const View& b, const View& c, bool adds = false) {
    loop_.add({.kind = CallKind::kMatMul,
               .attrs = {{"accumulate", adds}},
               .inputs = {a, b},
               .outputs = {c}});
  }

  static View transposed(const View& view) { return fuse::pick(view, {0, 2, 1}); }

  // The block's rows of a dense tensor that has `rows` rows for each sample and key head.
  View matrices_in(const View& dense, int64_t rows, Range own) const {
    const int64_t width = dense.shape.back();
    const int64_t first = block_[kSampleDim].begin * sizes_.key_heads + block_[kKeyHeadDim].begin;
    return {dense.buffer,
            dense.dtype,
            dense.offset + (first * rows + own.begin) * width,
            {blocks_.samples * blocks_.key_heads, own.size(), width},
            {rows * width, width, 1}};
  }
  View of_keys(const View& dense) const { return matrices_in(dense, sizes_.keys, block_[kKeyDim]); }
  View of_queries(const View& dense) const {
    const Range queries = block_[kQueryDim];
    return matrices_in(dense, sizes_.queries * sizes_.group,
                       {queries.begin * sizes_.group, queries.end * sizes_.group});
  }

  View new_scores(DType dtype) {
    return {loop_.add_buffer(blocks_.most_scores * size_of(dtype)), dtype};
  }
  // A buffer from `new_scores`, in a shape that ends with the block's keys.
  static View shaped(View scores, Shape shape) {
    scores.shape = shape;
    shape.back() = AttentionBlocks::pitch(shape.back());
    scores.strides = dense_strides(shape);
    return scores;
  }
  View elements(const View& scores) const { return shaped(scores, shape_of_block(block_)); }
  View matrices(const View& scores) const {
    return shaped(scores, {blocks_.samples * blocks_.key_heads,
                           block_[kQueryDim].size() * sizes_.group, block_[kKeyDim].size()});
  }

  // The block's part of an operand, in the five dimensions of the scores. `dims` says which of them
  // each of its own is, where kKeyHeadDim stands for all the query heads.
  View in_block(const View& operand, const std::vector<ScoreDim>& dims) const {
    View view{operand.buffer, operand.dtype, operand.offset, Shape(5, 1), Shape(5, 1)};
    const auto follow = [&](ScoreDim dim, int64_t stride) {
      view.shape[dim] = block_[dim].size();
      view.strides[dim] = stride;
      view.offset += block_[dim].begin * stride;
    };
    for (size_t d = 0; d < dims.size(); ++d) {
      if (operand.shape[d] == 1) continue;
      if (dims[d] == kKeyHeadDim) follow(kGroupDim, operand.strides[d]);
      follow(dims[d], operand.strides[d] * (dims[d] == kKeyHeadDim ? sizes_.group : 1));
    }
    return view;
  }

  const View& whole_input(AttentionInput input) const {
    return call_.inputs[spec_.slot(input, required_blockwise_inputs(call_))];
  }

  View optional_input(AttentionInput input) const {
    const View& whole = whole_input(input);
    if (input == kStarts || input == kQueryDocuments)
      return in_block(whole, {kSampleDim, kQueryDim});
    if (input == kKeyDocuments || input == kKeyMask) return in_block(whole, {kSampleDim, kKeyDim});
    if (input == kSinks) return in_block(whole, {kKeyHeadDim});
    if (input == kDropoutRows) return in_block(whole, {kSampleDim, kKeyHeadDim, kQueryDim});
    return in_block(whole, {kSampleDim, kKeyHeadDim, kQueryDim, kKeyDim});
  }

  CallLoop& loop_;
  const Call& call_;
  AttentionSpec spec_;
  BlockwiseSizes sizes_;
  AttentionBlocks blocks_;
  DType narrow_;  // Of the matmuls' inputs.
  DType wide_;
  ScoreBlock block_ = {};
  // The workspace. Each `by_` is the loss's gradient with respect to what it names.
  View scores_;
  View weights_;
  View by_weight_;
  View by_product_;
  View by_score_;
};

}  // namespace

void loop_over_attention_blocks(CallLoop& loop) { AttentionLoop(loop).run(); }

}  // namespace shardwright::internal
