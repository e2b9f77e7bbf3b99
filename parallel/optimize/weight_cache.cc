#include "parallel/optimize/weight_cache.h"

#include <map>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// The cache is filled after the parameters get their first values. That is a task of its own, so
// that it can run again when a parameter is written from outside.
constexpr ScheduleSlot kFillCache{Phase::kInit, 1};

double bytes_of(const SpmdValue& value) {
  return static_cast<double>(size_of(value.dtype) * element_count(local_shape(value.layout, {})));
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

std::vector<bool> stages_with_room(const SpmdGraph& spmd, int stages, int micro_batches) {
  std::vector<bool> from_weights(spmd.values.size());
  std::vector<bool> counted(spmd.values.size());
  std::vector<double> saved(stages);
  std::vector<double> gradients(stages);
  for (const SpmdPort& port : spmd.ports) {
    const SpmdValue& value = spmd.values[port.value];
    from_weights[port.value] = port.kind == PortKind::kParameter;
    if (port.kind == PortKind::kGradient) gradients[value.stage] += bytes_of(value);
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
      saved[value.stage] += bytes_of(value);
    }
  }
  std::vector<bool> result(stages);
  for (int stage = 0; stage < stages; ++stage)
    result[stage] = has_room_for_weight_cache(micro_batches, saved[stage], gradients[stage]);
  return result;
}

class WeightCacher {
 public:
  WeightCacher(SpmdGraph& spmd, int micro_batches)
      : spmd_(spmd), lives_long_(spmd.values.size()), read_late_(spmd.values.size()) {
    for (const SpmdPort& port : spmd.ports) {
      if (port.kind == PortKind::kParameter) weights_[port.value].name = port.name;
      read_late_[root_of(spmd, port.value)] = true;
    }
    for (SpmdNode& node : spmd.nodes) {
      const Phase phase = node.schedule_slot.phase;
      if (!node.free && copy_lives_until_backward(micro_batches, phase == Phase::kForward,
                                                  phase == Phase::kBackward)) {
        for (int input : node.node.inputs) lives_long_[root_of(spmd, input)] = true;
      }
      if (phase != Phase::kUpdate) continue;
      for (int input : node.node.inputs) read_late_[root_of(spmd, input)] = true;
      if (node.node.op->overwritten.empty()) continue;
      const auto weight = weights_.find(spmd.values[node.node.outputs[0]].storage);
      if (weight == weights_.end()) continue;
      // A weight that the graph also writes to is cast in each step.
      if (weight->second.update == nullptr && node.node.origin.from_optimizer) {
        weight->second.update = &node.node;
      } else {
        weights_.erase(weight);
      }
    }
  }

  void cache(SpmdNode& cast) {
    if (!cast.node.op->is(kCasts)) return;
    const auto weight = weights_.find(cast.node.inputs[0]);
    const int copy = cast.node.outputs[0];
    if (weight == weights_.end() || spmd_.values[copy].dtype != DType::kBFloat16 ||
        !lives_long_[copy] || read_late_[copy])
      return;
    cast.schedule_slot = kFillCache;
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
    Node* update = nullptr;  // Null for a frozen weight.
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
  std::vector<bool> lives_long_;  // Whether a value lives until the backward pass in any case.
  std::vector<bool> read_late_;   // Whether it is read once the update may have overwritten it.
  std::map<int, Weight> weights_;
  std::map<Body, Body> bodies_;
};

}  // namespace

SpmdGraph cache_bf16_weights(SpmdGraph spmd, int stages, int micro_batches) {
  const std::vector<bool> has_room = stages_with_room(spmd, stages, micro_batches);
  WeightCacher cacher(spmd, micro_batches);
  for (SpmdNode& node : spmd.nodes) {
    if (has_room[node.node.origin.stage]) cacher.cache(node);
  }
  return spmd;
}

}  // namespace shardwright::internal
