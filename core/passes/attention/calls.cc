#include "core/passes/attention/calls.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/graph/marks.h"
#include "core/op/builders.h"
#include "core/ops/ops.h"

namespace shardwright::internal::masks {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr double kShrink = 0x1p-50;

// `value`, whose gradient goes to `carrier`.
Tensor straight_through(const Tensor& value, const Tensor& carrier) {
  return apply("StraightThrough", {value.detach(), carrier});
}

// From [batch, heads, seq, 1] to the order of the result's dimensions.
Tensor by_output_rows(const Tensor& rows) { return ops::swapaxes(rows, 1, 2); }

class CallBuilder {
 public:
  CallBuilder(const CallRequest& request, Tracer& tracer)
      : request_(request),
        tracer_(tracer),
        formulas_(tracer.formulas()),
        extents_(tracer.extents()),
        type_(request.scores.type),
        huge_(huge_for(request.adds_in_float64 && !request.scores.overwrites ? DType::kFloat64
                                                                             : type_)) {}

  std::optional<Calls> run() {
    const Scores& scores = request_.scores;
    const int unmasked = unmasked_rows(scores);
    Tensor y = attend(unmasked < 0 ? scores : assuming(scores, unmasked, false), Tensor());
    if (y && unmasked >= 0 && request_.corrects_blind_rows) {
      const Tensor rows = tracer_.tensor_of(unmasked);
      const Tensor other = attend(assuming(scores, unmasked, true), rows);
      y = other ? ops::where(by_output_rows(rows), other, y) : other;
    }
    return y ? std::optional(Calls{y, main_}) : std::nullopt;
  }

 private:
  struct Call {
    AttentionTensors tensors;
    AttentionSpec spec;
    int seen = -1;     // A formula.
    Tensor rows = {};  // If it is given, the call may skip the rows where it is false.
  };

  int above(int levels, double bound) {
    return formulas_.binary(Code::kLess, formulas_.number(bound, type_), levels);
  }

  int sum_of(const std::vector<int>& terms, int sum = -1) {
    for (const int term : terms) sum = sum < 0 ? term : formulas_.binary(Code::kAdd, sum, term);
    return sum;
  }

  bool is_moderate(int id) {
    const Formula formula = formulas_[id];
    if (!is_float(formula.type)) return true;
    if (formula.code == Code::kConstant) return std::abs(formula.number.real) < huge_;
    if (formula.code == Code::kLoad) return tracer_.graph().is_moderate(formula.value);
    return std::ranges::all_of(formula.args, [&](int arg) { return arg < 0 || is_moderate(arg); });
  }

  bool is_whole_number(int id) const {
    const Formula formula = formulas_[id];
    if (!is_float(formula.type) || formulas_.as_affine(id)) return true;
    const bool keeps = formula.code == Code::kCast || formula.code == Code::kAdd ||
                       formula.code == Code::kSub || formula.code == Code::kNeg;
    return keeps && std::ranges::all_of(formula.args,
                                        [&](int arg) { return arg < 0 || is_whole_number(arg); });
  }

  // Whether any two values of a formula are equal, or so far apart that the lower one is hidden.
  bool is_coarse(int id) const {
    const Formula formula = formulas_[without_casts(id, formulas_)];
    if (formula.cases > 0) {
      return std::ranges::count_if(formulas_.case_values(id),
                                   [&](double level) { return level > -huge_; }) <= 1;
    }
    const auto is_huge = [&](int arg) {
      const double size = std::abs(formulas_.as_number(arg).value_or(0));
      return size >= huge_ && std::isfinite(size);
    };
    const auto [a, b, none] = formula.args;
    return formula.code == Code::kMul &&
           ((is_huge(a) && is_whole_number(b)) || (is_huge(b) && is_whole_number(a)));
  }

  // Some models unmask their blind rows: a key is seen where `mask or rows[batch, query]`. This
  // gives the formula for such rows, or -1.
  int unmasked_rows(const Scores& scores) {
    for (const int term : conjuncts_of(above(scores.levels, -huge_), formulas_)) {
      const Formula either = formulas_[term];
      if (either.code != Code::kOr || either.is_within({kBatch, kQuery})) continue;
      for (const int side : {either.args[0], either.args[1]}) {
        if (formulas_[side].is_within({kBatch, kQuery}) && !formulas_[side].is_within({kBatch}))
          return side;
      }
    }
    return -1;
  }

  Scores assuming(Scores scores, int condition, bool holds) {
    const int opposite = formulas_.negation(condition);
    scores.levels = formulas_.substituted(scores.levels, [&](int part) {
      return part == condition || part == opposite ? formulas_.truth(holds == (part == condition))
                                                   : -1;
    });
    return scores;
  }

  Call plain_call(const Scores& scores, const Tensor& rows) {
    Call call{request_.tensors, {}, formulas_.truth(true), rows};
    call.spec.scale = scores.scale;
    call.spec.softcap = scores.softcap;
    call.spec.dropout_p = request_.dropout_p;
    return call;
  }

