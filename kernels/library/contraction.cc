// Turns a sum of products of two loads into a matrix product.
#include <algorithm>
#include <array>

#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

using Indices = std::vector<int>;

// c[batch, m, n] = sum over k of a[batch, m, k] b[batch, k, n], where each name is several indices.
struct Contraction {
  View a, b, c;  // Over all of the node's indices.
  Indices batch, m, n, k;
  DType dtype = DType::kFloat32;  // Of the arithmetic.
};

// The load that a term is, or that it widens.
const Term* factor_load(const Compute& body, int number) {
  const Term* term = &body.terms[number];
  if (term->code == Code::kCast) {
    const Term& narrow = body.terms[term->args[0]];
    if (is_float(narrow.type) && size_of(narrow.type) > size_of(term->type)) return nullptr;
    term = &narrow;
  }
  return term->code == Code::kLoad ? term : nullptr;
}

std::optional<Contraction> match_contraction(const Call& node) {
  const Compute& body = node.body;
  const Term* sum = &body.terms[body.stores[0].value];
  if (sum->code == Code::kCast) sum = &body.terms[sum->args[0]];
  if (sum->code != Code::kReduce || sum->combiner != Combiner::kSum || !is_float(sum->type)) {
    return std::nullopt;
  }
  const Term& product = body.terms[sum->args[0]];
  if (product.code != Code::kMul) return std::nullopt;
  const Term* left = factor_load(body, product.args[0]);
  const Term* right = factor_load(body, product.args[1]);
  if (left == nullptr || right == nullptr) return std::nullopt;
  const Accesses accesses(node);
  const std::array views{accesses.load(*left), accesses.load(*right), accesses.store(0)};
  if (!views[0] || !views[1] || !views[2]) return std::nullopt;

  const std::vector<uint64_t> varies = free_indices(body);
  const uint64_t in_a = varies[product.args[0]];
  const uint64_t in_b = varies[product.args[1]];
  const uint64_t in_c = plain_indices(body, body.stores[0].at);
  const auto in_order_of = [&](const View& view, uint64_t bits) {
    Indices indices = set_bits(bits);
    std::erase_if(indices, [&](int index) { return body.extents[index] == 1; });
    return by_stride(view, indices);
  };
  const View& c = *views[2];
  if (!in_order_of(c, (in_a | in_b) & ~in_c & ~sum->integer).empty()) return std::nullopt;
  return Contraction{*views[0],
                     *views[1],
                     c,
                     in_order_of(c, in_c & ~(in_a ^ in_b)),
                     in_order_of(c, in_c & in_a & ~in_b),
                     in_order_of(c, in_c & in_b & ~in_a),
                     in_order_of(*views[0], sum->integer),
                     sum->type};
}

// An operand's dimensions in the order [batch, rows, columns], and those three sizes.
struct Matrices {
  View view;
  Shape shape;

  Matrices(const View& operand, const std::array<Indices, 3>& classes) {
    Indices all;
    for (const Indices& indices : classes) {
      all.insert(all.end(), indices.begin(), indices.end());
      shape.push_back(element_count(pick(operand, indices).shape));
    }
    view = pick(operand, all);
  }

  // The operand as it lies, if BLAS can take it so.
  std::optional<View> in_place(DType dtype) const {
    std::optional<View> result = reshaped(view, shape);
    if (!result || view.dtype != dtype) return std::nullopt;
    Shape& strides = result->strides;
    if (shape[1] == 1 && strides[2] != 1) strides[1] = 1;
    const bool by_rows = strides[2] == 1 && strides[1] >= shape[2];
    const bool by_columns = strides[1] == 1 && strides[2] >= shape[1];
    if (!by_rows && !by_columns) return std::nullopt;
    return result;
  }
};

// A copy keeps the innermost dimension innermost where it can, as BLAS transposes for nothing.
View matrix_input(const View& operand, const std::array<Indices, 3>& classes, DType dtype,
                  Emitter& emitter) {
  const Matrices matrices(operand, classes);
  if (const std::optional<View> view = matrices.in_place(dtype)) return *view;
  const Indices& rows = classes[1];
  if (rows.empty() || classes[2].empty() || operand.strides[rows.back()] != 1) {
    return emitter.dense(matrices.view, dtype, matrices.shape);
  }
  const Matrices transposed(operand, {classes[0], classes[2], rows});
  return pick(emitter.dense(transposed.view, dtype, transposed.shape), {0, 2, 1});
}

}  // namespace

bool expand_contraction(const Call& node, Emitter& emitter) {
  std::optional<Contraction> found = match_contraction(node);
  // Dot products alone do better as generated code.
  if (!found || (found->m.empty() && found->n.empty())) return false;
  auto& [a, b, c, batch, m, n, k, dtype] = *found;
  if (!m.empty() && !n.empty() && c.strides[m.back()] == 1) {
    std::swap(a, b);
    std::swap(m, n);
  }

  const bool narrow = emitter.target().device == DeviceKind::kCuda && dtype == DType::kFloat32 &&
                      is_half(a.dtype) && b.dtype == a.dtype;
  const DType input_type = narrow ? a.dtype : dtype;
  const DType output_type = c.dtype == input_type ? input_type : dtype;
  Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", false}}};
  call.inputs = {matrix_input(a, {batch, m, k}, input_type, emitter),
                 matrix_input(b, {batch, k, n}, input_type, emitter)};

  const Matrices result(c, {batch, m, n});
  const std::optional<View> direct = result.in_place(output_type);
  const bool in_place = direct && direct->strides[2] == 1;
  View written = in_place ? *direct : emitter.temporary(output_type, result.shape);
  call.outputs = {written};
  emitter.emit(std::move(call));
  if (!in_place) emitter.copy(emitter.dense(written, output_type, result.view.shape), result.view);
  return true;
}

}  // namespace shardwright::internal::fuse
