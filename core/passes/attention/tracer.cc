#include "core/passes/attention/tracer.h"

#include <utility>

#include "core/op/builders.h"
#include "core/ops/ops.h"
#include "core/passes/attention/stored_masks.h"

namespace shardwright::internal::masks {
namespace {

constexpr int kDeepestTrace = 96;

// Whether a composite means just what its parts do, in its gradient too.
bool is_plain_composite(const Op& op) {
  return op.decomposes() &&
         (op.moves_elements() || (!op.gradient_fn && (op.is(Batching::kElementwise) ||
                                                      op.is(IndexedAccess::kGatherSlices) ||
                                                      op.is(IndexedAccess::kGatherElements))));
}

// While it lives, new nodes are not recomputed with the layer that happens to need them first.
class SharedByLayers {
 public:
  explicit SharedByLayers(Ir& ir) : ir_(ir), outer_(ir.origin) {
    ir.origin->recompute = false;
    ir.origin->segment = -1;
  }
  SharedByLayers(const SharedByLayers&) = delete;
  SharedByLayers& operator=(const SharedByLayers&) = delete;
  ~SharedByLayers() { ir_.origin = std::move(outer_); }

 private:
  Ir& ir_;
  std::optional<Origin> outer_;
};

Tensor applied(Code code, DType type, const Tensors& x) {
  static const std::map<Code, const char*> kOps = {
      {Code::kNeg, "Neg"},        {Code::kAbs, "Abs"},           {Code::kTanh, "Tanh"},
      {Code::kNot, "LogicalNot"}, {Code::kAdd, "Add"},           {Code::kSub, "Sub"},
      {Code::kMul, "Mul"},        {Code::kDiv, "Div"},           {Code::kMax, "Maximum"},
      {Code::kMin, "Minimum"},    {Code::kLess, "Less"},         {Code::kLessEqual, "LessEqual"},
      {Code::kEqual, "Equal"},    {Code::kXor, "BitwiseXor"},    {Code::kAnd, "BitwiseAnd"},
      {Code::kOr, "BitwiseOr"},   {Code::kFloorDiv, "FloorDiv"}, {Code::kFloorMod, "FloorMod"},
      {Code::kSelect, "Select"}};
  return converted(code == Code::kCast ? x[0] : internal::apply(kOps.at(code), x), type);
}

}  // namespace

// One symbolic evaluation of a node's body. Each method gives -1 for what it cannot follow.
class Tracer::BodyWalk {
 public:
  BodyWalk(Tracer& tracer, const Node& node, int depth)
      : tracer_(tracer),
        formulas_(tracer.formulas_),
        body_(node.body),
        inputs_(node.inputs),
        is_lookup_(node.op->is(kLookup)),
        depth_(depth),
        indices_(body_->extents.size()),
        known_(body_->terms.size(), -1) {}

  int run(const Store& store, const std::optional<std::vector<Affine>>& subscripts) {
    for (size_t d = 0; subscripts && d < store.at.size(); ++d) {
      const Term& subscript = body_->terms[store.at[d]];
      if (subscript.code == Code::kIndex) indices_[subscript.integer] = (*subscripts)[d];
    }
    return walk(store.value);
  }

 private:
  int walk(int id) {
    if (known_[id] < 0) known_[id] = evaluate(body_->terms[id]);
    return known_[id];
  }

  int evaluate(const Term& term) {
    if (term.code == Code::kConstant)
      return formulas_.constant({term.real, term.integer}, term.type);
    if (term.code == Code::kIndex || term.code == Code::kPosition) {
      const std::optional<Affine>& index = indices_[term.integer];
      return index ? formulas_.index(*index) : -1;
    }
    if (term.code == Code::kLoad) return load(term);
    if (term.code == Code::kReduce) return is_lookup_ ? look_up(term) : -1;
    if (!Formulas::can_make(term.code, term.type)) return -1;
    std::array<int, 3> args = {-1, -1, -1};
    for (size_t i = 0; i < term.args.size(); ++i) {
      args[i] = walk(term.args[i]);
      if (args[i] < 0) return -1;
      // The side of a join that is not taken may have subscripts that are not affine.
      if (term.code == Code::kSelect && i == 0 && formulas_.as_number(args[0]))
        return walk(term.args[formulas_.is_truth(args[0], true) ? 1 : 2]);
    }
    return formulas_.make(term.code, term.type, args);
  }

  std::optional<Affine> affine_of(int id) {
    const int formula = walk(id);
    return formula < 0 ? std::nullopt : formulas_.as_affine(formula);
  }

  int load(const Term& term) {
    std::vector<Affine> subscripts;
    for (const int arg : term.args) {
      const std::optional<Affine> subscript = affine_of(arg);
      if (!subscript) return -1;
      subscripts.push_back(*subscript);
    }
    const int input = inputs_[term.integer];
    return tracer_.trace({input, place_of(subscripts, tracer_.graph_.shape(input))}, depth_ + 1);
  }

  // A gather is the sum over rows of `select(id == row, element, 0)`. If the ids are counters that
  // stay within the table, it is the element at that row.
  int look_up(const Term& sum) {
    const Term& choice = body_->terms[sum.args[0]];
    if (choice.code != Code::kSelect) return -1;
    const Term& test = body_->terms[choice.args[0]];
    if (test.code != Code::kEqual) return -1;
    const Term& row = body_->terms[test.args[1]];
    if (row.code != Code::kPosition || sum.integer != int64_t{1} << row.integer) return -1;
    const std::optional<Affine> id = affine_of(test.args[0]);
    if (!id || id->lowest(formulas_.extents()) < 0 ||
        id->highest(formulas_.extents()) >= body_->extents[row.integer])
      return -1;
    indices_[row.integer] = id;
    const int element = walk(choice.args[1]);
    // The gradient of a look-up may leave out a padding row.
    return element >= 0 && formulas_[element].is_trained ? -1 : element;
  }

