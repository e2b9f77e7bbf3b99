// What tensor expressions are made of. An expression is a graph of nodes until `compute` turns it
// into terms, on which all later work is done.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/expr/compute.h"
#include "core/expr/te/tensor.h"

namespace shardwright::internal::te {

using shardwright::te::Axes;
using shardwright::te::Axis;
using shardwright::te::Boundary;
using shardwright::te::Combine;
using shardwright::te::Expr;
using shardwright::te::Exprs;
using shardwright::te::Tensor;
using shardwright::te::Tensors;

struct Variable {
  std::string name;
  Range range;
  bool reduces = false;
  mutable std::atomic<int64_t> inferred = 0;
};

// How a tuple is folded. Without a reducer, each part is folded by itself.
struct Folding {
  Combiner combiner = Combiner::kSum;
  const Reducer* reducer = nullptr;
};

struct Reduction {
  Folding folding;
  Exprs values;
  Axes axes;
};

struct Node {
  // Its arguments are in `args`. Its type may be a 16-bit float, which is computed in float32.
  Term term;
  Exprs args;
  bool is_number = false;                    // A constant that takes the type of what it meets.
  std::shared_ptr<const Variable> variable;  // Of kIndex.
  std::optional<Tensor> tensor;              // Of kLoad.
  std::shared_ptr<const Reduction> reduction;
  int depth = 1;
};

// A placeholder, which has no results, or a compute. Output k is `results[k]`, folded over the
// reduced indices. Subscripts are as the user wrote them, so whoever reads memory by one that may
// be out of bounds clamps it.
struct Operation {
  std::string name;
  Shape shape;
  std::vector<DType> dtypes;
  Axes axes;
  Axes reduce_axes;
  Tensors inputs;
  std::vector<Term> terms;  // With no reduction. Indices number the axes, then the reduced ones.
  TermList results;
  Folding folding;
  int depth = 1;

  bool is_placeholder() const { return results.empty(); }
  // The extents of all its indices.
  Shape extents() const;
  // The reduction that gives output `part`, from the terms `values`.
  Term reduction(size_t part, const TermList& values) const;
};

struct Access {
  static const Node& node(const Expr& expr) { return *expr.node_; }
  static Expr make(Node node);
  static Axis axis(std::string name, Range range, bool reduces);
  static const std::shared_ptr<const Operation>& op(const Tensor& tensor) { return tensor.op_; }
  static size_t output(const Tensor& tensor) { return tensor.output_; }
  static Boundary boundary(const Tensor& tensor) { return tensor.boundary_; }
  static Tensor tensor(std::shared_ptr<const Operation> op, size_t output) {
    return {std::move(op), output};
  }
};

inline const Operation& op_of(const Tensor& tensor) { return *Access::op(tensor); }
inline const Variable& variable_of(const Axis& axis) { return *Access::node(axis).variable; }

// Names a tensor, whatever its boundary.
using TensorKey = std::pair<const Operation*, size_t>;
inline TensorKey key_of(const Tensor& tensor) { return {&op_of(tensor), Access::output(tensor)}; }

Tensors outputs_of(const std::shared_ptr<const Operation>& op);
// The operations that these tensors need, each after those that it reads.
std::vector<std::shared_ptr<const Operation>> operations_behind(const Tensors& tensors);

// The node of that code, once its arguments have one type. Constants are folded.
Expr operate(Code code, Exprs args);
Expr constant(const Term& term);
// An element with no test of its subscripts.
Expr load(const Tensor& tensor, const Exprs& subscripts);
Exprs fold(const Folding& folding, const Exprs& values, const Axes& axes);
Exprs combine(const Folding& folding, const Exprs& a, const Exprs& b);
Exprs identities_of(const Folding& folding, const Exprs& values);

// Like `compute_all`, over axes that exist.
Tensors define(const std::string& name, const Axes& axes, Exprs elements);

// Turns expressions into terms. `leaf` makes those of indices, loads and reductions.
class Flattener {
 public:
  using Leaf = std::function<int(const Expr&, Flattener&)>;

  explicit Flattener(Leaf leaf) : leaf_(std::move(leaf)) {}

  int term_of(const Expr& expr);
  int add(const Term& term);
  int cast(int term, DType type);
  const std::vector<Term>& terms() const { return terms_; }

 private:
  Leaf leaf_;
  std::vector<Term> terms_;
  std::map<const Node*, std::pair<Expr, int>> seen_;
  std::map<std::tuple<Code, DType, TermList, int64_t, uint64_t>, int> numbers_;
};

// Turns terms back into expressions. The terms may have come from a file.
class Expander {
 public:
  // `leaf` gives what an index or an argument stands for. With `wide`, every float is a float64.
  Expander(const std::vector<Term>& terms, Tensors inputs, std::function<Expr(int64_t)> leaf,
           bool wide = false)
      : terms_(terms), inputs_(std::move(inputs)), leaf_(std::move(leaf)), wide_(wide) {}

  Expr operator()(int term);
  Exprs operator()(const TermList& terms);

 private:
  Expr expand(int term);

  const std::vector<Term>& terms_;
  Tensors inputs_;
  std::function<Expr(int64_t)> leaf_;
  bool wide_;
  int depth_ = 0;
  std::map<int, Expr> made_;
};

// What an operation folds, or else gives, at these values of all its indices.
Exprs values_at(const Operation& op, const Exprs& indices);

}  // namespace shardwright::internal::te