  // A formula of the batch and one more loop, as a matrix.
  Tensor matrix_of(const Tensor& x, Loop loop) const {
    const Shape shape = x.shape();
    return broadcast(x.reshape({shape[0], shape[loop == kQuery ? 2 : 3]}),
                     {extents_[kBatch], extents_[loop]});
  }

  void mark(const Tensor& result, const Strategy& strategy) {
    if (request_.stage < 0 && strategy.empty()) return;
    Ir& ir = *tracer_.graph().ir();
    ir.nodes[ir.values[TensorAccess::value(result)].node].marks = std::make_shared<Marks>(
        Marks{.in_strategy = strategy, .stage = request_.stage, .searched = true});
  }

  Tensor add(Call call) {
    using enum AttentionInput;
    const Visibility seen = visibility_of(call.seen, tracer_);
    AttentionTensors& x = call.tensors;
    const auto matrix = [&](int id, Loop loop) {
      return id < 0 ? Tensor() : matrix_of(tracer_.tensor_of(id), loop);
    };
    set_band(seen, extents_, call.spec);
    x[kStarts] = matrix(seen.starts, kQuery);
    x[kQueryDocuments] = matrix(seen.query_documents, kQuery);
    x[kKeyDocuments] = seen.same_documents ? x[kQueryDocuments] : matrix(seen.key_documents, kKey);
    if (seen.key_mask >= 0) x[kKeyMask] = matrix(seen.key_mask, kKey);
    if (seen.dense_mask >= 0) {
      const Tensor dense = tracer_.tensor_of(seen.dense_mask);
      x[kMask] = x[kMask] ? x[kMask] & dense : dense;
    }
    if (call.rows) {
      const Tensor wanted =
          matrix_of(call.rows.shape()[1] > 1 ? call.rows.any({1}, true) : call.rows, kQuery);
      x[kStarts] = ops::where(
          wanted, x[kStarts] ? x[kStarts] : scalar(wanted, false, DType::kInt64), extents_[kKey]);
    }
    for (size_t i = 0; i < request_.strategy.size() && i < kAttentionOperands; ++i) {
      Tensor& operand = i == 0 ? x.q : i == 1 ? x.k : x.v;
      operand = ops::identity(operand);
      mark(operand, {request_.strategy[i]});
    }
    const Tensor y = add_attention(x, call.spec)[0];
    mark(y, {});
    if (main_ < 0) main_ = tracer_.graph().ir()->values[TensorAccess::value(y)].node;
    return seen.query_mask < 0
               ? y
               : ops::where(by_output_rows(tracer_.tensor_of(seen.query_mask)), y, 0);
  }

  Tensor with_nan_rows(const Tensor& y, const Tensor& has_keys) const {
    if (!request_.blind_rows_are_nan || !request_.corrects_blind_rows) return y;
    return ops::where(by_output_rows(has_keys), y, std::numeric_limits<double>::quiet_NaN());
  }

  // Replaces the `blind` rows of y by those of `call` with even weights. A trained `bias` is as
  // lost in the scores as the product is, and gets its gradient all the same.
  Tensor with_even_rows(const Tensor& y, Call call, const Tensor& blind, bool overwrites,
                        int bias) {
    AttentionTensors& x = call.tensors;
    if (overwrites) {
      x.q = ops::zeros_like(x.q);
      x.k = x.k.detach();
    } else {
      call.spec.scale *= kShrink;
      call.spec.softcap *= kShrink;
      x.q = straight_through(x.q, x.q * (1 / kShrink));
      x.k = straight_through(x.k, x.k * (1 / kShrink));
      if (bias >= 0 && formulas_[bias].is_trained) {
        const Tensor lost = tracer_.tensor_of(bias);
        x[AttentionInput::kBias] = straight_through(ops::zeros_like(lost), lost);
      }
    }
    call.rows = blind;
    return ops::where(by_output_rows(blind), add(std::move(call)), y);
  }

  // It gives an empty tensor if it cannot be exact.
  Tensor attend(const Scores& scores, const Tensor& rows) {
    const std::vector<double> levels = formulas_.case_values(scores.levels);
    const auto finite_hidings = std::ranges::count_if(
        levels, [&](double level) { return level <= -huge_ && std::isfinite(level); });
    const bool is_known =
        std::ranges::all_of(scores.biases, [&](int bias) { return is_moderate(bias); });
    const bool may_round = finite_hidings > 0 || !is_known;
    // Float16 has too little range for the shrunken scores.
    if (may_round && request_.tensors.q.dtype() == DType::kFloat16) return {};
    if (scores.overwrites && !is_known) return {};

    const int total = sum_of(scores.biases, scores.levels);
    const bool is_by_sample = may_round && formulas_[total].is_within({kBatch, kKey}) &&
                              !formulas_[total].is_trained &&
                              (scores.overwrites ? scores.biases.empty() : scores.softcap == 0);
    if (is_by_sample && (is_coarse(total) || !request_.trusts_biases))
      return attend_by_samples(scores, total, rows);
    return is_known ? attend_by_levels(scores, finite_hidings, rows)
                    : attend_densely(scores, finite_hidings > 0, rows);
  }

