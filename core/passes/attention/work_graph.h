// A graph to which a pass appends nodes while it still reads the old ones. At the end, replaced
// values give way, unused nodes are dropped, and the new nodes move to where they are needed.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/passes/rewriter.h"

namespace shardwright::internal::masks {

using StoredArrays = std::map<std::string, std::shared_ptr<const Array>, std::less<>>;

// Adding a number of this size to a score of that type leaves nothing of the score.
double huge_for(DType dtype);

// Whether the user has said how the node is to be sharded or run. The planner's marks do not count.
bool is_pinned(const Node& node);

class WorkGraph {
 public:
  WorkGraph(std::shared_ptr<Ir> ir, const StoredArrays& arrays);

  const std::shared_ptr<Ir>& ir() const { return ir_; }
  // The reference lasts until a node is added.
  const Node& producer(int value) const { return ir_->producer(value); }
  Shape shape(int value) const { return ir_->type(value).shape; }
  DType dtype(int value) const { return ir_->type(value).dtype; }
  Tensor tensor(int value) const { return TensorAccess::make(ir_, value); }
  int old_nodes() const { return old_nodes_; }

  // The array that a source starts with, or null.
  const Array* array_of(const Node& source) const;

  // A composite's parts, which are added once. `first` is the lowest value that they give.
  struct Parts {
    int first = 0;
    std::vector<int> outputs;
  };
  const Parts& parts_of(int node);

  // Whether a trainable parameter gets a gradient through the value.
  bool is_trained(int value) { return facts_of(value).is_trained; }
  // Whether the value depends on an input that has a batch.
  bool has_samples(int value) { return facts_of(value).has_samples; }
  // The latest stage among the marks of the value's node and its ancestors, or -1.
  int stage_of(int value) { return facts_of(value).stage; }
  // Whether the value is of the size of weights and activations, and so is no additive mask in
  // disguise. Floats that are fed, and all that huge numbers flow into, may be one.
  bool is_moderate(int value);

  void replace(int value, int by) { replacements_[value] = by; }
  bool is_changed() const { return !replacements_.empty(); }

  // Takes the added nodes out again.
  void undo();
  // For each node that `roots`, variables or assignments need, in an order that can run, its
  // number.
  std::vector<int> order(const std::vector<int>& roots) const;
  // Moves those nodes into a new graph. The map also covers the values that were added.
  Rewritten finish(const std::vector<int>& order);

 private:
  struct Facts {
    bool is_trained = false;
    bool has_samples = false;
    int stage = -1;
  };

  const Facts& facts_of(int value);
  bool makes_moderate(const Node& node) const;
  int resolved(int value) const;

  std::shared_ptr<Ir> ir_;
  const StoredArrays& arrays_;
  int old_nodes_;
  int old_values_;
  std::map<int, Parts> parts_;
  std::map<int, int> replacements_;
  std::vector<Facts> facts_;
  std::map<int, bool> moderate_;
};

}  // namespace shardwright::internal::masks
