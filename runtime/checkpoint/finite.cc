#include "runtime/checkpoint/finite.h"

#include <limits>

#include "core/graph/ir.h"
#include "core/io/files.h"

namespace shardwright::internal {
namespace {

// Without its sign, a float's bits are those of infinity for an infinity, and more for a NaN.
template <typename Bits>
bool stays_below(std::string_view bytes, Bits infinity, bool may_be_infinite) {
  const Bits most = may_be_infinite ? infinity : infinity - 1;
  Bits beyond = 0;
  for (int64_t at = 0; at < std::ssize(bytes); at += sizeof(Bits))
    beyond |= most - (number_at<Bits>(bytes, at) & std::numeric_limits<Bits>::max());
  return beyond >= 0;
}

}  // namespace

bool is_finite(std::string_view name, DType dtype, std::string_view bytes,
               const PortNames& untrained) {
  const bool may_be_infinite = untrained.contains(name);
  switch (dtype) {
    case DType::kFloat16:
      return stays_below<int16_t>(bytes, 0x7c00, may_be_infinite);
    case DType::kBFloat16:
      return stays_below<int16_t>(bytes, 0x7f80, may_be_infinite);
    case DType::kFloat32:
      return stays_below<int32_t>(bytes, 0x7f800000, may_be_infinite);
    case DType::kFloat64:
      return stays_below<int64_t>(bytes, 0x7ff0000000000000, may_be_infinite);
    default:
      return true;
  }
}

PortNames untrained_names(const PlanData& plan) {
  PortNames names;
  for (const Stage& stage : plan.stages) {
    for (const Port& port : stage.ports) {
      if (port.kind == PortKind::kParameter) names.insert(port.name);
    }
  }
  for (const Stage& stage : plan.stages) {
    for (const Port& port : stage.ports) {
      if (port.kind == PortKind::kGradient) names.erase(port.name);
    }
  }
  return names;
}

PortNames stateless_names(const Checkpoint& checkpoint) {
  PortNames names;
  // A parameter's name sorts before those of its state, which begin with it.
  for (const auto& [name, type] : checkpoint.tensors()) {
    if (is_state_name(name)) {
      names.erase(name.substr(0, name.rfind(':')));
    } else {
      names.insert(name);
    }
  }
  return names;
}

}  // namespace shardwright::internal
