// The one declaration of an op, from which its shape, sharding rule and kernels derive.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/ir.h"
#include "core/graph/tensor.h"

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

enum Trait : uint16_t {
  kSource = 1 << 0,        // An input, a variable or a constant, named by attribute "name".
  kFree = 1 << 1,          // A view or a constant: repeated where it is needed, never stored.
  kMatrix = 1 << 2,        // Takes and gives bfloat16 under mixed precision.
  kWide = 1 << 3,          // Its result stays float32 under mixed precision.
  kContraction = 1 << 4,   // In the forward pass, a partial result is reduced at once.
  kRandom = 1 << 5,        // Depends on its node's key.
  kTrainingOnly = 1 << 6,  // Passes its first input through when there is no training.
  kLookup = 1 << 7,        // Reads or writes a table by ids, so its cuts are single blocks.
  kList = 1 << 8,          // Its outputs are a list, even when there is just one.
  kDetached = 1 << 9,      // No gradient flows through it.
};

// An op has a body, or is a composition of other ops, or states its types and rule. One that does
// the last two stays whole until its expansion is chosen, and its composition is the pure one.
struct Op {
  explicit Op(std::string name) : name(std::move(name)) {}

  // The names of its inputs. A last name that ends in "..." stands for one or more, and the last
  // ones may be left out if they end in "?".
  Op& inputs(std::vector<std::string> names);
  Op& attr(const std::string& attr_name, Attr default_value);
  // Fills in the attributes whose defaults depend on the inputs.
  Op& completes(std::function<void(const Types&, Attrs&)> function);
  Op& traits(int bits);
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
  // That of the first input alone.
  Op& gradient(std::function<Tensor(const Backward&)> function);
  Op& takes_ids(std::function<Ids(const Types&, const Attrs&)> function);
  // The last `count` outputs are kept for the gradient and hidden from the user.
  Op& saves(int count);
  // The op is linear in these inputs taken together; none means all.
  Op& linear_in(std::vector<int> group = {});
  // Output k is written over input `slots[k]`.
  Op& overwrites(std::vector<int> slots);
  // Its last outputs are the new values of these inputs, each a parameter or a buffer. An op that
  // has the attribute "training" sees it false where there is no training.
  Op& assigns(std::vector<int> slots);

  // When its result is just one of its inputs: says which, or -1.
  Op& eliminates(std::function<int(const Types&, const Attrs&)> function);

  // How users spell the op; core/op/catalog.h has the grammar. An op with no `doc` is the planner's
  // own. Any other is a class, whose constructor takes `settings`. With no `parameters`, a function
  // takes the inputs and then the settings.
  Op& doc(std::string text);
  Op& settings(std::string parameters);
  Op& function(std::string names, std::string parameters = "");

  bool is(Trait trait) const { return (trait_bits & trait) != 0; }
  bool decomposes() const { return composite_fn && !types_fn; }

  std::string name;
  std::vector<std::string> input_names;
  Attrs defaults;
  std::function<void(const Types&, Attrs&)> complete_fn;
  int trait_bits = 0;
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

// The input that the op says a node's result just is, or -1.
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

// The passes' door into a tensor.
struct TensorAccess {
  static Tensor make(std::shared_ptr<Ir> ir, int value) { return {std::move(ir), value}; }
  static const std::shared_ptr<Ir>& ir(const Tensor& tensor);
  static int value(const Tensor& tensor) { return tensor.value_; }
};

}  // namespace shardwright::internal
