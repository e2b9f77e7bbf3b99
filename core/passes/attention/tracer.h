// Turns values of a graph into formulas, and formulas back into values.
//
// An op's body already says how one element of its result follows from elements of its inputs. So
// the tracer needs no rule for each op: it evaluates bodies symbolically, from a value back towards
// the graph's inputs, and stops with a load at whatever it cannot follow.
#pragma once

#include "core/passes/attention/formulas.h"
#include "core/passes/attention/work_graph.h"

namespace shardwright::internal::masks {

class Tracer {
 public:
  // It looks into the nodes that `enters` accepts, or with none, into all that it can.
  using Filter = bool (*)(const Ir&, const Node&);
  Tracer(WorkGraph& graph, const Extents& extents, Filter enters = nullptr)
      : graph_(graph), formulas_(extents), enters_(enters) {}

  WorkGraph& graph() const { return graph_; }
  Formulas& formulas() { return formulas_; }
  const Extents& extents() const { return formulas_.extents(); }

  // It gives -1 only for a view that is not a block.
  int trace(const Strided& view) { return trace(view, 0); }

  // The formula's values as a tensor that broadcasts to [batch, heads, queries, keys], with a size
  // of 1 wherever it can. It is made once, so all the layers of a model share it.
  Tensor tensor_of(int id);
  // Whether a bool formula holds for some key, as [batch, heads, queries, 1] or less.
  Tensor any_key(int id);

 private:
  class BodyWalk;

  int trace(const Strided& view, int depth);
  int look_into(const Strided& view, int depth);
  Tensor build(const Formula& formula);
  Tensor counter_tensor(const Affine& affine);

  WorkGraph& graph_;
  Formulas formulas_;
  Filter enters_;
  std::map<Strided, int> traced_;
  // A trained formula is read from the graph where possible, so that it keeps its ops' gradients.
  std::map<int, Strided> witnesses_;
  std::map<int, Tensor> tensors_;
  std::map<int, Tensor> any_keys_;
};

}  // namespace shardwright::internal::masks
