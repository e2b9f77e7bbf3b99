#include "core/op/op.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_map>

#include "core/base/memo.h"
#include "core/base/random.h"
#include "core/expr/body.h"
#include "core/graph/marks.h"
#include "core/op/catalog.h"
#include "core/op/rule.h"
#include "core/ops/custom.h"

namespace shardwright::internal {
namespace {

void check_call(const Op& op, Node& node) {
  const std::vector<std::string>& names = op.input_names;
  const bool variadic = !names.empty() && names.back().ends_with("...");
  const auto least = std::count_if(names.begin(), names.end(),
                                   [](const std::string& name) { return !name.ends_with('?'); });
  if (std::ssize(node.inputs) < least || (!variadic && node.inputs.size() > names.size())) {
    throw TypeError(fmt::format("it takes the inputs ({}), but got {}", fmt::join(names, ", "),
                                node.inputs.size()));
  }
  node.attrs.insert(op.defaults.begin(), op.defaults.end());
}

struct Inferred {
  Types types;
  std::shared_ptr<const Compute> body;
};

Inferred infer_anew(const Node& node, const Types& inputs) {
  const Op& op = *node.op;
  if (op.types_fn) return {op.types_fn(inputs, node.attrs)};
  if (op.composite_fn) {
    const Decomposed decomposed = decompose_alone(op, inputs, node.attrs);
    return {decomposed.ir->types(decomposed.outputs)};
  }
  Body body(inputs, node.attrs, node.origin.key);
  op.body_fn(body);
  return {body.outputs(), std::make_shared<const Compute>(body.compute())};
}

// Floats are hashed by their bits, since -0.0 equals 0.0 but may give another body.
Hash hash_of(const Node& node, const Types& inputs) {
  Hash hash;
  hash.add(reinterpret_cast<uintptr_t>(node.op));
  for (const TensorType& type : inputs) {
    hash.add(static_cast<uint64_t>(type.dtype));
    hash.add(std::span(type.shape));
  }
  for (const auto& [name, value] : node.attrs) {
    std::visit(
        [&]<typename T>(const T& held) {
          if constexpr (std::is_same_v<T, Shape>) {
            hash.add(std::span(held));
          } else if constexpr (std::is_same_v<T, double>) {
            hash.add(std::bit_cast<uint64_t>(held));
          } else if constexpr (!std::is_same_v<T, std::vector<double>>) {
            hash.add(std::hash<T>()(held));
          }
        },
        value);
  }
  return hash;
}

// Infers a node's types and body. Equal nodes share one body, so passes can compare addresses.
Types infer(const Ir& ir, Node& node) {
  thread_local Memo<std::tuple<const Op*, Types, Attrs>, Inferred> memo;
  check_call(*node.op, node);
  const Types inputs = ir.types(node.inputs);
  if (node.op->complete_fn) node.op->complete_fn(inputs, node.attrs);
  const Hash hash = hash_of(node, inputs);
  const auto key = std::tie(node.op, inputs, node.attrs);
  const Inferred* known = memo.find(hash, key);
  Inferred result = known != nullptr ? *known : infer_anew(node, inputs);
  const auto reads_key = [](const Term& term) { return term.code == Code::kKey; };
  if (known == nullptr && !node.op->is(kSource) &&
      !(result.body &&
        std::any_of(result.body->terms.begin(), result.body->terms.end(), reads_key))) {
    memo.keep(hash, key, result);
  }
  node.body = std::move(result.body);
  return std::move(result.types);
}

// As `infer`, for a user's node. Errors begin with the node's name and line.
Types infer_checked(const Ir& ir, Node& node) {
  try {
    Types types = infer(ir, node);
    // A slice may be empty, and so may what is computed from it. Constants may not, nor inputs that
    // are read.
    const bool needs_elements = node.inputs.empty() && !node.attrs.contains("fixed");
    for (const TensorType& type : types) check_shape(type.shape, needs_elements ? 1 : 0);
    return types;
  } catch (const ValueError& error) {
    throw ValueError(describe(origin_of(node)) + ": " + error.what());
  } catch (const TypeError& error) {
    throw TypeError(describe(origin_of(node)) + ": " + error.what());
  }
}

void check_assigned(const Ir& ir, const Node& node) {
  for (int slot : node.op->assigned) {
    const Node& target = ir.producer(node.inputs[slot]);
    if (is_variable(target)) continue;
    throw TypeError(fmt::format(
        "{}: it writes its input `{}`, which must be a parameter or a buffer, not {} \"{}\". Pass "
        "the tensor that the graph's parameter() or buffer() gave.",
        describe(origin_of(node)), node.op->input_names[slot], target.op->name, name_of(target)));
  }
}

Origin new_origin(const Ir& ir, const Node& node, Location location) {
  Origin origin{.op = shown_name(*node.op, node.attrs), .location = location, .user_op = node.op};
  if (node.op->is(kSource)) {
    // The key depends on the name alone, so that adding a node to a model leaves its first weights
    // as they were.
    origin.name = attr<std::string>(node.attrs, "name");
    origin.key = random_key(ir.seed, origin.name);
  } else {
    origin.name = fmt::format("{}{}_{}", ir.scope, origin.op, ir.nodes.size());
    origin.key = random_key(ir.seed, fmt::format("${}", ir.nodes.size()));
  }
  return origin;
}

}  // namespace

Op& Op::inputs(std::vector<std::string> names) {
  input_names = std::move(names);
  return *this;
}

Op& Op::attr(const std::string& attr_name, Attr default_value) {
  defaults[attr_name] = std::move(default_value);
  return *this;
}

Op& Op::completes(std::function<void(const Types&, Attrs&)> function) {
  complete_fn = std::move(function);
  return *this;
}

Op& Op::traits(uint32_t bits) {
  trait_bits |= bits;
  return *this;
}

Op& Op::source(SourceKind kind) {
  source_kind = kind;
  return *this;
}

Op& Op::moves(Movement how) {
  movement = how;
  return *this;
}

Op& Op::computes(Arithmetic what) {
  arithmetic = what;
  return *this;
}

Op& Op::indexes(IndexedAccess how) {
  indexed_access = how;
  return *this;
}

Op& Op::batches(Batching how) {
  batching = how;
  return *this;
}

Op& Op::linear_layer(WeightLayout (*function)(const Attrs&)) {
  weight_layout_fn = function;
  return *this;
}

Op& Op::factorises(bool (*function)(const Attrs&)) {
  factorises_fn = function;
  return *this;
}

Op& Op::fuses_as(std::string op_name) {
  fused_op = std::move(op_name);
  return *this;
}

Op& Op::calls(std::string call_name) {
  library_call = std::move(call_name);
  return *this;
}

Op& Op::evaluates_to(int slot) {
  evaluation_slot = slot;
  return *this;
}

Op& Op::body(std::function<void(Body&)> function) {
  body_fn = std::move(function);
  return *this;
}

Op& Op::composite(std::function<Tensors(const Tensors&, const Attrs&)> function) {
  composite_fn = std::move(function);
  return *this;
}

Op& Op::composite(std::function<Tensor(const Tensors&, const Attrs&)> function) {
  return composite([function = std::move(function)](const Tensors& x, const Attrs& attrs) {
    return Tensors{function(x, attrs)};
  });
}

Op& Op::rule(std::function<Rule(const Types&, const Types&)> function) {
  rule_fn = std::move(function);
  return *this;
}

Op& Op::stated(std::function<Types(const Types&, const Attrs&)> types,
               std::function<Rule(const Types&, const Types&)> rule) {
  types_fn = std::move(types);
  rule_fn = std::move(rule);
  return *this;
}

Op& Op::gradient(std::function<Tensors(const Backward&)> function) {
  gradient_fn = std::move(function);
  return *this;
}

Op& Op::gradient(std::function<Tensor(const Backward&)> function) {
  return gradient(
      [function = std::move(function)](const Backward& b) { return Tensors{function(b)}; });
}

Op& Op::takes_ids(std::function<Ids(const Types&, const Attrs&)> function) {
  ids_fn = std::move(function);
  return *this;
}

Op& Op::saves(int count) {
  saved = count;
  return *this;
}

Op& Op::linear_in(std::vector<int> group) {
  linear_groups.push_back(std::move(group));
  return *this;
}

Op& Op::overwrites(std::vector<int> slots) {
  overwritten = std::move(slots);
  return *this;
}

Op& Op::assigns(std::vector<int> slots) {
  assigned = std::move(slots);
  return *this;
}

Op& Op::eliminates(std::function<int(const Types&, const Attrs&)> function) {
  eliminate_fn = std::move(function);
  return *this;
}

Op& Op::doc(std::string text) {
  doc_text = std::move(text);
  return *this;
}

Op& Op::settings(std::string parameters) {
  settings_text = std::move(parameters);
  for (const Parameter& setting : parse_parameters(settings_text)) {
    if (!setting.fallback) continue;
    if (const std::optional<Attr> value = as_attr(setting.kind, *setting.fallback)) {
      defaults[setting.target] = *value;
    } else if (setting.kind == Kind::kInts) {
      defaults[setting.target] = Shape();
    }
  }
  return *this;
}

Op& Op::function(std::string names, std::string parameters) {
  function_texts.emplace_back(std::move(names), std::move(parameters));
  return *this;
}

WeightLayout weight_layout_of(const Node& node) {
  const auto layout_fn = node.op->weight_layout_fn;
  return layout_fn == nullptr ? WeightLayout::kNone : layout_fn(node.attrs);
}

bool needs_invertible(const Node& node) {
  return node.op->factorises_fn != nullptr && node.op->factorises_fn(node.attrs);
}

const Op& builtin_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const Op*> map;
    for (const Op& op : builtin_ops()) map[op.name] = &op;
    return map;
  }();
  const auto found = by_name.find(name);
  if (found == by_name.end()) throw ValueError(fmt::format("there is no op \"{}\"", name));
  return *found->second;
}

