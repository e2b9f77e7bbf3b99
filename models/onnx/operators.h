// The expansion of each supported operator into our ops, and what an expansion is written with.
#pragma once

#include <functional>
#include <set>

#include "core/ops/families.h"
#include "models/onnx/constants.h"
#include "models/onnx/schemas.h"

namespace shardwright::internal::onnx {

// One node while it is expanded. An attribute that is given must be read, or the node is refused.
class Use {
 public:
  using Runner = std::function<Tensors(const Subgraph&, const Tensors&)>;

  Use(Graph graph, const Schema& schema, int64_t opset, Tensors inputs, Attributes attributes,
      std::vector<bool> wanted, Constants& constants, Runner run)
      : graph(std::move(graph)),
        opset(opset),
        inputs(std::move(inputs)),
        wanted(std::move(wanted)),
        run(std::move(run)),
        schema_(schema),
        attributes_(std::move(attributes)),
        constants_(constants) {}

  bool has(size_t slot) const { return slot < inputs.size() && inputs[slot]; }
  const Tensor& operator[](size_t slot) const;
  // The input, or the number that it is if `other` can give the result its shape.
  Operand beside(size_t slot, const Tensor& other) const;
  bool wants(size_t output) const { return output < wanted.size() && wanted[output]; }

  // Whether the attribute is given or has a default.
  bool has(const std::string& name) const;
  template <typename T>
  T get(const std::string& name) {
    return std::get<T>(attribute(name));
  }
  template <typename T>
  T get(const std::string& name, T fallback) {
    return has(name) ? get<T>(name) : fallback;
  }
  int64_t integer(const std::string& name) { return get<int64_t>(name); }
  double real(const std::string& name) { return get<double>(name); }
  bool flag(const std::string& name) { return get<int64_t>(name, 0) != 0; }
  // A string attribute, which must be one of `choices`.
  std::string choice(const std::string& name, const std::vector<std::string_view>& choices);
  // Attribute `name`, counted from the front of `ndim` dimensions.
  int64_t axis(size_t ndim, const std::string& name = "axis") {
    return checked_axis(integer(name), ndim);
  }
  const Array& array(const std::string& name);
  // For an attribute that cannot change the result.
  void ignore(const std::string& name) { read_.insert(name); }

  // The value of an input that decides a shape.
  Array known(size_t slot) const;
  Shape integers(size_t slot) const { return known(slot).values_as<int64_t>(); }
  Array number(size_t slot) const;
  int64_t integer(size_t slot) const { return number(slot).values_as<int64_t>()[0]; }
  // What older opsets give as an attribute and newer ones as an input, or nothing.
  Shape integers(const std::string& name, size_t slot);
  // The value of a tensor that decides which nodes run.
  int64_t decided(const Tensor& tensor, std::string_view what) const;

  void check_all_read() const;

  Graph graph;
  int64_t opset;
  Tensors inputs;
  std::vector<bool> wanted;
  Runner run;  // Expands a graph that is an attribute.
  bool is_from_pytorch = false;
  std::optional<int64_t> padding_row;  // Of a Gather's table. It gets no gradient.

 private:
  const Attribute& attribute(const std::string& name);

  const Schema& schema_;
  Attributes attributes_;
  Constants& constants_;
  std::set<std::string> read_;
};

struct Operator {
  std::function<Tensors(Use&)> expand;
  int64_t since = 1;  // Older definitions are not supported.
};

// `add("Name", expansion)` declares an operator. An expansion gives a tensor or several.
struct Operators {
  template <typename Expand>
  void operator()(const std::string& name, Expand expand, int64_t since = 1) {
    all[name] = {[expand](Use& n) { return Tensors{expand(n)}; }, since};
  }

  std::map<std::string, Operator> all;
};

const std::map<std::string, Operator>& all_operators();
// Why the opset's operator of that name is not supported, or nothing.
std::string why_unsupported(const std::string& op, int64_t opset);

// Checks and expands a node. The main one of the nodes that it adds has its name, and the others
// begin with that. Any failure is a ValueError that names it.
Tensors expand(const Graph& graph, const Operation& operation, int64_t opset, const Tensors& inputs,
               Constants& constants, const Use::Runner& run, Location at);

// Throws a ValueError with this text unless the condition holds.
void require(bool condition, std::string_view otherwise);
// Element `index` along `axis`, without that dimension.
Tensor slice_at(const Tensor& x, int64_t axis, int64_t index);
// All the dimensions from `first` on.
Axes axes_from(int64_t first, const Tensor& x);
// What Conv does with x and w in place of its first two inputs.
Tensor convolved(Use& n, Tensors inputs);
// The floats that are quantised for arithmetic on integers, through which no gradient comes back.
std::vector<int> quantised_for_good(const Ir& ir);

}  // namespace shardwright::internal::onnx
