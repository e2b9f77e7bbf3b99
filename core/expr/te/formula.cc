#include "core/expr/te/formula.h"

#include <algorithm>

#include "core/expr/body.h"
#include "core/expr/te/bounds.h"
#include "core/expr/te/folding.h"
#include "core/expr/terms_proto.h"
#include "core/op/builders.h"

namespace shardwright::internal::te {
namespace {

template <typename List>
const auto& item(const List& list, int64_t number) {
  if (number < 0 || number >= std::ssize(list)) throw ValueError("an expression is malformed");
  return list[number];
}

void write_operation(const Operation& op, const std::map<TensorKey, uint32_t>& numbers,
                     proto::Formula::Operation& to) {
  const Shape extents = op.extents();
  store_numbers(op.shape, to.mutable_shape());
  to.mutable_reduced()->Add(extents.begin() + std::ssize(op.shape), extents.end());
  for (const DType dtype : op.dtypes) to.add_dtypes(kStoredDTypes.store(dtype));
  for (const Tensor& input : op.inputs) {
    to.add_inputs(numbers.at(key_of(input)));
    to.add_clamps(Access::boundary(input) == Boundary::kClamp);
  }
  store_terms(op.terms, to.mutable_terms());
  store_numbers(op.results, to.mutable_results());
  to.set_combiner(kStoredCombiners.store(op.folding.combiner));
  if (op.folding.reducer != nullptr) store_reducer(*op.folding.reducer, to.mutable_reducer());
}

// The expressions are made anew, which checks them.
Tensors read_operation(const proto::Formula::Operation& stored, const Tensors& earlier, bool wide) {
  Tensors inputs;
  for (int k = 0; k < stored.inputs_size(); ++k) {
    const Boundary boundary = item(stored.clamps(), k) ? Boundary::kClamp : Boundary::kRefuse;
    inputs.push_back(item(earlier, stored.inputs(k)).with_boundary(boundary));
  }
  Folding folding{kStoredCombiners.load(stored.combiner())};
  if (folding.combiner == Combiner::kCustom) folding.reducer = load_reducer(stored.reducer());
  if (wide) folding = widened(folding);
  const std::vector<Term> terms = load_terms(stored.terms());
  return shardwright::te::compute_all(load_numbers(stored.shape()), [&](Axes indices) {
    Axes reduced;
    for (const int64_t extent : stored.reduced())
      indices.push_back(reduced.emplace_back(shardwright::te::reduce_axis(extent)));
    Expander expand(
        terms, inputs, [&](int64_t k) { return item(indices, k); }, wide);
    Exprs values = expand(TermList(stored.results().begin(), stored.results().end()));
    if (folding.reducer != nullptr) {
      if (!std::ranges::equal(values, folding.reducer->identities, {}, &Expr::dtype, &Term::type))
        throw ValueError("an expression is malformed");
    }
    for (Expr& value : values) value = value.astype(widen(value.dtype()));
    values = fold(folding, values, reduced);
    for (int k = 0; k < std::ssize(values); ++k) {
      const DType dtype = kStoredDTypes.load(static_cast<proto::DType>(item(stored.dtypes(), k)));
      values[k] = values[k].astype(wide && is_float(dtype) ? DType::kFloat64 : dtype);
    }
    return values;
  });
}

}  // namespace

proto::Formula store_formula(const Tensors& given, const Tensors& outputs) {
  proto::Formula stored;
  std::map<TensorKey, uint32_t> numbers;
  uint32_t count = 0;
  for (const Tensor& tensor : given) numbers[key_of(tensor)] = count++;
  for (const auto& op : operations_behind(outputs)) {
    if (numbers.contains({op.get(), 0})) continue;
    if (op->is_placeholder())
      throw ValueError(
          fmt::format("it reads the placeholder \"{}\", which is not one of its inputs", op->name));
    write_operation(*op, numbers, *stored.add_operations());
    for (const Tensor& output : outputs_of(op)) numbers[key_of(output)] = count++;
  }
  for (const Tensor& output : outputs) stored.add_outputs(numbers.at(key_of(output)));
  return stored;
}

Tensors load_formula(const proto::Formula& stored, Tensors given, bool wide) {
  for (const proto::Formula::Operation& op : stored.operations()) {
    const Tensors made = read_operation(op, given, wide);
    given.insert(given.end(), made.begin(), made.end());
  }
  Tensors outputs;
  for (const uint32_t number : stored.outputs()) outputs.push_back(item(given, number));
  return outputs;
}

Tensors placeholders(const Types& types) {
  Tensors tensors;
  for (const TensorType& type : types)
    tensors.push_back(shardwright::te::placeholder(type.shape, type.dtype,
                                                   fmt::format("input {}", tensors.size())));
  return tensors;
}

internal::Tensors add_stages(const Tensors& outputs,
                             std::map<TensorKey, shardwright::Tensor> known) {
  const shardwright::Tensor beside = known.begin()->second;
  for (const auto& op : operations_behind(outputs)) {
    if (known.contains({op.get(), 0})) continue;
    internal::Tensors inputs;
    std::map<TensorKey, uint32_t> numbers;
    for (const Tensor& input : op->inputs) {
      if (numbers.try_emplace(key_of(input), inputs.size()).second)
        inputs.push_back(known.at(key_of(input)));
    }
    // A node with no input would be a source.
    if (inputs.empty()) inputs.push_back(scalar(beside, false, DType::kBool));
    proto::Formula::Operation stored;
    write_operation(*op, numbers, stored);
    // A reduction is rounded only once it is complete, which may be on other ranks.
    for (int k = 0; k < stored.dtypes_size() && stored.reduced_size() > 0; ++k)
      stored.set_dtypes(k, kStoredDTypes.store(widen(op->terms[op->results[k]].type)));
    const internal::Tensors made =
        apply(TensorAccess::ir(beside), {.op = &builtin_op("Stage"),
                                         .attrs = {{kDefinitionAttr, stored.SerializeAsString()}},
                                         .inputs = values_of(inputs)});
    for (size_t k = 0; k < made.size(); ++k)
      known[{op.get(), k}] = converted(made[k], op->dtypes[k]);
  }
  internal::Tensors results;
  for (const Tensor& output : outputs) results.push_back(known.at(key_of(output)));
  return results;
}

Tensors load_stage(const Attrs& attrs, const Tensors& inputs) {
  proto::Formula::Operation stored;
  stored.ParseFromString(attr<std::string>(attrs, kDefinitionAttr));
  Tensors outputs = read_operation(stored, inputs, false);
  for (const Tensor& input : op_of(outputs[0]).inputs) {
    if (std::ranges::find(inputs, key_of(input), key_of) == inputs.end())
      throw ValueError("an expression is malformed");
  }
  return outputs;
}

void write_stage(Body& body) {
  Types types;
  for (int k = 0; k < body.input_count(); ++k) types.push_back({body.dtype(k), body.shape(k)});
  const Tensors given = placeholders(types);
  const Tensors outputs = load_stage(body.attrs(), given);
  const Operation& op = op_of(outputs[0]);
  const std::map<int, Read> reads = reads_of(op, whole_ranges(op.extents()));
  const internal::Exprs indices = body.indices(op.extents());

  // An index that is used as a number is its position in the whole tensor.
  internal::Exprs made;
  for (Term term : op.terms) {
    if (term.code == Code::kIndex) {
      made.push_back(body.position(indices[term.integer]));
      continue;
    }
    const bool loads = term.code == Code::kLoad;
    const Read* read = loads ? &reads.at(static_cast<int>(made.size())) : nullptr;
    if (loads)
      term.integer =
          std::ranges::find(given, key_of(op.inputs[term.integer]), key_of) - given.begin();
    for (size_t d = 0; d < term.args.size(); ++d) {
      const Term& plain = op.terms[term.args[d]];
      internal::Expr arg = made[term.args[d]];
      const int64_t last = loads ? types[term.integer].shape[d] - 1 : 0;
      if (loads && !contains({0, last}, read->evaluated[d])) {
        arg = binary(Code::kMax, binary(Code::kMin, arg, body.integer(last)), body.integer(0));
      } else if (loads && plain.code == Code::kIndex) {
        arg = indices[plain.integer];
      }
      term.args[d] = arg.id;
    }
    made.push_back(body.add(term));
  }
  TermList values;
  for (const int result : op.results) values.push_back(made[result].id);
  const internal::Exprs at(indices.begin(), indices.begin() + std::ssize(op.shape));
  for (size_t k = 0; k < values.size(); ++k) {
    body.store(at, op.reduce_axes.empty() ? made[op.results[k]] : body.add(op.reduction(k, values)),
               op.dtypes[k]);
  }
}

}  // namespace shardwright::internal::te
