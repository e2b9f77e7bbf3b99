// Matmuls.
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

Labels labels_of(const Attrs& attrs) {
  const auto& text = attr<std::string>(attrs, "equation");
  const size_t comma = text.find(',');
  const size_t arrow = text.find("->");
  return {text.substr(0, comma), text.substr(comma + 1, arrow - comma - 1), text.substr(arrow + 2)};
}

DType common_type(const Body& body) { return promote(body.dtype(0), body.dtype(1)); }

Tensors matmul_gradient(const Backward& b, const Labels& labels) {
  const auto& [x, w, y] = labels;
  Tensors grads(2);
  if (b.needed[0])
    grads[0] = general_matmul(y + "," + w + "->" + x, b.dy(), b.inputs[1], b.grad_types[0]);
  if (b.needed[1])
    grads[1] = general_matmul(x + "," + y + "->" + w, b.inputs[0], b.dy(), b.grad_types[1]);
  return grads;
}

WeightLayout matmul_weight_layout(const Attrs& attrs) {
  if (attr<bool>(attrs, "transpose_a")) return WeightLayout::kNone;
  return attr<bool>(attrs, "transpose_b") ? WeightLayout::kOutputsByInputs
                                          : WeightLayout::kInputsByOutputs;
}

Op& declare_matmul(OpList& op, const char* name, const char* doc, const char* functions) {
  return op(name)
      .inputs({"a", "b"})
      .doc(doc)
      .settings("bool transpose_a=False, bool transpose_b=False")
      .function(functions, "Tensor a, Tensor b")
      .traits(kMatrix | kContraction | kBilinear | kTakesWeights)
      .batches(Batching::kMatmul)
      .body([](Body& body) {
        contract(body, matmul_labels(body.shape(0), body.shape(1), body.attrs()),
                 common_type(body));
      })
      .gradient([](const Backward& b) {
        return matmul_gradient(b, matmul_labels(b.inputs[0].shape(), b.inputs[1].shape(), b.attrs));
      });
}

}  // namespace

void declare_products(OpList& op) {
  declare_matmul(
      op, "MatMul",
      "NumPy's matmul: leading dimensions broadcast. A transpose swaps an input's last two.",
      "matmul .matmul .__matmul__ ~__rmatmul__")
      .linear_layer(matmul_weight_layout);
  declare_matmul(op, "BatchMatMul", "Another name for MatMul.", "bmm .bmm");
  op("Dense")
      .inputs({"x", "weight", "bias?"})
      .doc("x @ weight.T + bias, where the weight is [outputs, inputs].")
      .function("linear")
      .traits(kMatrix | kTakesWeights)
      .linear_layer([](const Attrs&) { return WeightLayout::kOutputsByInputs; })
      .composite([](const Tensors& x, const Attrs&) {
        const Tensor y = ops::MatMul(false, true)(x[0], x[1]);
        return x.size() > 2 ? y + x[2] : y;
      });
  // A step of an einsum. Each letter is in two of its three terms, or in all.
  op("Contract")
      .inputs({"a", "b"})
      .traits(kMatrix | kContraction | kBilinear)
      .batches(Batching::kEquation)
      .body([](Body& body) { contract(body, labels_of(body.attrs()), common_type(body)); })
      .gradient([](const Backward& b) { return matmul_gradient(b, labels_of(b.attrs)); });
  // The matmuls inside gradients and expansions, whose partial sums may flow on.
  op("Product").inputs({"a", "b"}).traits(kBilinear).body([](Body& body) {
    contract(body, labels_of(body.attrs()), body.get<DType>("dtype"));
  });
}

}  // namespace shardwright::internal
