// Matrix products.
#include <fmt/format.h>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr char kUnit = '.';

// A letter for each dimension of the two inputs and the result.
struct Labels {
  std::string a;
  std::string b;
  std::string result;
};

void contract(Body& body, const Labels& labels, DType dtype) {
  std::map<char, Expr> indices;
  const auto load = [&](int input, const std::string& letters) {
    Exprs at;
    for (size_t d = 0; d < letters.size(); ++d) {
      if (letters[d] != kUnit && !indices.contains(letters[d])) {
        indices[letters[d]] = body.index(body.shape(input)[d]);
      }
      at.push_back(letters[d] == kUnit ? body.integer(0) : indices[letters[d]]);
    }
    return body.load(input, at);
  };
  const Expr a = load(0, labels.a);
  const Expr b = load(1, labels.b);
  Exprs at;
  for (char letter : labels.result) {
    at.push_back(letter == kUnit ? body.integer(0) : indices.at(letter));
  }
  Exprs over;
  for (const auto& [letter, index] : indices) {
    if (labels.result.find(letter) == std::string::npos) over.push_back(index);
  }
  body.store(at, body.reduce(Combiner::kSum, a * b, over), dtype);
}

// Letters for the dimensions before the last two, which broadcast to `batch`.
std::string batch_labels(const Shape& shape, const Shape& batch) {
  std::string letters;
  for (size_t d = 0; d < shape.size(); ++d) {
    const size_t place = batch.size() - shape.size() + d;
    letters += shape[d] == batch[place] ? static_cast<char>('A' + place) : kUnit;
  }
  return letters;
}

Labels matmul_labels(const Shape& a, const Shape& b, const Attrs& attrs) {
  if (a.empty() || b.empty()) throw ValueError("it takes no scalars. Use * to scale a tensor.");
  const auto leading = [](const Shape& shape) {
    return Shape(shape.begin(), shape.end() - std::min<int64_t>(2, std::ssize(shape)));
  };
  const Shape batch = broadcast_shape({leading(a), leading(b)});
  Labels labels{batch_labels(leading(a), batch), batch_labels(leading(b), batch),
                batch_labels(batch, batch)};
  const char* const a_matrix = attr<bool>(attrs, "transpose_a") ? "km" : "mk";
  const char* const b_matrix = attr<bool>(attrs, "transpose_b") ? "nk" : "kn";
  labels.a += a.size() == 1 ? "k" : a_matrix;
  labels.b += b.size() == 1 ? "k" : b_matrix;
  if (a.size() > 1) labels.result += 'm';
  if (b.size() > 1) labels.result += 'n';
  const int64_t a_size = a[labels.a.find('k')];
  const int64_t b_size = b[labels.b.find('k')];
  if (a_size != b_size) {
    throw ValueError(fmt::format(
        "the shapes {} and {} do not multiply: the contracted dimension is {} in input 0 and {} in "
        "input 1, and they must be equal.",
        to_string(a), to_string(b), a_size, b_size));
  }
  return labels;
}

}  // namespace

void declare_products(OpList& op) {
  op("MatMul")
      .inputs({"a", "b"})
      .traits(kMatrix | kContraction)
      .body([](Body& body) {
        require_float("input 0", body.dtype(0));
        if (body.dtype(0) != body.dtype(1)) {
          throw TypeError(fmt::format("its inputs are {} and {}. Give them one type with astype.",
                                      to_string(body.dtype(0)), to_string(body.dtype(1))));
        }
        contract(body, matmul_labels(body.shape(0), body.shape(1), body.attrs()), body.dtype(0));
      })
      .gradient([](const Backward& b) {
        const auto [x, w, y] = matmul_labels(b.inputs[0].shape(), b.inputs[1].shape(), b.attrs);
        return Tensors{einsum(y + "," + w + "->" + x, b.dy(), b.inputs[1], b.grad_types[0]),
                       einsum(x + "," + y + "->" + w, b.inputs[0], b.dy(), b.grad_types[1])};
      });

  // The products inside gradients and expansions.
  op("Einsum").inputs({"a", "b"}).body([](Body& body) {
    const auto& text = body.get<std::string>("equation");
    const size_t comma = text.find(',');
    const size_t arrow = text.find("->");
    contract(
        body,
        {text.substr(0, comma), text.substr(comma + 1, arrow - comma - 1), text.substr(arrow + 2)},
        body.get<DType>("dtype"));
  });
}

}  // namespace shardwright::internal
