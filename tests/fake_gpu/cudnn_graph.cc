// Every value is a dense row-major array of floats, which hold indices and booleans exactly too.
// Unlike cuDNN's kernels, this stores attention's scores.
#include "tests/fake_gpu/cudnn_graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <string>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu::cudnn {
namespace {

using Floats = std::vector<float>;

struct Value {
  Sizes dims;
  Floats elements;
};
using Values = std::vector<const Value*>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

[[noreturn]] void unknown(const std::string& what, int64_t number) {
  undefined_behaviour("the cuDNN stand-in has no formula for " + what + " " +
                      std::to_string(number));
}

// The attributes that hold an operation's tensors. Some are optional.
struct Ports {
  std::vector<Attribute> inputs;
  std::vector<Attribute> outputs;
};

Ports ports_of(cudnnBackendDescriptorType_t type) {
  switch (type) {
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC},
              {CUDNN_ATTR_OPERATION_MATMUL_CDESC}};
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
               CUDNN_ATTR_OPERATION_POINTWISE_TDESC, CUDNN_ATTR_OPERATION_POINTWISE_DYDESC},
              {CUDNN_ATTR_OPERATION_POINTWISE_YDESC, CUDNN_ATTR_OPERATION_POINTWISE_DXDESC}};
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_REDUCTION_XDESC}, {CUDNN_ATTR_OPERATION_REDUCTION_YDESC}};
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_RESHAPE_XDESC}, {CUDNN_ATTR_OPERATION_RESHAPE_YDESC}};
    case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
               CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC},
              {CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC}};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return {
          {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W},
          {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX}};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return {{CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
              {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW}};
    default:
      unknown("the operation", type);
  }
}

Operation operation_of(const Descriptor& descriptor) {
  const Ports ports = ports_of(descriptor.type);
  Operation operation{&descriptor};
  for (const Attribute name : ports.inputs) {
    if (descriptor.has_child(name)) operation.inputs.emplace_back(descriptor.child(name));
  }
  for (const Attribute name : ports.outputs) {
    if (descriptor.has_child(name)) operation.outputs.emplace_back(descriptor.child(name));
  }
  for (const Attribute name : {CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
                               CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
                               CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
                               CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC,
                               CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC}) {
    if (descriptor.has_child(name)) operation.lengths.emplace(name, descriptor.child(name));
  }
  // A tensor that no formula reads must not be ignored.
  for (const auto& [name, children] : descriptor.children) {
    if (children.at(0)->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR &&
        !operation.lengths.contains(name) &&
        std::ranges::count(ports.inputs, name) + std::ranges::count(ports.outputs, name) == 0)
      unknown("the attribute", name);
  }
  return operation;
}

// Where `index` of an array of `large` falls in one of `small`, over the first `rank` dimensions.
// Each element of `small` stands for a run of equal length. That is broadcasting where its extent
// is 1, and otherwise how a group of query heads shares one key head.
int64_t offset_in(const Sizes& small, const Sizes& large, const Sizes& index, size_t rank) {
  if (count_of(small) == 1) return 0;
  if (small.size() != large.size()) unknown("operands of unequal rank, one being", small.size());
  int64_t offset = 0;
  for (size_t d = 0; d < small.size(); ++d) {
    if (d < rank && large[d] % small[d] != 0) unknown("broadcasting an extent of", small[d]);
    offset = offset * small[d] + (d < rank ? index[d] / (large[d] / small[d]) : 0);
  }
  return offset;
}

// y = formula(x, b, t), with as many of those as `in` has.
template <typename Formula>
Floats map(const Values& in, const Sizes& dims, Formula formula) {
  Floats y(count_of(dims));
  float* next = y.data();
  for_each_row(dims, [&](const Sizes& index) {
    std::array<const float*, 3> rows{};
    std::array<int64_t, 3> steps{};
    for (size_t k = 0; k < rows.size(); ++k) {
      const Value& value = *in[std::min(k, in.size() - 1)];
      rows[k] = &value.elements[offset_in(value.dims, dims, index, dims.size())];
      steps[k] = value.dims.back() == 1 ? 0 : 1;
    }
    for (int64_t i = 0; i < dims.back(); ++i)
      *next++ = formula(rows[0][i * steps[0]], rows[1][i * steps[1]], rows[2][i * steps[2]]);
  });
  return y;
}

