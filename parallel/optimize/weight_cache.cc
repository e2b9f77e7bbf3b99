#include "parallel/optimize/weight_cache.h"

#include <map>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// After the parameters have their first values, and apart from that, so it can be run again.
constexpr ScheduleSlot kRounding{Phase::kInit, 1};

int64_t bytes_of(const SpmdValue& value) {
  return size_of(value.dtype) * element_count(local_shape(value.layout, {}));
}

// The value that this one is a view or a widening of.
int root_of(const SpmdGraph& spmd, int value) {
  while (spmd.values[value].node >= 0) {
    const SpmdNode& producer = spmd.nodes[spmd.values[value].node];
    if (!producer.free || producer.node.inputs.empty()) break;
    value = producer.node.inputs[0];
  }
  return value;
}

// Without micro-batches the copies would be gone by the time that all the gradients are there. So
// they are free only where the activations that products keep outweigh the gradients.
std::vector<bool> stages_with_room(const SpmdGraph& spmd, int stages) {
  std::vector<bool> from_weights(spmd.values.size());
  std::vector<bool> counted(spmd.values.size());
  std::vector<int64_t> room(stages);
  for (const SpmdPort& port : spmd.ports) {
    const SpmdValue& value = spmd.values[port.value];
    from_weights[port.value] = port.kind == PortKind::kParameter;
    if (port.kind == PortKind::kGradient) room[value.stage] -= bytes_of(value);
  }
  for (const SpmdNode& node : spmd.nodes) {
    const std::vector<int>& inputs = node.node.inputs;
    if (inputs.size() == 1 && from_weights[inputs[0]]) from_weights[node.node.outputs[0]] = true;
    if (node.schedule_slot.phase != Phase::kBackward || node.free || node.transfer >= 0 ||
        is_generated(node.node))
      continue;
    for (int input : inputs) {
      const int root = root_of(spmd, input);
      const SpmdValue& value = spmd.values[root];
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
  Rounder(SpmdGraph& spmd, bool looped)
      : spmd_(spmd), kept_(spmd.values.size()), read_late_(spmd.values.size()) {
    for (const SpmdPort& port : spmd.ports) {
      if (port.kind == PortKind::kParameter) weights_[port.value].name = port.name;
      read_late_[root_of(spmd, port.value)] = true;
    }
    for (SpmdNode& node : spmd.nodes) {
      if (!node.free &&
          (looped ? node.schedule_slot.in_loop() : node.schedule_slot.phase == Phase::kBackward)) {
        for (int input : node.node.inputs) kept_[root_of(spmd, input)] = true;
      }
      if (node.schedule_slot.phase != Phase::kUpdate) continue;
      for (int input : node.node.inputs) read_late_[root_of(spmd, input)] = true;
      if (node.node.op->overwritten.empty()) continue;
      const auto weight = weights_.find(spmd.values[node.node.outputs[0]].storage);
      if (weight == weights_.end()) continue;
      // One that the graph writes as well keeps its cast.
      if (weight->second.update == nullptr && node.node.origin.op == "Optimizer") {
        weight->second.update = &node.node;
      } else {
        weights_.erase(weight);
      }
    }
  }

  void keep(SpmdNode& cast) {
    if (cast.node.op->name != "Cast") return;
    const auto weight = weights_.find(cast.node.inputs[0]);
    const int copy = cast.node.outputs[0];
    if (weight == weights_.end() || spmd_.values[copy].dtype != DType::kBFloat16 || !kept_[copy] ||
        read_late_[copy])
      return;
    cast.schedule_slot = kRounding;
    cast.node.origin.role = Role::kInit;
    spmd_.ports.push_back({PortKind::kWeightCache, weight->second.name, copy});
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

  SpmdGraph& spmd_;
  std::vector<bool> kept_;       // Until the backward pass, in any case.
  std::vector<bool> read_late_;  // In the update or after it, when a copy has its next value.
  std::map<int, Weight> weights_;
  std::map<Body, Body> bodies_;
};

}  // namespace

void cache_bf16_weights(SpmdGraph& spmd, int stages, int micro_batches) {
  const std::vector<bool> has_room =
      micro_batches > 1 ? std::vector(stages, true) : stages_with_room(spmd, stages);
  Rounder rounder(spmd, micro_batches > 1);
  for (SpmdNode& node : spmd.nodes) {
    if (has_room[node.node.origin.stage]) rounder.keep(node);
  }
}

}  // namespace shardwright::internal
