// The library call "matmul", a batched GEMM; core/device/call.h has its operands. Any body that
// sums the product of two loads (a contraction) becomes one, whichever op it belongs to.
#include "kernels/library/matmul.h"

#include <algorithm>
#include <array>

#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace fuse {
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

  // The operand with no copy, if BLAS can take its strides.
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

// A copy keeps the innermost dimension innermost where it can, as BLAS transposes at no cost.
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

bool expand_contraction(const Node& node, const Call& generated, Emitter& emitter) {
  if (node.origin.pure) return false;
  std::optional<Contraction> found = match_contraction(generated);
  // Dot products alone do better as generated code.
  if (!found || (found->m.empty() && found->n.empty())) return false;
  auto& [a, b, c, batch, m, n, k, dtype] = *found;
  if (!m.empty() && !n.empty() && c.strides[m.back()] == 1) {
    std::swap(a, b);
    std::swap(m, n);
  }

  const bool narrow = emitter.target().libraries_take_halves && dtype == DType::kFloat32 &&
                      is_half(a.dtype) && b.dtype == a.dtype;
  const DType input_type = narrow ? a.dtype : dtype;
  const DType output_type = c.dtype == input_type ? input_type : dtype;
  Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", false}}};
  // Only fusion sees this attribute; see kernels/fuse/epilogues.cc.
  if (node.origin.role == Role::kBackward && !node.origin.recompute) call.attrs["gradient"] = true;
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

std::string why_not_blas(const std::vector<TensorType>& inputs, const Attrs& /*attrs*/,
                         const Target& /*target*/) {
  const auto is_real = [](const TensorType& input) { return is_float(input.dtype); };
  return std::ranges::any_of(inputs, is_real) ? "" : "it multiplies only floats";
}

bool has_matmul_operands(const Call& call, const Target& /*target*/) {
  return has_dimensions(call, {3, 3}, {3}) || has_dimensions(call, {3, 3, 1}, {3});
}

bool has_matmul_types(const Call& call, const Target& target) {
  const DType input = call.inputs[0].dtype;
  const DType result = call.outputs[0].dtype;
  if (call.inputs[1].dtype != input) return false;
  if (is_half(input)) return target.libraries_take_halves && widen(result) == DType::kFloat32;
  return is_wide_float(result) && input == result;
}

int64_t matmul_flops(const Call& call) {
  return 2 * element_count(call.outputs[0].shape) * call.inputs[0].shape[2];
}

double matmul_seconds(const Call& call, const KernelTimes& times) {
  Shape sizes = call.outputs[0].shape;
  sizes.push_back(call.inputs[0].shape[2]);
  return std::max(times.matmul(matmul_shape(sizes), size_of(call.inputs[0].dtype)),
                  times.loops(static_cast<double>(memory_bytes(call)), 0));
}

}  // namespace
}  // namespace fuse

int leading_dim(const View& matrices) {
  return matrices.strides[2] == 1 && matrices.strides[1] >= matrices.shape[2] ? 1 : 2;
}

bool is_aligned(const View& operand, int64_t bytes) {
  const auto fits = [&](int64_t elements) {
    return elements * size_of(operand.dtype) % bytes == 0;
  };
  if (operand.shape.size() != 3) return fits(operand.offset);
  return fits(operand.offset) && fits(operand.strides[leading_dim(operand)]) &&
         (operand.shape[0] == 1 || fits(operand.strides[0]));
}

bool is_misaligned_matmul(const Call& call, const Target& target) {
  if (call.kind != CallKind::kMatMul) return false;
  const Shape& a = call.inputs[0].shape;
  if (std::min({a[1], a[2], call.outputs[0].shape[2]}) == 1) return false;
  const auto fits = [&](const View& view) { return is_aligned(view, target.matmul_alignment); };
  return !std::ranges::all_of(call.inputs, fits) || !fits(call.outputs[0]);
}

LibraryCallEntry matmul_call() {
  return {
      .kind = CallKind::kMatMul,
      .listing = {.library = "blas",
                  .nodes = {{"matmul", {"MatMul", "Dense"}},
                            {"batched_matmul", {"BatchMatMul"}},
                            {"einsum", {"Einsum", "TensorDot", "Contract"}}},
                  .expansions = {vendor_expansion("OpenBLAS", DeviceKind::kCpu),
                                 vendor_expansion("cuBLASLt", DeviceKind::kCuda),
                                 {kPure}},
                  .probe = fuse::why_not_blas},
      .match_body = fuse::expand_contraction,
      .can_accumulate = [](const Call&) { return true; },
      .has_operands = fuse::has_matmul_operands,
      .has_types = fuse::has_matmul_types,
      .matrix_flops = fuse::matmul_flops,
      .seconds = fuse::matmul_seconds,
  };
}

}  // namespace shardwright::internal