Floats indices_along(int64_t axis, const Sizes& dims) {
  Floats y(count_of(dims));
  auto next = y.begin();
  for_each_row(dims, [&](const Sizes& index) {
    const auto end = next + dims.back();
    if (axis + 1 == std::ssize(dims)) {
      std::iota(next, end, 0.0F);
    } else {
      std::fill(next, end, static_cast<float>(index.at(axis)));
    }
    next = end;
  });
  return y;
}

Floats pointwise(const Operation& operation, const Values& in) {
  const Descriptor& descriptor = *operation.descriptor;
  const Descriptor& settings = descriptor.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  for (const Attribute scale :
       {CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2}) {
    if (descriptor.real(scale, 1) != 1) unknown("the attribute", scale);
  }
  const Sizes& dims = operation.outputs[0].dims;
  switch (const int64_t mode = settings.integer(CUDNN_ATTR_POINTWISE_MODE)) {
    case CUDNN_POINTWISE_ADD:
      return map(in, dims, [](float x, float b, float) { return x + b; });
    case CUDNN_POINTWISE_SUB:
      return map(in, dims, [](float x, float b, float) { return x - b; });
    case CUDNN_POINTWISE_MUL:
      return map(in, dims, [](float x, float b, float) { return x * b; });
    case CUDNN_POINTWISE_DIV:
      return map(in, dims, [](float x, float b, float) { return x / b; });
    case CUDNN_POINTWISE_EXP:
      return map(in, dims, [](float x, float, float) { return std::exp(x); });
    case CUDNN_POINTWISE_LOG:
      return map(in, dims, [](float x, float, float) { return std::log(x); });
    case CUDNN_POINTWISE_MAX:
      return map(in, dims, [](float x, float b, float) { return std::max(x, b); });
    case CUDNN_POINTWISE_TANH_FWD:
      return map(in, dims, [](float x, float, float) { return std::tanh(x); });
    case CUDNN_POINTWISE_TANH_BWD:
      return map(in, dims,
                 [](float x, float dy, float) { return dy * (1 - std::tanh(x) * std::tanh(x)); });
    case CUDNN_POINTWISE_LOGICAL_AND:
      return map(in, dims, [](float x, float b, float) { return x != 0 && b != 0 ? 1.0F : 0.0F; });
    case CUDNN_POINTWISE_CMP_LT:
      return map(in, dims, [](float x, float b, float) { return x < b ? 1.0F : 0.0F; });
    case CUDNN_POINTWISE_IDENTITY:
      return map(in, dims, [](float x, float, float) { return x; });
    case CUDNN_POINTWISE_CMP_GE:
      return map(in, dims, [](float x, float b, float) { return x >= b ? 1.0F : 0.0F; });
    case CUDNN_POINTWISE_CMP_GT:
      return map(in, dims, [](float x, float b, float) { return x > b ? 1.0F : 0.0F; });
    case CUDNN_POINTWISE_BINARY_SELECT:
      return map(in, dims, [](float x, float b, float t) { return t != 0 ? x : b; });
    case CUDNN_POINTWISE_GEN_INDEX:
      return indices_along(settings.integer(CUDNN_ATTR_POINTWISE_AXIS), dims);
    default:
      unknown("the pointwise mode", mode);
  }
}