const std::string& shown_name(const Op& op, const Attrs& attrs) {
  return attrs.contains(kNameAttr) ? attr<std::string>(attrs, kNameAttr) : op.name;
}

Tensors apply(const std::shared_ptr<Ir>& ir, Node node, Location location) {
  if (ir->origin) {
    node.origin = *ir->origin;
    Types types = infer(*ir, node);
    return tensors_of(ir, ir->append(std::move(node), std::move(types)));
  }
  node.origin = new_origin(*ir, node, location);
  Types types = infer_checked(*ir, node);
  check_assigned(*ir, node);
  return tensors_of(ir, ir->append(std::move(node), std::move(types)));
}

Tensor apply(std::string_view op, const Tensors& inputs, Attrs attrs) {
  return apply(TensorAccess::ir(inputs.at(0)),
               {.op = &builtin_op(op), .attrs = std::move(attrs), .inputs = values_of(inputs)})[0];
}

std::shared_ptr<Ir> apply_alone(Node node, const Types& inputs, const Origin& origin) {
  auto ir = std::make_shared<Ir>();
  node.inputs.clear();
  for (const TensorType& type : inputs) {
    node.inputs.push_back(ir->append({.op = &builtin_op("Input")}, {type})[0]);
  }
  node.origin = origin;
  Types types = infer_checked(*ir, node);
  ir->append(std::move(node), std::move(types));
  return ir;
}

