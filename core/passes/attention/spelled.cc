#include "core/passes/attention/spelled.h"

#include <algorithm>
#include <bit>

#include "core/op/attributes.h"
#include "core/passes/attention/operands.h"

namespace shardwright::internal::masks {
namespace {

// A matmul as an einsum: the index of each dimension, or -1 for one of size 1 that broadcasts.
struct Contraction {
  std::array<int, 2> inputs = {};
  std::array<std::vector<int>, 2> dims = {};
  std::vector<int> result_dims = {};
  Shape extents = {};
  int summed = -1;

  bool has(int slot, int index) const { return std::ranges::count(dims[slot], index) > 0; }

  Strided view(int slot, const std::vector<Affine>& indices, const WorkGraph& graph) const {
    std::vector<Affine> subscripts;
    for (const int index : dims[slot]) subscripts.push_back(index < 0 ? Affine() : indices[index]);
    return {inputs[slot], place_of(subscripts, graph.shape(inputs[slot]))};
  }
};

// The contraction of two floats over one index that gives `value`, if there is one.
std::optional<Contraction> contraction_of(int value, WorkGraph& graph) {
  const Node* node = &graph.producer(value);
  if (!node->op->is(kMatrix) || node->op->is(kConvolves) || node->inputs.size() != 2)
    return std::nullopt;
  if (node->op->decomposes())
    node = &graph.producer(graph.parts_of(graph.ir()->values[value].node).outputs[0]);
  if (!node->op->is(kBilinear) || !node->body) return std::nullopt;
  const Compute& body = *node->body;
  const auto indices_of = [&](const TermList& subscripts) {
    std::vector<int> indices;
    for (const int id : subscripts) {
      const Term& term = body.terms[id];
      indices.push_back(term.code == Code::kIndex ? static_cast<int>(term.integer) : -1);
    }
    return indices;
  };
  Contraction found{.inputs = {node->inputs[0], node->inputs[1]},
                    .result_dims = indices_of(body.stores[0].at),
                    .extents = body.extents};
  for (const Term& term : body.terms) {
    if (term.code == Code::kLoad && !is_float(term.type)) return std::nullopt;
    if (term.code == Code::kLoad) found.dims[term.integer] = indices_of(term.args);
    const auto summed = static_cast<uint64_t>(term.integer);
    if (term.code == Code::kReduce && std::has_single_bit(summed))
      found.summed = std::countr_zero(summed);
  }
  if (found.summed < 0 || std::ranges::count(found.extents, 0) > 0) return std::nullopt;
  return found;
}

class SpelledMatcher {
 public:
  SpelledMatcher(int softmax, Contraction mix, int slot, Tracers& tracers)
      : softmax_(softmax),
        mix_(std::move(mix)),
        slot_(slot),
        tracers_(tracers),
        graph_(tracers.graph()),
        loops_(mix_.extents.size()) {}

  std::optional<Spelled> run() {
    if (!name_loops()) return std::nullopt;
    split(kBatch, kHead);
    split(kHead, kGroup);
    found_.operands[2] = view(1 - slot_);
    found_.value_size = found_.extents[kFeature];
    for (const int index : mix_.result_dims) {
      if (index < 0) continue;
      found_.result_loops.insert(found_.result_loops.end(), loops_[index].begin(),
                                 loops_[index].end());
    }
    Tracer& tracer = tracers_.of(found_.extents);
    const std::optional<Strided> input = softmax_input(tracer);
    const int scores = input ? tracer.trace(*input) : -1;
    if (scores < 0) return std::nullopt;
    for (const int part : tracer.formulas().parts_of(scores)) {
      if (!take_product(tracer.formulas()[part])) continue;
      if (const std::optional<Scores> read = read_scores(scores, part, tracer.formulas())) {
        found_.scores = *read;
        return found_;
      }
    }
    return std::nullopt;
  }

 private:
  // The weights' last index of their own is the query, and their others are the batch and heads.
  // Values that all samples share are a table of weights, and no attention.
  bool name_loops() {
    std::vector<int> leading;
    for (const int index : mix_.dims[slot_]) {
      if (index >= 0 && index != mix_.summed) leading.push_back(index);
    }
    const auto query = std::find_if(leading.rbegin(), leading.rend(),
                                    [&](int index) { return !mix_.has(1 - slot_, index); });
    if (query == leading.rend()) return false;
    found_.extents.fill(1);
    const auto name = [&](int index, Loop loop) {
      loops_[index] = {loop};
      found_.extents[loop] = mix_.extents[index];
    };
    name(mix_.summed, kKey);
    name(*query, kQuery);
    leading.erase(std::next(query).base());
    if (leading.empty() || leading.size() > 3 || !mix_.has(1 - slot_, leading[0])) return false;
    for (size_t i = 0; i < leading.size(); ++i) name(leading[i], static_cast<Loop>(kBatch + i));
    if (std::ranges::count(loops_, std::vector<Loop>()) != 1) return false;
    name(static_cast<int>(std::ranges::find(loops_, std::vector<Loop>()) - loops_.begin()),
         kFeature);
    return true;
  }

  Strided view(int slot) const {
    std::vector<Affine> indices;
    for (const std::vector<Loop>& loops : loops_)
      indices.push_back(Affine::counter(loops, found_.extents));
    return mix_.view(slot, indices, graph_);
  }

  // Makes two loops of `outer` if the values were made with two, and `inner` is still free.
  void split(Loop outer, Loop inner) {
    const auto has_inner = [&](const std::vector<Loop>& loops) {
      return std::ranges::count(loops, inner) > 0;
    };
    if (std::ranges::any_of(loops_, has_inner)) return;
    const int64_t extent = inner_extent_behind(view(1 - slot_), outer, found_.extents, graph_);
    for (std::vector<Loop>& loops : loops_) {
      if (loops.empty() || loops.back() != outer) continue;
      loops.push_back(inner);
      found_.extents[outer] /= extent;
      found_.extents[inner] = extent;
    }
  }