Floats reduce(const Value& x, const Sizes& dims, int64_t mode) {
  if (mode != CUDNN_REDUCE_TENSOR_ADD && mode != CUDNN_REDUCE_TENSOR_MAX)
    unknown("the reduction", mode);
  const bool adds = mode == CUDNN_REDUCE_TENSOR_ADD;
  Floats y(count_of(dims), adds ? 0 : -kInfinity);
  const float* next = x.elements.data();
  const int64_t step = dims.back() == 1 ? 0 : 1;
  for_each_row(x.dims, [&](const Sizes& index) {
    float* row = &y[offset_in(dims, x.dims, index, dims.size())];
    for (int64_t i = 0; i < x.dims.back(); ++i, ++next)
      row[i * step] = adds ? row[i * step] + *next : std::max(row[i * step], *next);
  });
  return y;
}

// The last two dimensions are the matrices. Tensor cores take both in the narrower type, `type`.
Floats matmul(Value a, Value b, bool transposed_b, const Sizes& dims, cudnnDataType_t type) {
  round_to(type, a.elements);
  round_to(type, b.elements);
  const size_t batch_rank = dims.size() - 2;
  const int64_t m = dims[batch_rank];
  const int64_t n = dims.back();
  const int64_t k = a.dims.back();
  if (a.dims[batch_rank] != m || b.dims[batch_rank] != (transposed_b ? n : k) ||
      b.dims.back() != (transposed_b ? k : n))
    undefined_behaviour("cuDNN was given matrices whose sizes do not belong together");
  Floats c(count_of(dims));
  Sizes batches = dims;
  batches[batch_rank] = batches.back() = 1;
  float* next = c.data();
  for_each_row(batches, [&](const Sizes& index) {
    multiply(m, n, k, &a.elements[offset_in(a.dims, dims, index, batch_rank)], false,
             &b.elements[offset_in(b.dims, dims, index, batch_rank)], transposed_b, next);
    next += m * n;
  });
  return c;
}

// The result is a view of the same memory with other dimensions and strides. Those of attention
// only change the order of dimensions, so each of y's is found among x's by its stride.
Floats reshape(const Tensor& x, const Value& value, const Tensor& y) {
  const Sizes dense = row_major_strides(x.dims);
  Tensor view = y;
  view.type = CUDNN_DATA_FLOAT;
  for (size_t d = 0; d < y.dims.size(); ++d) {
    if (y.dims[d] == 1) continue;
    size_t from = 0;
    while (from < x.dims.size() && (x.dims[from] != y.dims[d] || x.strides[from] != y.strides[d]))
      ++from;
    if (from == x.dims.size()) unknown("a reshape that is no transpose, in dimension", d);
    view.strides[d] = dense[from];
  }
  return load<float>(view, reinterpret_cast<const std::byte*>(value.elements.data()));
}

// softmax(scale q k^T) v, and the log of the sum of each row's exponentials.
std::vector<Floats> attend(const Operation& operation, const Values& in) {
  const cudnnDataType_t type = operation.inputs[0].type;
  const float scale = in.size() > 3 ? in[3]->elements[0] : 1;
  const int64_t keys = in[1]->dims[2];
  Value weights{in[0]->dims};
  weights.dims.back() = keys;
  weights.elements = matmul(*in[0], *in[1], true, weights.dims, type);
  Floats stats;
  for (auto first = weights.elements.begin(); first != weights.elements.end(); first += keys) {
    const std::span row(first, keys);
    for (float& score : row) score *= scale;
    const float largest = std::ranges::max(row);
    float sum = 0;
    for (float& score : row) sum += score = std::exp(score - largest);
    for (float& score : row) score /= sum;
    stats.push_back(largest + std::log(sum));
  }
  return {matmul(std::move(weights), *in[2], false, operation.outputs[0].dims, type), stats};
}