  Tracer& tracer_;
  Formulas& formulas_;
  std::shared_ptr<const Compute> body_;
  std::vector<int> inputs_;
  bool is_lookup_;
  int depth_;
  std::vector<std::optional<Affine>> indices_;
  std::vector<int> known_;
};

int Tracer::trace(const Strided& view, int depth) {
  if (const auto known = traced_.find(view); known != traced_.end()) return known->second;
  const bool can_load = is_block(view.at, element_count(graph_.shape(view.value)), extents());
  const Node& node = graph_.producer(view.value);
  const bool is_detached = node.op->is(kDetached);
  // An importer calls a parameter a literal if it only stands for a number in the model's code.
  const bool is_fixed =
      node.op->is(SourceKind::kConstant) || (node.attrs.contains("literal") && !is_trainable(node));
  const Array* array = is_fixed ? graph_.array_of(node) : nullptr;
  int id = -1;
  if (array != nullptr && can_load && enters_ == nullptr) {
    id = formula_of_array(*array, view, formulas_);
  } else if (depth < kDeepestTrace) {
    id = look_into(view, depth);
  }
  if (id >= 0 && is_detached && formulas_[id].is_trained) id = -1;
  if (id < 0 && can_load)
    id = formulas_.load(view, graph_.dtype(view.value), graph_.is_trained(view.value));
  if (id >= 0 && can_load && formulas_[id].is_trained && formulas_[id].code != Code::kLoad &&
      formulas_[id].loops == view.at.loops())
    witnesses_.try_emplace(id, view);
  return traced_[view] = id;
}

int Tracer::look_into(const Strided& view, int depth) {
  const Node& node = graph_.producer(view.value);
  const Op& op = *node.op;
  if (op.is(kSource) || op.is(kRandom) || op.is(kUserDefined) || !op.assigned.empty() ||
      is_pinned(node) || (enters_ != nullptr && !enters_(*graph_.ir(), node)))
    return -1;
  if (op.is(kKeepsOrder)) return trace({node.inputs[0], view.at}, depth + 1);
  const int output = view.value - node.outputs[0];
  if (node.body) {
    const std::shared_ptr<const Compute> body = node.body;
    return BodyWalk(*this, node, depth)
        .run(body->stores[output], subscripts_of(view.at, graph_.shape(view.value), extents()));
  }
  if (!is_plain_composite(op)) return -1;
  const WorkGraph::Parts& parts = graph_.parts_of(graph_.ir()->values[view.value].node);
  const int id = trace({parts.outputs[output], view.at}, depth + 1);
  // If the trace ends among the parts, the user's own node is the better place to stop.
  return id >= 0 && formulas_[id].value >= parts.first ? -1 : id;
}

Tensor Tracer::tensor_of(int id) {
  if (const auto known = tensors_.find(id); known != tensors_.end()) return known->second;
  Formula formula = formulas_[id];
  if (const auto witness = witnesses_.find(id); witness != witnesses_.end()) {
    formula.code = Code::kLoad;
    formula.value = witness->second.value;
    formula.affine = witness->second.at;
  }
  std::optional<SharedByLayers> shared;
  if (!formula.is_trained) shared.emplace(*graph_.ir());
  const Tensor made = build(formula);
  return tensors_[id] = made;
}

Tensor Tracer::any_key(int id) {
  if (const auto known = any_keys_.find(id); known != any_keys_.end()) return known->second;
  const SharedByLayers shared(*graph_.ir());
  const Tensor any = tensor_of(id).any({3}, true);
  return any_keys_[id] = any;
}

Tensor Tracer::build(const Formula& formula) {
  if (formula.code == Code::kLoad) {
    return block_of(graph_.tensor(formula.value), formula.affine,
                    {{kBatch}, {kHead, kGroup}, {kQuery}, {kKey}}, extents());
  }
  if (formula.code == Code::kIndex) return converted(counter_tensor(formula.affine), formula.type);
  if (formula.code == Code::kConstant) {
    const Attr number =
        is_float(formula.type) ? Attr(formula.number.real) : Attr(formula.number.integer);
    return apply(
        graph_.ir(),
        {.op = &builtin_op("Full"),
         .attrs = {{"shape", Shape(4, 1)}, {"dtype", formula.type}, {"value", number}}})[0];
  }
  Tensors args;
  for (const int arg : formula.args) {
    if (arg >= 0) args.push_back(tensor_of(arg));
  }
  return applied(formula.code, formula.type, args);
}

Tensor Tracer::counter_tensor(const Affine& affine) {
  Tensor sum = tensor_of(formulas_.number(static_cast<double>(affine.offset), DType::kInt64));
  for (const Loop loop : {kBatch, kHead, kGroup, kQuery, kKey}) {
    if (affine.steps[loop] == 0) continue;
    const Tensor counter = iota(sum, extents()[loop]) * affine.steps[loop];
    sum = sum + block_of(counter, Affine::counter({loop}, extents()),
                         {{kBatch}, {kHead, kGroup}, {kQuery}, {kKey}}, extents());
  }
  return sum;
}

}  // namespace shardwright::internal::masks
