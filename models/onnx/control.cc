// Branches and loops, which are decided and written out when importing.
#include <algorithm>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

using GraphPointer = std::shared_ptr<const Subgraph>;

Tensors branch(Use& n) {
  const auto if_true = n.get<GraphPointer>("then_branch");
  const auto if_false = n.get<GraphPointer>("else_branch");
  return n.run(n.decided(n[0], "condition") != 0 ? *if_true : *if_false, {});
}

// The values that go from turn to turn, and those that each turn leaves.
struct Turns {
  void take(const Tensors& results) {
    require(results.size() >= state.size(), "its body gives too few outputs");
    std::copy_n(results.begin(), state.size(), state.begin());
    left.resize(results.size() - state.size());
    for (size_t k = 0; k < left.size(); ++k) left[k].push_back(results[state.size() + k]);
  }

  Tensors state;
  std::vector<Tensors> left = {};
};

Tensors loop(Use& n) {
  const auto body = n.get<GraphPointer>("body");
  const int64_t count = n.has(0) ? n.decided(n[0], "number of turns") : INT64_MAX;
  require(n.has(0) || n.has(1), "it has neither a number of turns nor a condition");
  n.inputs.resize(std::max<size_t>(n.inputs.size(), 2));
  Turns turns{{n.inputs.begin() + 1, n.inputs.end()}};
  if (!n.has(1)) turns.state[0] = n.graph.full({}, 1, DType::kBool);
  for (int64_t turn = 0; turn < count && (!n.has(1) || n.decided(turns.state[0], "condition") != 0);
       ++turn) {
    Tensors inputs = turns.state;
    inputs.insert(inputs.begin(), n.graph.full({}, static_cast<double>(turn), DType::kInt64));
    turns.take(n.run(*body, inputs));
  }
  Tensors results(turns.state.begin() + 1, turns.state.end());
  for (const Tensors& parts : turns.left) results.push_back(ops::stack(parts));
  return results;
}

Tensors scan(Use& n) {
  const auto body = n.get<GraphPointer>("body");
  const int64_t count =
      checked_count("num_scan_inputs", n.integer("num_scan_inputs"), 1, std::ssize(n.inputs));
  const auto setting = [&](const char* name, size_t k) {
    const auto all = n.get<Shape>(name, {});
    return k < all.size() ? all[k] : 0;
  };
  Turns turns{{n.inputs.begin(), n.inputs.end() - count}};
  std::vector<Tensors> scanned;
  for (size_t k = 0; k < count; ++k) {
    Tensors& parts = scanned.emplace_back(
        ops::unstack(n[turns.state.size() + k], setting("scan_input_axes", k)));
    if (setting("scan_input_directions", k) != 0) std::ranges::reverse(parts);
    require(parts.size() == scanned[0].size(), "its scanned inputs must be equally long");
  }
  for (size_t turn = 0; turn < scanned[0].size(); ++turn) {
    Tensors inputs = turns.state;
    for (const Tensors& parts : scanned) inputs.push_back(parts[turn]);
    turns.take(n.run(*body, inputs));
  }
  Tensors results = turns.state;
  for (size_t k = 0; k < turns.left.size(); ++k) {
    if (setting("scan_output_directions", k) != 0) std::ranges::reverse(turns.left[k]);
    results.push_back(ops::stack(turns.left[k], setting("scan_output_axes", k)));
  }
  return results;
}

}  // namespace

void declare_control(Operators& add) {
  add("If", branch);
  add("Loop", loop);
  add("Scan", scan, 9);
}

}  // namespace shardwright::internal::onnx
