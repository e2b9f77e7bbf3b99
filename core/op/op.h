// The one declaration of an op, from which its shape, sharding rule and kernels derive.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/ir.h"
#include "core/graph/tensor.h"
#include "core/op/traits.h"

namespace shardwright::internal {

class Body;
struct Rule;

using Tensors = std::vector<Tensor>;
using Types = std::vector<TensorType>;

// What an op's gradient is written from.
struct Backward {
  Tensors inputs;
  Tensors outputs;
  Tensors grads;  // One for each output that the user sees.
  Attrs attrs;
  // The type in which each input's gradient is summed; it may be wider than the input's own.
  std::vector<DType> grad_types;
  std::vector<bool> needed;  // Whether each input's gradient is.

  const Tensor& x() const { return inputs[0]; }
  const Tensor& y() const { return outputs[0]; }
  const Tensor& dy() const { return grads[0]; }
};

// The values that the elements of one input may have, which are checked where they are fed.
struct Ids {
  int input = 0;
  int64_t lowest = 0;
  int64_t count = 0;                              // They are below this.
  std::optional<int64_t> ignored = std::nullopt;  // One more that they may have.
};

// An op is defined in one of three ways: by a body, which is a tensor expression; as a composition
// of other ops; or by stating its types and its sharding rule, for an op that a library runs. An op
// that has both stated types and a composition stays one node until its expansion is chosen, and
// the composition is then its pure expansion.
struct Op {
  explicit Op(std::string name) : name(std::move(name)) {}

  // The names of its inputs. A last name that ends in "..." stands for one or more, and the last
  // ones may be left out if they end in "?".
  Op& inputs(std::vector<std::string> names);
  Op& attr(const std::string& attr_name, Attr default_value);
  // Fills in the attributes whose defaults depend on the inputs.
  Op& completes(std::function<void(const Types&, Attrs&)> function);

  Op& body(std::function<void(Body&)> function);
  Op& composite(std::function<Tensors(const Tensors&, const Attrs&)> function);
  Op& composite(std::function<Tensor(const Tensors&, const Attrs&)> function);
  // For a composition whose parts do not show which dimensions go together.
  Op& rule(std::function<Rule(const Types&, const Types&)> function);
  Op& stated(std::function<Types(const Types&, const Attrs&)> types,
             std::function<Rule(const Types&, const Types&)> rule);
  // One tensor for each input, or an empty one where there is no gradient. A composition that has
  // none is differentiated through its parts.
  Op& gradient(std::function<Tensors(const Backward&)> function);
  // The same for an op in which only the first input has a gradient.
  Op& gradient(std::function<Tensor(const Backward&)> function);
  Op& takes_ids(std::function<Ids(const Types&, const Attrs&)> function);
  // The last `count` outputs are saved for the backward pass, and hidden from the user.
  Op& saves(int count);
  // The op is linear in these inputs taken together; none means all.
  Op& linear_in(std::vector<int> group = {});
  // Output k is written over input `slots[k]`.
  Op& overwrites(std::vector<int> slots);
  // Its last outputs are the new values of these inputs, each a parameter or a buffer. An op that
  // has the attribute "training" sees it false where there is no training.
  Op& assigns(std::vector<int> slots);

  // `function` gives the input that a node's result equals, or -1 if there is none.
  Op& eliminates(std::function<int(const Types&, const Attrs&)> function);
  // Outside training, the result is input `slot`, if the node has that input.
  Op& evaluates_to(int slot);

  // What passes may ask about the op. core/op/traits.h explains the values.
  Op& traits(uint32_t bits);  // These add to the traits that it already has.
  Op& source(SourceKind kind);
  Op& moves(Movement how);
  Op& computes(Arithmetic what);
  Op& indexes(IndexedAccess how);
  Op& batches(Batching how);
  // The op is a linear layer, to which LoRA can add an adapter.
  Op& linear_layer(WeightLayout (*function)(const Attrs&));
  // `function` says whether a node fails unless its first input holds invertible matrices.
  Op& factorises(bool (*function)(const Attrs&));
  // The op that models use in its place when they have no mask and no dropout.
  Op& fuses_as(std::string op_name);
  // The library call that runs the op.
  Op& calls(std::string call_name);

  // How users spell the op; core/op/catalog.h has the grammar. An op with no `doc` is the planner's
  // own. Any other is a class, whose constructor takes `settings`. With no `parameters`, a function
  // takes the inputs and then the settings.
  Op& doc(std::string text);
  Op& settings(std::string parameters);
  Op& function(std::string names, std::string parameters = "");