  // For masks whose few levels are known, beside moderate biases.
  Tensor attend_by_levels(const Scores& scores, int64_t finite_hidings, const Tensor& rows) {
    Call call = plain_call(scores, rows);
    call.seen = above(scores.levels, -huge_);
    // One moderate level shifts all the scores of a row alike, which a softmax does not notice.
    const int bias = sum_of(scores.biases, is_coarse(scores.levels)
                                               ? -1
                                               : formulas_.select(call.seen, scores.levels,
                                                                  formulas_.number(0, type_)));
    if (bias >= 0) call.tensors[AttentionInput::kBias] = tracer_.tensor_of(bias);
    Tensor y = add(call);
    const Visibility seen = visibility_of(call.seen, tracer_);
    if (seen.sees_a_key || !request_.corrects_blind_rows) return y;

    Call even = plain_call(scores, rows);
    even.seen = above(scores.levels, kMinusInfinity);
    if (finite_hidings > 1) {
      const Tensor levels = tracer_.tensor_of(scores.levels);
      even.tensors[AttentionInput::kMask] = ops::equal(levels, levels.max({3}, true));
    }
    if (finite_hidings > 0) {
      y = with_even_rows(y, even, ~tracer_.any_key(seen.whole), scores.overwrites,
                         sum_of(scores.biases));
    }
    const Visibility reached = visibility_of(even.seen, tracer_);
    return reached.sees_a_key ? y : with_nan_rows(y, tracer_.any_key(reached.whole));
  }

  // For biases of unknown size, where only the values show which rows are blind.
  Tensor attend_densely(const Scores& scores, bool has_finite_hiding, const Tensor& rows) {
    Call call = plain_call(scores, rows);
    call.seen = above(scores.levels, kMinusInfinity);
    const bool adds_levels = has_finite_hiding || !is_coarse(scores.levels);
    const int bias = sum_of(scores.biases, adds_levels ? scores.levels : -1);
    Call even = call;
    call.tensors[AttentionInput::kBias] = tracer_.tensor_of(bias);
    const Tensor y = add(call);
    if (request_.trusts_biases || !request_.corrects_blind_rows) return y;

    const Tensor total = ops::where(tracer_.tensor_of(visibility_of(call.seen, tracer_).whole),
                                    tracer_.tensor_of(bias).detach(), kMinusInfinity);
    const Tensor top = total.max({3}, true);
    even.tensors[AttentionInput::kMask] = ops::equal(total, top);
    const Tensor has_keys = ops::not_equal(top, kMinusInfinity);
    const Tensor blind = has_keys & (ops::abs(top) >= huge_);
    return with_nan_rows(with_even_rows(y, even, blind, false, bias), has_keys);
  }

  // For masks that vary only with the sample and the key.
  Tensor attend_by_samples(const Scores& scores, int total, const Tensor& rows) {
    Call call = plain_call(scores, rows);
    AttentionTensors& x = call.tensors;
    const Tensor levels = tracer_.tensor_of(total);
    const Tensor top = levels.max({3}, true);
    const Tensor is_top = ops::equal(levels, top) & (top > kMinusInfinity);
    const Tensor blind = ops::abs(top) >= huge_;
    if (is_coarse(total)) {
      x[AttentionInput::kKeyMask] = matrix_of(is_top, kKey);
    } else {
      const Tensor zero = scalar(top, 0.0, type_);
      x[AttentionInput::kBias] =
          ops::where(blind, ops::where(is_top, zero, kMinusInfinity), levels);
    }
    if (request_.corrects_blind_rows && scores.overwrites) {
      x.q = ops::where(blind, 0, x.q);
    } else if (request_.corrects_blind_rows) {
      // The gradient of k is a sum over shrunken queries, and that of q needs no correction.
      const Tensor shrink = ops::where(blind, kShrink, scalar(top, 1.0, x.q.dtype()));
      x.q = straight_through(x.q * shrink, x.q);
      x.k = straight_through(x.k, x.k / shrink);
    }
    const Tensor y = add(std::move(call));
    // Only bools and known levels can be seen not to be minus infinity.
    const bool is_finite =
        formulas_[total].cases > 0 && formulas_.is_truth(above(total, kMinusInfinity), true);
    return is_finite ? y : with_nan_rows(y, ops::not_equal(top, kMinusInfinity));
  }

  const CallRequest& request_;
  Tracer& tracer_;
  Formulas& formulas_;
  Extents extents_;
  DType type_;
  double huge_;
  int main_ = -1;
};

}  // namespace

std::optional<Calls> add_calls(const CallRequest& request, Tracer& tracer) {
  return CallBuilder(request, tracer).run();
}

}  // namespace shardwright::internal::masks