int eliminated_input(const Ir& ir, const Node& node) {
  if (!node.op->eliminate_fn || node.outputs.size() - node.op->saved != 1) return -1;
  const int slot = node.op->eliminate_fn(ir.types(node.inputs), node.attrs);
  return slot >= 0 && ir.type(node.inputs[slot]) == ir.type(node.outputs[0]) ? slot : -1;
}

Decomposed decompose_alone(const Op& op, const Types& inputs, const Attrs& attrs) {
  auto ir = std::make_shared<Ir>();
  ir->origin = Origin();
  Tensors tensors;
  for (const TensorType& type : inputs) {
    tensors.push_back(TensorAccess::make(ir, ir->append({.op = &builtin_op("Input")}, {type})[0]));
  }
  return {ir, values_of(op.composite_fn(tensors, attrs))};
}

Tensor step_of(const std::shared_ptr<Ir>& ir) {
  const auto found = ir->sources.find(kStepInput);
  if (found != ir->sources.end()) return TensorAccess::make(ir, found->second);
  const std::string name(kStepInput);
  Node node{.op = &builtin_op("Input"),
            .attrs = {{"name", name},
                      {"shape", Shape()},
                      {"dtype", DType::kInt64},
                      {"batch_dim", int64_t{-1}}},
            .origin = {.name = name, .op = "Input", .stage = 0}};
  return TensorAccess::make(ir, ir->append(std::move(node), {{DType::kInt64, {}}})[0]);
}

Tensors tensors_of(const std::shared_ptr<Ir>& ir, const std::vector<int>& values) {
  Tensors tensors;
  tensors.reserve(values.size());
  for (int value : values) tensors.push_back(TensorAccess::make(ir, value));
  return tensors;
}

std::vector<int> values_of(const Tensors& tensors) {
  std::vector<int> values;
  values.reserve(tensors.size());
  for (const Tensor& tensor : tensors) values.push_back(TensorAccess::value(tensor));
  return values;
}

const std::shared_ptr<Ir>& TensorAccess::ir(const Tensor& tensor) {
  if (!tensor) throw ValueError("this tensor is empty: it was not made by a graph");
  return tensor.ir_;
}

}  // namespace shardwright::internal