  bool is(Trait trait) const { return (trait_bits & trait) != 0; }
  bool is(SourceKind kind) const { return source_kind == kind; }
  bool is(Movement how) const { return movement == how; }
  bool is(Arithmetic what) const { return arithmetic == what; }
  bool is(IndexedAccess how) const { return indexed_access == how; }
  bool is(Batching how) const { return batching == how; }
  // Whether the op only moves, repeats or pads elements, as slices, joins and reshapes do.
  bool moves_elements() const { return movement != Movement::kNone; }
  bool decomposes() const { return composite_fn && !types_fn; }

  std::string name;  // For users and stored files. Passes ask `is` instead.
  std::vector<std::string> input_names;
  Attrs defaults;
  std::function<void(const Types&, Attrs&)> complete_fn;
  uint32_t trait_bits = 0;
  SourceKind source_kind = SourceKind::kNone;
  Movement movement = Movement::kNone;
  Arithmetic arithmetic = Arithmetic::kNone;
  IndexedAccess indexed_access = IndexedAccess::kNone;
  Batching batching = Batching::kByParts;
  WeightLayout (*weight_layout_fn)(const Attrs&) = nullptr;
  bool (*factorises_fn)(const Attrs&) = nullptr;
  std::string fused_op;      // Empty if it has none.
  std::string library_call;  // Empty if it has none.
  int evaluation_slot = -1;
  std::function<void(Body&)> body_fn;
  std::function<Tensors(const Tensors&, const Attrs&)> composite_fn;
  std::function<Types(const Types&, const Attrs&)> types_fn;
  std::function<Rule(const Types&, const Types&)> rule_fn;
  std::function<Rule(const Types&, const Attrs&)> node_rule_fn;  // From inputs and attributes.
  std::function<Tensors(const Backward&)> gradient_fn;
  int saved = 0;
  std::vector<std::vector<int>> linear_groups;
  std::vector<int> overwritten;
  std::vector<int> assigned;
  std::function<int(const Types&, const Attrs&)> eliminate_fn;
  std::function<Ids(const Types&, const Attrs&)> ids_fn;
  std::string_view family;  // Its heading in the reference.
  std::string doc_text;
  std::string settings_text;
  std::vector<std::pair<std::string, std::string>> function_texts;
};

inline bool is_input(const Node& node) { return node.op->is(SourceKind::kInput); }
inline bool is_parameter(const Node& node) { return node.op->is(SourceKind::kParameter); }
inline bool is_trainable(const Node& node) {
  return is_parameter(node) && attr<bool>(node.attrs, "trainable");
}

// Whether the node is, or was made from, a user's node whose op has `trait`. The parts of a
// composite and the nodes of its gradient count.
inline bool comes_from(const Node& node, Trait trait) {
  return node.origin.user_op != nullptr && node.origin.user_op->is(trait);
}

WeightLayout weight_layout_of(const Node& node);
// Whether running the node on a singular matrix is an error.
bool needs_invertible(const Node& node);

// Every op of the library, and one of them by name. An unknown name is a ValueError.
const std::vector<Op>& builtin_ops();
const Op& builtin_op(std::string_view name);

// The op's name, or that which a user gave to an op of their own.
const std::string& shown_name(const Op& op, const Attrs& attrs);

// Adds a node to `ir` and returns all its outputs. `node` needs only its op, attributes and inputs.
// Inputs that the op does not accept are a ValueError or a TypeError.
Tensors apply(const std::shared_ptr<Ir>& ir, Node node, Location location = Location("", 0));

// Adds a built-in op to the graph of its inputs, and returns its first output.
Tensor apply(std::string_view op, const Tensors& inputs, Attrs attrs = {});

// `node` applied to fresh inputs, as the last node of a graph of its own. Errors name `origin`.
std::shared_ptr<Ir> apply_alone(Node node, const Types& inputs, const Origin& origin);

// The input that a node's result equals, according to `Op::eliminates`, or -1.
int eliminated_input(const Ir& ir, const Node& node);

// A composite applied to fresh inputs, which are the first values of a graph of its own.
struct Decomposed {
  std::shared_ptr<Ir> ir;
  std::vector<int> outputs;
};
Decomposed decompose_alone(const Op& op, const Types& inputs, const Attrs& attrs);

// The int64 scalar that counts steps from 1. The runtime feeds it.
constexpr std::string_view kStepInput = "$step";
Tensor step_of(const std::shared_ptr<Ir>& ir);

Tensors tensors_of(const std::shared_ptr<Ir>& ir, const std::vector<int>& values);
std::vector<int> values_of(const Tensors& tensors);

// Gives passes the graph and the value behind a Tensor, which users do not see.
struct TensorAccess {
  static Tensor make(std::shared_ptr<Ir> ir, int value) { return {std::move(ir), value}; }
  static const std::shared_ptr<Ir>& ir(const Tensor& tensor);
  static int value(const Tensor& tensor) { return tensor.value_; }
};

}  // namespace shardwright::internal
