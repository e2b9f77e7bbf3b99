#include "parallel/predication/predicate_ops.h"

#include <algorithm>
#include <utility>

#include "core/expr/body.h"

namespace shardwright::internal {
namespace {

// Attribute "runs" has each progression's first place, its first number and its step.
void progressions_body(Body& body) {
  const auto& runs = body.get<Shape>("runs");
  const Expr index = body.index(body.get<int64_t>("count"));
  const Expr place = body.position(index);
  Expr value = body.integer(0);
  for (size_t i = 0; i < runs.size(); i += 3) {
    const Expr start = body.integer(runs[i]);
    const Expr number = body.integer(runs[i + 1]) + (place - start) * body.integer(runs[i + 2]);
    value = select(place < start, value, number);
  }
  body.store({index}, value, DType::kInt64);
}

void is_running_body(Body& body) {
  const Expr micro_batch = body.index(body.get<int64_t>("micro_batches"));
  const Exprs at = body.indices(body.shape(0));
  const Expr owner = binary(Code::kMax, body.load(0, at), body.integer(0));
  const Expr matches = cast(binary(Code::kEqual, owner, body.position(micro_batch)), DType::kInt32);
  body.store(at, body.reduce(Combiner::kSum, matches, {micro_batch}), DType::kBool);
}

void masked_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const Expr x = body.load(0, at);
  const Expr other =
      body.get<bool>("identity")
          ? cast(binary(Code::kEqual, body.position(at.end()[-2]), body.position(at.back())),
                 x.type())
          : like(x, 0);
  body.store(at, select(body.load_broadcast(1, at), x, other), body.dtype(0));
}

Tensor applied(const Op& op, const Tensor& beside, const Tensors& inputs, Attrs attrs) {
  return apply(TensorAccess::ir(beside),
               {.op = &op, .attrs = std::move(attrs), .inputs = values_of(inputs)})[0];
}

}  // namespace

Tensor constant_vector(const Tensor& beside, const std::vector<int>& numbers) {
  static const Op op = Op("Progressions").traits(kFree).body(progressions_body);
  const int64_t count = std::ssize(numbers);
  Shape runs;
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const int step = first + 1 < count ? numbers[first + 1] - numbers[first] : 0;
    for (end = first + 1; end < count && numbers[end] - numbers[end - 1] == step;) ++end;
    runs.insert(runs.end(), {first, numbers[first], step});
  }
  return applied(op, beside, {}, {{"count", count}, {"runs", runs}});
}

Tensor is_running(const Tensor& owners, int micro_batches) {
  static const Op op = Op("IsRunning").inputs({"owners"}).body(is_running_body);
  return applied(op, owners, {owners}, {{"micro_batches", int64_t{micro_batches}}});
}

Tensor masked(const Tensor& x, const Tensor& mask, bool identity) {
  static const Op op = Op("Masked").inputs({"x", "mask"}).body(masked_body);
  return applied(op, x, {x, mask}, {{"identity", identity}});
}

Node with_masked_reductions(Node node, const std::vector<int>& indices) {
  static const Op op("MaskedReduction");
  Compute body{.extents = node.body->extents};
  const auto add = [&](Term term) {
    body.terms.push_back(std::move(term));
    return static_cast<int>(body.terms.size()) - 1;
  };
  // A body has one term for each index, so those come first here.
  for (int64_t i = 0; i < std::ssize(body.extents); ++i) add({.code = Code::kIndex, .integer = i});
  const int mask = add({.code = Code::kLoad,
                        .type = DType::kBool,
                        .args = {indices.begin(), indices.end()},
                        .integer = std::ssize(node.inputs)});
  std::vector<int> ids;  // For each old term.
  for (Term term : node.body->terms) {
    for (int& arg : term.args) arg = ids[arg];
    const auto is_reduced = [&](int index) { return (term.integer >> index & 1) != 0; };
    if (term.code == Code::kReduce && std::ranges::any_of(indices, is_reduced)) {
      const int neutral = add(identity_of(term));
      term.args[0] =
          add({.code = Code::kSelect, .type = term.type, .args = {mask, term.args[0], neutral}});
    }
    ids.push_back(term.code == Code::kIndex ? static_cast<int>(term.integer) : add(term));
  }
  for (Store store : node.body->stores) {
    for (int& subscript : store.at) subscript = ids[subscript];
    store.value = ids[store.value];
    body.stores.push_back(std::move(store));
  }
  node.op = &op;
  node.body = std::make_shared<const Compute>(std::move(body));
  return node;
}

}  // namespace shardwright::internal
