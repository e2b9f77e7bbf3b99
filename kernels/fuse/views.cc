#include "kernels/fuse/views.h"

#include <algorithm>
#include <bit>

namespace shardwright::internal::fuse {
namespace {

bool is_constant(const Affine& form) {
  return std::all_of(form.factors.begin(), form.factors.end(), [](int64_t f) { return f == 0; });
}

// a + times * b, unless it overflows, as a user's integers may.
std::optional<Affine> add_scaled_strides(Affine a, int64_t times, const Affine& b) {
  const auto add = [times](int64_t& sum, int64_t value) {
    return !__builtin_mul_overflow(value, times, &value) &&
           !__builtin_add_overflow(sum, value, &sum);
  };
  bool fits = add(a.constant, b.constant);
  for (size_t i = 0; i < a.factors.size(); ++i) fits = fits && add(a.factors[i], b.factors[i]);
  if (!fits) return std::nullopt;
  return a;
}

std::optional<Affine> affine_form(const Term& term, size_t rank,
                                  const std::vector<std::optional<Affine>>& forms) {
  if (term.type != DType::kInt64) return std::nullopt;
  if (term.code == Code::kConstant) return Affine{term.integer, Shape(rank)};
  if (term.code == Code::kIndex) {
    Affine form{0, Shape(rank)};
    form.factors[term.integer] = 1;
    return form;
  }
  if (term.args.size() != 2) return std::nullopt;
  const std::optional<Affine>& a = forms[term.args[0]];
  const std::optional<Affine>& b = forms[term.args[1]];
  if (!a || !b) return std::nullopt;
  if (term.code == Code::kAdd) return add_scaled_strides(*a, 1, *b);
  if (term.code == Code::kSub) return add_scaled_strides(*a, -1, *b);
  if (term.code != Code::kMul) return std::nullopt;
  if (is_constant(*a)) return add_scaled_strides({0, Shape(rank)}, a->constant, *b);
  if (is_constant(*b)) return add_scaled_strides({0, Shape(rank)}, b->constant, *a);
  return std::nullopt;
}

View without_dims(const View& view) { return {view.buffer, view.dtype, view.offset, {}, {}}; }

}  // namespace

bool Affine::rises() const {
  return constant >= 0 &&
         std::all_of(factors.begin(), factors.end(), [](int64_t f) { return f >= 0; });
}

std::vector<std::optional<Affine>> affine_forms(const Compute& body) {
  std::vector<std::optional<Affine>> forms;
  forms.reserve(body.terms.size());
  for (const Term& term : body.terms) {
    forms.push_back(affine_form(term, body.extents.size(), forms));
  }
  return forms;
}

std::optional<View> Accesses::load(const Term& term) const {
  return spread(call_.inputs[term.integer], term.args);
}

std::optional<View> Accesses::store(int output) const {
  return spread(call_.outputs[output], call_.body.stores[output].at);
}

std::optional<View> Accesses::spread(const View& view, const TermList& subscripts) const {
  const Shape& extents = call_.body.extents;
  View result{view.buffer, view.dtype, view.offset, extents, Shape(extents.size())};
  for (size_t dim = 0; dim < subscripts.size(); ++dim) {
    if (view.shape[dim] == 1) continue;
    const std::optional<Affine>& form = forms_[subscripts[dim]];
    if (!form || !form->rises()) return std::nullopt;
    result.offset += form->constant * view.strides[dim];
    for (size_t i = 0; i < extents.size(); ++i) {
      result.strides[i] += form->factors[i] * view.strides[dim];
    }
  }
  return result;
}

int plain_index(const Compute& body, int subscript) {
  const Term& term = body.terms[subscript];
  return term.code == Code::kIndex ? static_cast<int>(term.integer) : -1;
}

uint64_t plain_indices(const Compute& body, const TermList& subscripts) {
  uint64_t bits = 0;
  for (int subscript : subscripts) {
    const int index = plain_index(body, subscript);
    if (index >= 0) bits |= uint64_t{1} << index;
  }
  return bits;
}

std::vector<int> set_bits(uint64_t bits) {
  std::vector<int> numbers;
  for (; bits != 0; bits &= bits - 1) numbers.push_back(std::countr_zero(bits));
  return numbers;
}

const Term& uncast(const Compute& body, int term) {
  while (body.terms[term].code == Code::kCast) term = body.terms[term].args[0];
  return body.terms[term];
}

View pick(const View& view, const std::vector<int>& dims) {
  View result = without_dims(view);
  for (int dim : dims) {
    result.shape.push_back(view.shape[dim]);
    result.strides.push_back(view.strides[dim]);
  }
  return result;
}

std::vector<int> by_stride(const View& view, std::vector<int> dims) {
  const auto depth = [&](int dim) {
    return view.strides[dim] == 0 ? INT64_MAX : view.strides[dim];
  };
  std::stable_sort(dims.begin(), dims.end(), [&](int a, int b) { return depth(a) > depth(b); });
  return dims;
}

View coalesced(const View& view) {
  View result = without_dims(view);
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.shape[dim] == 1) continue;
    if (!result.shape.empty() && result.strides.back() == view.strides[dim] * view.shape[dim]) {
      result.shape.back() *= view.shape[dim];
      result.strides.back() = view.strides[dim];
    } else {
      result.shape.push_back(view.shape[dim]);
      result.strides.push_back(view.strides[dim]);
    }
  }
  return result;
}

std::optional<View> reshaped(const View& view, const Shape& shape) {
  View runs = coalesced(view);
  View result{view.buffer, view.dtype, view.offset, shape, dense_strides(shape)};
  // From the innermost, each new dimension must be split from what is left of one run.
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    if (runs.shape.back() % shape[dim] != 0) return std::nullopt;
    result.strides[dim] = runs.strides.back();
    runs.strides.back() *= shape[dim];
    runs.shape.back() /= shape[dim];
    if (runs.shape.back() == 1) {
      runs.shape.pop_back();
      runs.strides.pop_back();
    }
  }
  return result;
}

bool is_contiguous(const View& view) {
  const View runs = coalesced(view);
  return runs.strides.empty() || runs.strides == Shape{1};
}

}  // namespace shardwright::internal::fuse