  // Traces weights back through conversions, and through `where(isnan(weights), 0, weights)`.
  Formula trace_weights(const Strided& weights, Tracer& tracer) {
    const Formulas& formulas = tracer.formulas();
    const int id = tracer.trace(weights);
    if (id < 0) return {};
    const Formula formula = formulas[without_casts(id, formulas)];
    if (formula.code != Code::kSelect) return formula;
    const Formula test = formulas[formula.args[0]];
    const int kept = without_casts(formula.args[1], formulas);
    if (test.code != Code::kEqual || test.args[0] != test.args[1] ||
        without_casts(test.args[0], formulas) != kept || formulas.as_number(formula.args[2]) != 0.0)
      return {};
    found_.zeroes_nan = true;
    return formulas[kept];
  }

  std::optional<Strided> softmax_input(Tracer& tracer) {
    const Extents& extents = tracer.extents();
    Formula weights = trace_weights(view(slot_), tracer);
    if (weights.code == Code::kLoad && graph_.producer(weights.value).op->is(kDropsOut)) {
      // Attention numbers its random draws as they are numbered in this order.
      if (found_.zeroes_nan ||
          weights.affine != Affine::counter({kBatch, kHead, kGroup, kQuery, kKey}, extents))
        return std::nullopt;
      found_.dropout = graph_.ir()->values[weights.value].node;
      weights = trace_weights({graph_.producer(weights.value).inputs[0], weights.affine}, tracer);
    }
    if (weights.code != Code::kLoad || graph_.ir()->values[weights.value].node != softmax_)
      return std::nullopt;
    const Node& softmax = graph_.producer(weights.value);
    const Shape shape = graph_.shape(weights.value);
    if (shape.empty()) return std::nullopt;
    // The key loop must run along the whole of the softmax's axis, and along nothing else.
    const int64_t axis = axis_of(softmax.attrs, shape.size());
    const int64_t stride = dense_strides(shape)[axis];
    const Affine& at = weights.affine;
    const auto subscripts = subscripts_of(at, shape, extents);
    const bool is_along_keys =
        extents[kKey] == 1 ||
        (at.steps[kKey] == stride &&
         (subscripts ? (*subscripts)[axis] == Affine::counter({kKey}, extents)
                     : at == Affine::counter({kBatch, kHead, kGroup, kQuery, kKey}, extents)));
    if (shape[axis] != extents[kKey] || !is_along_keys) return std::nullopt;
    return Strided{softmax.inputs[0], at};
  }

  // Whether a load is of a product of queries and keys.
  bool take_product(const Formula& load) {
    if (load.code != Code::kLoad) return false;
    const std::optional<Contraction> product = contraction_of(load.value, graph_);
    const auto subscripts = subscripts_of(load.affine, graph_.shape(load.value), found_.extents);
    if (!product || !subscripts) return false;
    Extents& extents = found_.extents;
    extents[kFeature] = product->extents[product->summed];
    std::vector<Affine> indices(product->extents.size());
    indices[product->summed] = Affine::counter({kFeature}, extents);
    for (size_t d = 0; d < subscripts->size(); ++d) {
      if (product->result_dims[d] >= 0) indices[product->result_dims[d]] = (*subscripts)[d];
    }
    Strided q = product->view(0, indices, graph_);
    Strided k = product->view(1, indices, graph_);
    if (q.at.steps[kKey] != 0 || k.at.steps[kQuery] != 0) std::swap(q, k);
    const auto can_read = [&](const Strided& view) {
      return is_block(view.at, element_count(graph_.shape(view.value)), extents);
    };
    // If only the queries have samples, they may be the batch, which must stay free to be sharded.
    if (q.at.steps[kKey] != 0 || k.at.steps[kQuery] != 0 || !can_read(q) || !can_read(k) ||
        (extents[kBatch] > 1 && k.at.steps[kBatch] == 0) ||
        (graph_.has_samples(q.value) && !graph_.has_samples(k.value)))
      return false;
    found_.operands[0] = q;
    found_.operands[1] = k;
    found_.product = load.value;
    return true;
  }

  int softmax_;
  Contraction mix_;
  int slot_;  // That of the weights.
  Tracers& tracers_;
  WorkGraph& graph_;
  std::vector<std::vector<Loop>> loops_;  // For each index of the second matmul.
  Spelled found_;
};

}  // namespace

std::optional<Spelled> match_spelled(int softmax, int mix, Tracers& tracers) {
  WorkGraph& graph = tracers.graph();
  const std::optional<Contraction> contraction =
      contraction_of(graph.ir()->nodes[mix].outputs[0], graph);
  for (int slot = 0; contraction && slot < 2; ++slot) {
    if (auto found = SpelledMatcher(softmax, *contraction, slot, tracers).run()) return found;
  }
  return std::nullopt;
}

Tensor in_spelled_order(const Tensor& y, const Spelled& spelled) {
  Extents extents = spelled.extents;
  extents[kFeature] = spelled.value_size;
  // A head and its group stay one dimension where they can, so that this is a plain transpose.
  std::vector<std::vector<Loop>> dims;
  for (const Loop loop : spelled.result_loops) {
    if (loop != kGroup || dims.empty() || dims.back().back() != kHead) dims.emplace_back();
    dims.back().push_back(loop);
  }
  return block_of(y, Affine::counter({kBatch, kQuery, kHead, kGroup, kFeature}, extents), dims,
                  extents);
}

}  // namespace shardwright::internal::masks