Floats only_result(const Operation& operation, const Values& in) {
  const Descriptor& descriptor = *operation.descriptor;
  const Tensor& first = operation.inputs[0];
  const Tensor& result = operation.outputs[0];
  switch (descriptor.type) {
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
      return pointwise(operation, in);
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
      return matmul(*in[0], *in[1], false, result.dims,
                    first.type == CUDNN_DATA_FLOAT ? operation.inputs[1].type : first.type);
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
      return reduce(*in[0], result.dims,
                    descriptor.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                        .integer(CUDNN_ATTR_REDUCTION_OPERATOR));
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
      return reshape(first, *in[0], result);
    default:
      unknown("a fusion with the operation", descriptor.type);
  }
}

std::vector<Floats> results_of(const Operation& operation, const Values& in) {
  if (operation.descriptor->type == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR)
    return attend(operation, in);
  std::vector<Floats> results;
  results.push_back(only_result(operation, in));
  return results;
}

// With sinks, the front end leaves the scores' row maximum with the dimensions of the scores. cuDNN
// knows the pattern, and takes it for one number a row.
void narrow_row_maxima(std::vector<Operation>& operations) {
  for (Operation& reduction : operations) {
    Tensor& maximum = reduction.outputs[0];
    if (reduction.descriptor->type != CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR ||
        !maximum.is_virtual || maximum.dims != reduction.inputs[0].dims)
      continue;
    maximum.dims.back() = 1;
    for (Operation& reader : operations) {
      for (Tensor& input : reader.inputs) {
        if (input.uid == maximum.uid) input = maximum;
      }
    }
  }
}

}  // namespace

std::vector<Tensor> tensors_of(const Operation& operation) {
  std::vector<Tensor> all = operation.inputs;
  all.insert(all.end(), operation.outputs.begin(), operation.outputs.end());
  for (size_t k = 0, count = all.size(); k < count; ++k) {
    if (all[k].ragged_offsets) all.push_back(*all[k].ragged_offsets);
  }
  for (const auto& [name, lengths] : operation.lengths) all.push_back(lengths);
  return all;
}

std::vector<Operation> operations_of(const Descriptor& graph) {
  std::vector<Operation> waiting;
  for (const auto& descriptor : graph.children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS))
    waiting.push_back(operation_of(*descriptor));
  const auto is_pending = [&](const Tensor& input) {
    return std::ranges::any_of(waiting, [&](const Operation& other) {
      return std::ranges::count(other.outputs, input.uid, &Tensor::uid) != 0;
    });
  };
  std::vector<Operation> sorted;
  while (!waiting.empty()) {
    const auto ready = std::ranges::find_if(waiting, [&](const Operation& one) {
      return std::ranges::none_of(one.inputs, is_pending);
    });
    if (ready == waiting.end()) undefined_behaviour("cuDNN was given a graph with a cycle");
    sorted.push_back(*ready);
    waiting.erase(ready);
  }
  narrow_row_maxima(sorted);
  return sorted;
}

void interpret(const std::vector<Operation>& operations, const Memory& memory) {
  std::map<int64_t, int> readers;
  for (const Operation& operation : operations) {
    for (const Tensor& input : operation.inputs) ++readers[input.uid];
  }
  std::map<int64_t, Value> values;
  for (const Operation& operation : operations) {
    Values in;
    for (const Tensor& input : operation.inputs) {
      if (!values.contains(input.uid))
        values[input.uid] = {input.dims, load<float>(input, memory.at(input.uid))};
      in.push_back(&values[input.uid]);
    }
    std::vector<Floats> results = results_of(operation, in);
    for (size_t k = 0; k < operation.outputs.size(); ++k) {
      const Tensor& output = operation.outputs[k];
      if (std::ssize(results[k]) != count_of(output.dims))
        undefined_behaviour("cuDNN was given a result of the wrong size");
      round_to(output.type, results[k]);
      if (!output.is_virtual) store(output, results[k], memory.at(output.uid));
      values[output.uid] = {output.dims, std::move(results[k])};
    }
    for (const Tensor& input : operation.inputs) {
      if (--readers[input.uid] == 0) values.erase(input.uid);
    }
  }
}

}  // namespace fake_gpu::cudnn
