#include "parallel/optimize/weight_cache.h"

#include <map>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// After the parameters have their first values, and apart from that, so it can be run again.
constexpr Moment kRounding{Phase::kInit, 1};

int64_t bytes_of(const SpreadValue& value) {
  return size_of(value.dtype) * element_count(local_shape(value.layout, {}));
}

// The value that this one is a view or a widening of.
int root_of(const Spread& spread, int value) {
  while (spread.values[value].node >= 0) {
    const SpreadNode& producer = spread.nodes[spread.values[value].node];
    if (!producer.free || producer.node.inputs.empty()) break;
    value = producer.node.inputs[0];
  }
  return value;
}

// Without micro-batches the copies would be gone by the time that all the gradients are there. So
// they are free only where the activations that products keep outweigh the gradients.
std::vector<bool> stages_with_room(const Spread& spread, int stages) {
  std::vector<bool> from_weights(spread.values.size());
  std::vector<bool> counted(spread.values.size());
  std::vector<int64_t> room(stages);
  for (const SpreadPort& port : spread.ports) {
    const SpreadValue& value = spread.values[port.value];
    from_weights[port.value] = port.kind == PortKind::kParameter;
    if (port.kind == PortKind::kGradient) room[value.stage] -= bytes_of(value);
  }
  for (const SpreadNode& node : spread.nodes) {
    const std::vector<int>& inputs = node.node.inputs;
    if (inputs.size() == 1 && from_weights[inputs[0]]) from_weights[node.node.outputs[0]] = true;
    if (node.moment.phase != Phase::kBackward || node.free || node.transfer >= 0 ||
        is_generated(node.node))
      continue;
    for (int input : inputs) {
      const int root = root_of(spread, input);
      const SpreadValue& value = spread.values[root];
      if (value.ready.phase != Phase::kForward || from_weights[root] || counted[root]) continue;
      counted[root] = true;
      room[value.stage] += bytes_of(value);
    }
  }
  std::vector<bool> result;
  for (int64_t bytes : room) result.push_back(bytes >= 0);
  return result;
}

class Rounder {
 public:
  Rounder(Spread& spread, bool looped)
      : spread_(spread), kept_(spread.values.size()), read_late_(spread.values.size()) {
    for (const SpreadPort& port : spread.ports) {
      if (port.kind == PortKind::kParameter) weights_[port.value].name = port.name;
      read_late_[root_of(spread, port.value)] = true;
    }
    for (SpreadNode& node : spread.nodes) {
      if (!node.free && (looped ? node.moment.in_loop() : node.moment.phase == Phase::kBackward)) {
        for (int input : node.node.inputs) kept_[root_of(spread, input)] = true;
      }
      if (node.moment.phase != Phase::kUpdate) continue;
      for (int input : node.node.inputs) read_late_[root_of(spread, input)] = true;
      if (node.node.op->overwritten.empty()) continue;
      const auto weight = weights_.find(spread.values[node.node.outputs[0]].storage);
      if (weight == weights_.end()) continue;
      // One that the graph writes as well keeps its cast.
      if (weight->second.update == nullptr && node.node.origin.op == "Optimizer") {
        weight->second.update = &node.node;
      } else {
        weights_.erase(weight);
      }
    }
  }

  void keep(SpreadNode& cast) {
    if (cast.node.op->name != "Cast") return;
    const auto weight = weights_.find(cast.node.inputs[0]);
    const int copy = cast.node.outputs[0];
    if (weight == weights_.end() || spread_.values[copy].dtype != DType::kBFloat16 ||
        !kept_[copy] || read_late_[copy])
      return;
    cast.moment = kRounding;
    cast.node.origin.role = Role::kInit;
    spread_.ports.push_back({PortKind::kRounded, weight->second.name, copy});
    if (Node* update = weight->second.update) {
      update->body = with_rounding(update->body);
      update->outputs.push_back(copy);
    }
    weights_.erase(weight);
  }

 private:
  using Body = std::shared_ptr<const Compute>;

  struct Weight {
    std::string name;
    Node* update = nullptr;  // None for a frozen one.
  };

  Body with_rounding(const Body& update) {
    Body& made = bodies_[update];
    if (made) return made;
    Compute body = *update;
    body.terms.push_back({Code::kCast, DType::kBFloat16, {body.stores[0].value}});
    body.stores.push_back({body.stores[0].at, static_cast<int>(body.terms.size()) - 1});
    return made = std::make_shared<const Compute>(std::move(body));
  }

  Spread& spread_;
  std::vector<bool> kept_;       // Until the backward pass, in any case.
  std::vector<bool> read_late_;  // In the update or after it, when a copy has its next value.
  std::map<int, Weight> weights_;
  std::map<Body, Body> bodies_;
};

}  // namespace

void keep_rounded_weights(Spread& spread, int stages, int micro_batches) {
  const std::vector<bool> has_room =
      micro_batches > 1 ? std::vector(stages, true) : stages_with_room(spread, stages);
  Rounder rounder(spread, micro_batches > 1);
  for (SpreadNode& node : spread.nodes) {
    if (has_room[node.node.origin.stage]) rounder.keep(node);
  }
}

}  // namespace shardwright::internal
