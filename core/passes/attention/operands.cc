#include "core/passes/attention/operands.h"

#include <cmath>

#include "core/op/builders.h"
#include "core/passes/attention/scores.h"

namespace shardwright::internal::masks {
namespace {

bool rearranges(const Ir& /*ir*/, const Node& node) {
  const Op& op = *node.op;
  return op.moves_elements() && !op.is(Movement::kSlice) && !op.is(Movement::kPad) &&
         !op.is(Movement::kConcat);
}

bool rearranges_or_scales(const Ir& ir, const Node& node) {
  if (rearranges(ir, node) || node.op->is(SourceKind::kFill)) return true;
  return (node.op->is(Arithmetic::kMultiply) || node.op->is(Arithmetic::kDivide)) &&
         (node.inputs.size() == 1 || ir.producer(node.inputs[1]).op->is(SourceKind::kFill));
}

// The same elements, read from the earliest tensor that holds them. With `scale`, positive factors
// are left out too, and multiplied into it.
Strided source_of(const Strided& view, const Extents& extents, WorkGraph& graph, double* scale) {
  Tracer tracer(graph, extents, scale != nullptr ? rearranges_or_scales : rearranges);
  const Formulas& formulas = tracer.formulas();
  double factor = 1;
  for (int id = tracer.trace(view); id >= 0;) {
    const Formula formula = formulas[without_casts(id, formulas)];
    if (formula.code == Code::kLoad && formula.type == graph.dtype(view.value)) {
      if (scale != nullptr) *scale *= factor;
      return {formula.value, formula.affine};
    }
    if (formula.code != Code::kMul && formula.code != Code::kDiv) break;
    const double number = formulas.as_number(formula.args[1]).value_or(0);
    if (!(number > 0) || std::isinf(number)) break;
    factor *= formula.code == Code::kMul ? number : 1 / number;
    id = formula.args[0];
  }
  return scale != nullptr ? source_of(view, extents, graph, nullptr) : view;
}

}  // namespace

int64_t inner_extent_behind(const Strided& view, Loop loop, const Extents& extents,
                            WorkGraph& graph) {
  const Strided source = source_of(view, extents, graph, nullptr);
  return inner_extent(source.at, loop, graph.shape(source.value), extents);
}

Operands operands_of(const std::array<Strided, 3>& views, Extents extents, int64_t value_size,
                     WorkGraph& graph) {
  Extents of_values = extents;
  of_values[kFeature] = value_size;
  Operands found;
  const Strided q = source_of(views[0], extents, graph, &found.scale);
  const Strided k = source_of(views[1], extents, graph, &found.scale);
  const Strided v = source_of(views[2], of_values, graph, nullptr);

  const LoopSet of_keys = k.at.loops() | v.at.loops();
  std::vector<Loop> key_heads;
  if ((of_keys & set_of({kHead, kGroup})) != 0) key_heads.push_back(kHead);
  if ((of_keys & set_of({kGroup})) != 0) key_heads.push_back(kGroup);
  const DType type =
      promote(graph.dtype(q.value), promote(graph.dtype(k.value), graph.dtype(v.value)));
  const auto tensor = [&](const Strided& view, Loop seq, const std::vector<Loop>& heads,
                          const Extents& own) {
    int64_t count = 1;
    for (const Loop loop : heads) count *= own[loop];
    const Tensor block =
        block_of(graph.tensor(view.value), view.at, {{kBatch}, {seq}, heads, {kFeature}}, own);
    return broadcast(converted(block, type), {own[kBatch], own[seq], count, own[kFeature]});
  };
  found.tensors = {tensor(q, kQuery, {kHead, kGroup}, extents), tensor(k, kKey, key_heads, extents),
                   tensor(v, kKey, key_heads, of_values)};
  return found;
}

}  // namespace shardwright::internal::masks
