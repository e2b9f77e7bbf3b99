#include "tests/kernels/generated_harness.h"

#include <gtest/gtest.h>

#include <random>

#include "core/base/element.h"
#include "core/expr/evaluate.h"
#include "kernels/cpu/jit.h"
#include "kernels/generate.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal::codegen {

Call make_call(const std::vector<TensorType>& inputs, const std::function<void(Body&)>& write) {
  const Attrs attrs;
  Body body(inputs, attrs, 0);
  write(body);
  Call call{.body = body.compute()};
  int buffer = 0;
  for (const TensorType& type : inputs) call.inputs.push_back(dense_view(buffer++, type));
  for (const TensorType& type : body.outputs()) call.outputs.push_back(dense_view(buffer++, type));
  for (const Term& term : call.body.terms) {
    if (term.code != Code::kArgument) continue;
    call.arguments.resize(std::max<size_t>(call.arguments.size(), term.integer + 1));
  }
  return call;
}

Expr argument(Body& body, int number) {
  return body.add({.code = Code::kArgument, .integer = number});
}

Expr clamp(Expr value, int64_t low, int64_t high) {
  const Expr raised = binary(Code::kMax, value, value.body->integer(low));
  return binary(Code::kMin, raised, value.body->integer(high));
}

Buffers::Buffers(const Call& call, bool whole_numbers) : call_(&call) {
  for (const std::vector<View>* views : {&call.inputs, &call.outputs}) {
    for (const View& view : *views) {
      types_[view.buffer] = view.dtype;
      std::vector<std::byte>& bytes = bytes_[view.buffer];
      bytes.resize(std::max<size_t>(bytes.size(), reach(view) + 64));
    }
  }
  std::mt19937 random(7);
  for (auto& [buffer, bytes] : bytes_) {
    const DType type = types_[buffer];
    const bool is_real = is_float(type) && !whole_numbers;
    for (int64_t k = 0; k < bytes.size() / size_of(type); ++k) {
      const double value = is_real ? random() * 0x1p-31 - 1 : random() % 12 - 3.0;
      store_element(type, bytes.data(), k, type == DType::kBool ? random() % 2 : value);
    }
  }
  workspace_.resize(std::max(generated_workspace_bytes(call, DeviceKind::kCpu),
                             generated_workspace_bytes(call, DeviceKind::kCuda)),
                    std::byte{0x7f});
}

Operands Buffers::operands() {
  const auto start = [&](const View& view) {
    return bytes_[view.buffer].data() + view.offset * size_of(view.dtype);
  };
  Operands operands{.workspace = workspace_.data()};
  for (const View& view : call_->inputs) operands.inputs.push_back(start(view));
  for (const View& view : call_->outputs) operands.outputs.push_back(start(view));
  for (int k = 0; k < call_->arguments.size(); ++k) operands.arguments.push_back(k + 3);
  return operands;
}

double Buffers::get(const View& view, int64_t offset) const {
  return load_element<double>(view.dtype, bytes_.at(view.buffer).data(), view.offset + offset);
}

void Buffers::set(const View& view, int64_t offset, double value) {
  store_element(view.dtype, bytes_.at(view.buffer).data(), view.offset + offset, value);
}

void Buffers::expect_near(const Buffers& expected, double tolerance) const {
  for (const auto& [buffer, bytes] : bytes_) {
    const View whole{buffer, types_.at(buffer)};
    if (bytes == expected.bytes_.at(buffer)) continue;
    const int64_t count = bytes.size() / size_of(whole.dtype);
    double largest = 0;
    for (int64_t k = 0; k < count; ++k) {
      const double size = std::abs(expected.get(whole, k));
      if (std::isfinite(size)) largest = std::max(largest, size);
    }
    // A last bit of float32 can tip the rounding to bfloat16.
    const bool may_tip = whole.dtype == DType::kBFloat16 && tolerance > 0;
    const double allowed = largest * (may_tip ? 0x1p-7 : tolerance);
    for (int64_t k = 0; k < count; ++k) {
      const double got = get(whole, k);
      const double want = expected.get(whole, k);
      if (got == want || std::abs(got - want) <= allowed) continue;
      ASSERT_TRUE(std::isnan(got) && std::isnan(want))
          << "element " << k << " of buffer " << buffer << " is " << got << ", not " << want;
    }
  }
}

std::vector<std::shared_ptr<Kernel>> compile(const std::vector<Call>& calls, bool reversed) {
  std::vector<const Call*> pointers;
  for (const Call& call : calls) pointers.push_back(&call);
  return compile_for_cpu(pointers, [reversed](int64_t tasks, const auto& task) {
    for (int64_t k = 0; k < tasks; ++k) task(reversed ? tasks - 1 - k : k);
  });
}

void expect_correct(const Call& call, Kernel& kernel, const Buffers& start, double tolerance) {
  Buffers expected = start;
  evaluate(call, expected.operands());
  for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    SCOPED_TRACE("interpreted for " + to_string(device) + ": " + templates_of(call, device));
    Buffers interpreted = start;
    ASSERT_NO_THROW(interpret(call, device, interpreted.operands()));
    interpreted.expect_near(expected, tolerance);
  }
  SCOPED_TRACE("compiled: " + templates_of(call, DeviceKind::kCpu));
  Buffers compiled = start;
  kernel.launch(compiled.operands());
  compiled.expect_near(expected, tolerance);
}

std::string templates_of(const Call& call, DeviceKind device) {
  std::string names;
  for (const KernelPhase& phase : schedule_call(call, device).phases) {
    names += (names.empty() ? "" : ", ") + phase.pattern;
  }
  return names;
}

}  // namespace shardwright::internal::codegen
