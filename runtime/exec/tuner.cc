#include "runtime/exec/tuner.h"

#include <random>
#include <utility>

#include "kernels/call_loop.h"

namespace shardwright::internal {
namespace {

// The fill pattern repeats after this many elements. The prime factor makes a matrix's rows differ.
constexpr int64_t kPatternElements = int64_t{1021} * 64;

// Floats lie between -1 and 1, or between 0.5 and 1. An integer is 0, the one index that every
// table has.
Array pattern_of(DType dtype, bool is_signed) {
  Array pattern(dtype, {kPatternElements});
  std::minstd_rand bits(std::minstd_rand::default_seed);
  std::uniform_real_distribution<double> draw(is_signed ? -1 : 0.5, 1);
  std::bernoulli_distribution toss;
  for (int64_t i = 0; i < kPatternElements; ++i)
    pattern.set(i, is_float(dtype) ? draw(bits) : dtype == DType::kBool && toss(bits) ? 1 : 0);
  return pattern;
}

}  // namespace

Tuner::Tuner(Device& device, const std::map<int, std::byte*>& borrowed)
    : device_(device), borrowed_(borrowed) {
  device_.before_timing([this] { fill_operands(); });
}

Tuner::~Tuner() { device_.before_timing({}); }

void Tuner::tune(Kernel& kernel, const Call& call, const Operands& operands) {
  for_each_device_kernel(kernel, call, operands,
                         [this](Kernel& each, const Call& its_call, const Operands& its_operands) {
                           call_ = &its_call;
                           operands_ = &its_operands;
                           each.tune(its_operands);
                           call_ = nullptr;
                         });
}

void Tuner::fill_operands() {
  const Call* call = std::exchange(call_, nullptr);
  if (call == nullptr) return;
  // A generated kernel may take a root or a logarithm, or divide.
  const bool is_signed = call->kind != CallKind::kGenerated;
  // A call that accumulates reads its outputs too.
  for (size_t k = 0; k < call->outputs.size(); ++k)
    fill(call->outputs[k], operands_->outputs[k], is_signed);
  for (size_t k = 0; k < call->inputs.size(); ++k)
    fill(call->inputs[k], operands_->inputs[k], is_signed);
}

void Tuner::fill(const View& view, std::byte* first, bool is_signed) {
  if (element_count(view.shape) == 0 || borrowed_.contains(view.buffer)) return;
  const std::pair key(view.dtype, is_signed);
  if (!patterns_.contains(key)) patterns_.emplace(key, pattern_of(view.dtype, is_signed));
  device_.fill(first, reach(view) - view.offset * size_of(view.dtype), patterns_.at(key).bytes());
}

}  // namespace shardwright::internal
