#include "tests/kernels/fusion_harness.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>

#include "core/expr/evaluate.h"
#include "core/passes/passes.h"
#include "kernels/call_loop.h"
#include "kernels/devices.h"
#include "kernels/generate.h"

namespace shardwright::internal {
namespace {

constexpr int kShiftArgument = 5;

Compute localised(const Compute& body, bool shifted) {
  Compute local{body.extents, {}, body.stores};
  std::vector<int> numbers;
  for (Term term : body.terms) {
    for (int& arg : term.args) arg = numbers[arg];
    if (term.code == Code::kKey) term.code = Code::kConstant;
    const bool position = term.code == Code::kPosition;
    if (position) term.code = Code::kIndex;
    const int next = static_cast<int>(local.terms.size());
    local.terms.push_back(term);
    if (position && shifted) {
      local.terms.push_back({.code = Code::kArgument, .integer = kShiftArgument});
      local.terms.push_back({.code = Code::kAdd, .args = {next, next + 1}});
    }
    numbers.push_back(static_cast<int>(local.terms.size()) - 1);
  }
  for (Store& store : local.stores) {
    store.value = numbers[store.value];
    for (int& subscript : store.at) subscript = numbers[subscript];
  }
  return local;
}

// Bytes that are NaN as any float, so that a read before a write shows.
Array unwritten(const TensorType& type) {
  Array array(type.dtype, type.shape);
  std::fill(array.bytes().begin(), array.bytes().end(), std::byte{0xff});
  return array;
}

void define(const Ir& ir, const Node& node, int64_t shift, Contents& values) {
  if (node.op->name == "Input") return;
  for (int value : node.outputs) values[value] = unwritten(ir.type(value));
  if (node.op->composite_fn) {
    const Decomposed opened = decompose_alone(*node.op, ir.types(node.inputs), node.attrs);
    const Rewritten parts = decompose_composites(*opened.ir);
    Contents inner;
    for (int k = 0; k < node.inputs.size(); ++k) inner[parts.map[k]] = values.at(node.inputs[k]);
    for (const Node& part : parts.ir->nodes) define(*parts.ir, part, 0, inner);
    for (int k = 0; k < node.outputs.size(); ++k) {
      values[node.outputs[k]] = inner.at(parts.map[opened.outputs[k]]);
    }
  } else if (!node.body) {
    const auto from = values.at(node.inputs[0]).bytes();
    std::copy(from.begin(), from.end(), values[node.outputs[0]].bytes().begin());
  } else {
    Call call{.body = *node.body};
    for (int value : node.inputs) call.inputs.push_back(dense_view(value, ir.type(value)));
    for (int value : node.outputs) call.outputs.push_back(dense_view(value, ir.type(value)));
    const std::vector<int>& slots = node.op->overwritten;
    for (size_t k = 0; k < slots.size(); ++k) call.outputs[k] = call.inputs[slots[k]];
    std::vector<std::byte> workspace;
    Operands operands = operands_in(values, call, workspace);
    operands.arguments.assign(kShiftArgument + 1, shift);
    evaluate(call, operands);
  }
}

int64_t offset_of(const View& view, int64_t batch, int64_t row, int64_t column) {
  return view.offset + batch * view.strides[0] + row * view.strides[1] + column * view.strides[2];
}

}  // namespace

Array random_array(const TensorType& type, uint64_t seed) {
  std::mt19937_64 random(seed);
  Array array(type.dtype, type.shape);
  for (int64_t i = 0; i < array.size(); ++i) {
    array.set(i, is_float(type.dtype) ? std::uniform_real_distribution(-1.0, 1.0)(random)
                                      : static_cast<double>(random() % 12) - 2);
  }
  return array;
}

LocalGraph::LocalGraph(const Tensors& outputs, int64_t shift) : shift_(shift) {
  const Rewritten opened = decompose_composites(*TensorAccess::ir(outputs[0]));
  ir_ = *opened.ir;
  for (int value : values_of(outputs)) outputs_.push_back(opened.map[value]);
  for (Node& node : ir_.nodes) {
    if (node.op->is(kSource)) {
      node = {.op = &builtin_op("Input"), .outputs = node.outputs};
      inputs_[node.outputs[0]] = random_array(ir_.type(node.outputs[0]), node.outputs[0]);
    }
    if (node.body) node.body = std::make_shared<Compute>(localised(*node.body, shift != 0));
  }
}

std::vector<Array> LocalGraph::results_in(const Contents& contents) const {
  std::vector<Array> results;
  for (int value : outputs_) results.push_back(contents.at(value));
  for (const auto& input : inputs_) results.push_back(contents.at(input.first));
  return results;
}

std::vector<Array> LocalGraph::by_definition() const {
  Contents values = inputs_;
  for (const Node& node : ir_.nodes) define(ir_, node, shift_, values);
  return results_in(values);
}

template <typename Launch>
std::vector<Array> LocalGraph::run_with(const CallList& list, const Launch& launch) const {
  Contents buffers = inputs_;
  for (int i = 0; i < list.buffers.size(); ++i) buffers.try_emplace(i, unwritten(list.buffers[i]));
  for (size_t number = 0; number < list.calls.size(); ++number) {
    const Call& call = list.calls[number];
    std::vector<std::byte> workspace;
    Operands operands = operands_in(buffers, call, workspace);
    EXPECT_THAT(call.arguments, testing::Each(kShiftArgument));
    operands.arguments.assign(call.arguments.size(), shift_);
    if (call.kind == CallKind::kTransfer) {
      const View& sent = call.inputs[0];
      std::copy_n(operands.inputs[0], TensorType{sent.dtype, sent.shape}.bytes(),
                  operands.outputs[0]);
    } else {
      launch(number, operands, buffers);
    }
  }
  return results_in(buffers);
}

std::vector<Array> LocalGraph::run(const CallList& list, Device& device) const {
  std::vector<const Call*> calls;
  for (const Call& call : list.calls) {
    if (call.kind != CallKind::kTransfer) calls.push_back(&call);
  }
  const auto kernels = prepare_calls(device, calls);
  auto next = kernels.begin();
  return run_with(
      list, [&](size_t, const Operands& operands, Contents&) { (*next++)->launch(operands); });
}

std::vector<Array> LocalGraph::interpret_for_cuda(const CallList& list) const {
  const std::unique_ptr<Device> device = make_reference_device();
  return run_with(list, [&](size_t number, const Operands& operands, Contents& buffers) {
    const Call* call = &list.calls[number];
    if (call->kind == CallKind::kGenerated) return interpret(*call, DeviceKind::kCuda, operands);
    if (call->kind == CallKind::kMatMul) return multiply_by_loops(*call, buffers);
    prepare_calls(*device, {&call, 1})[0]->launch(operands);
  });
}

Operands operands_in(Contents& contents, const Call& call, std::vector<std::byte>& workspace) {
  const auto pointers = [&](const std::vector<View>& views) {
    std::vector<std::byte*> result;
    for (const View& view : views) {
      Array& array = contents.at(view.buffer);
      EXPECT_EQ(view.dtype, array.dtype()) << describe(call);
      EXPECT_LE(reach(view), array.bytes().size()) << describe(call);
      result.push_back(array.bytes().data() + view.offset * size_of(view.dtype));
    }
    return result;
  };
  workspace.resize(call.workspace_bytes);
  return {pointers(call.inputs), pointers(call.outputs), {}, workspace.data()};
}

void multiply_by_loops(const Call& call, Contents& contents) {
  const View& a = call.inputs[0];
  const View& b = call.inputs[1];
  const View& c = call.outputs[0];
  for (const View& v : {a, b, c}) {
    EXPECT_TRUE(v.strides[2] == 1 ? v.strides[1] >= v.shape[2]
                                  : v.strides[1] == 1 && v.strides[2] >= v.shape[1])
        << describe(call);
  }
  EXPECT_EQ(c.strides[2], 1);
  EXPECT_EQ(a.dtype, b.dtype);
  EXPECT_TRUE(c.dtype == a.dtype || (a.dtype == DType::kBFloat16 && c.dtype == DType::kFloat32));
  const auto get = [&](const View& view, int64_t at) { return contents.at(view.buffer).get(at); };
  for (int64_t element = 0; element < element_count(c.shape); ++element) {
    const int64_t batch = element / c.shape[2] / c.shape[1];
    const int64_t i = element / c.shape[2] % c.shape[1];
    const int64_t j = element % c.shape[2];
    double sum = attr<bool>(call.attrs, "accumulate") ? get(c, offset_of(c, batch, i, j)) : 0;
    if (call.inputs.size() > 2) sum += get(call.inputs[2], call.inputs[2].offset + j);
    for (int64_t k = 0; k < a.shape[2]; ++k) {
      sum += get(a, offset_of(a, batch, i, k)) * get(b, offset_of(b, batch, k, j));
    }
    contents.at(c.buffer).set(offset_of(c, batch, i, j), sum);
  }
}

void expect_close(const std::vector<Array>& actual, const std::vector<Array>& expected,
                  double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t k = 0; k < actual.size(); ++k) {
    ASSERT_EQ(actual[k].shape(), expected[k].shape());
    const std::vector<double> got = actual[k].values();
    const std::vector<double> wanted = expected[k].values();
    double largest = 1;
    for (double value : wanted) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < got.size(); ++i) {
      if (got[i] == wanted[i]) continue;
      ASSERT_NEAR(got[i], wanted[i], tolerance * largest) << "array " << k << ", element " << i;
    }
  }
}

std::string kinds_of(const CallList& list) {
  std::vector<std::string> kinds;
  for (const Call& call : list.calls) kinds.push_back(describe(call.kind));
  return fmt::format("{}", fmt::join(kinds, " "));
}

std::string describe(const CallList& list) {
  std::string text;
  for (const Call& call : list.calls) text += describe(call) + "\n";
  return text;
}

}  // namespace shardwright::internal
