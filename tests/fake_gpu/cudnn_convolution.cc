// A convolution as a matmul over unfolded windows (im2col). For one image and one group,
// y[outputs, positions] = w[outputs, channels x taps] windows[channels x taps, positions].
#include <algorithm>
#include <cmath>

#include "tests/fake_gpu/cudnn_graph.h"
#include "tests/fake_gpu/fake.h"
#include "tests/fake_gpu/tf32.h"

namespace fake_gpu::cudnn {
namespace {

// Which of x, w and y an operation computes, and the attributes of its other settings.
struct Form {
  size_t result;
  Attribute settings;
  Attribute alpha;
  Attribute beta;
};
constexpr size_t kX = 0;
constexpr size_t kW = 1;
constexpr size_t kY = 2;

const std::map<cudnnBackendDescriptorType_t, Form>& forms() {
  static const std::map<cudnnBackendDescriptorType_t, Form> kForms = {
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       {kY, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       {kX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       {kW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}}};
  return kForms;
}

// For each tap of the filter and each position of y, the place in one channel of x that it reads,
// or -1 in the padding.
Sizes places_read(const Descriptor& settings, const Sizes& x, const Sizes& w, const Sizes& y) {
  const Sizes& padding = settings.integers.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  const Sizes& strides = settings.integers.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  const Sizes& dilations = settings.integers.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  const bool flips = settings.integer(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CONVOLUTION;
  const size_t rank = padding.size();
  Sizes loops(w.begin() + 2, w.end());
  loops.insert(loops.end(), y.begin() + 2, y.end());
  loops.push_back(1);
  Sizes places;
  for_each_row(loops, [&](const Sizes& index) {
    int64_t place = 0;
    for (size_t d = 0; d < rank && place >= 0; ++d) {
      const int64_t tap = flips ? w[2 + d] - 1 - index[d] : index[d];
      const int64_t at = index[rank + d] * strides[d] + tap * dilations[d] - padding[d];
      place = at < 0 || at >= x[2 + d] ? -1 : place * x[2 + d] + at;
    }
    places.push_back(place);
  });
  return places;
}

template <typename T>
void convolve_as(const Operation& operation, const Form& form, const Memory& memory, bool tf32) {
  std::vector<Tensor> tensors = operation.inputs;
  tensors.insert(tensors.begin() + static_cast<int>(form.result), operation.outputs[0]);
  std::vector<std::vector<T>> values;
  for (const Tensor& tensor : tensors) {
    values.push_back(values.size() == form.result ? std::vector<T>(count_of(tensor.dims))
                                                  : load<T>(tensor, memory.at(tensor.uid)));
    if (tf32) std::ranges::transform(values.back(), values.back().begin(), round_to_tf32);
  }
  const int64_t batch = tensors[kX].dims[0];
  const int64_t channels = tensors[kW].dims[1];
  const int64_t groups = tensors[kX].dims[1] / channels;
  const int64_t outputs = tensors[kW].dims[0] / groups;
  const int64_t pixels = std::ssize(values[kX]) / (batch * groups * channels);
  const int64_t positions = std::ssize(values[kY]) / (batch * groups * outputs);
  const int64_t depth = std::ssize(values[kW]) / (groups * outputs);
  const Sizes places = places_read(operation.descriptor->child(form.settings), tensors[kX].dims,
                                   tensors[kW].dims, tensors[kY].dims);
  std::vector<T> windows(depth * positions);
  for (int64_t part = 0; part < batch * groups; ++part) {
    T* x = &values[kX][part * channels * pixels];
    T* w = &values[kW][part % groups * outputs * depth];
    T* y = &values[kY][part * outputs * positions];
    if (form.result == kX) multiply(depth, positions, outputs, w, true, y, false, windows.data());
    T* window = windows.data();
    for (int64_t channel = 0; channel < channels; ++channel, x += pixels) {
      for (const int64_t place : places) {
        if (form.result != kX) *window = place < 0 ? 0 : x[place];
        if (form.result == kX && place >= 0) x[place] += *window;
        ++window;
      }
    }
    if (form.result == kY) multiply(outputs, positions, depth, w, false, windows.data(), false, y);
    if (form.result == kW)
      multiply(outputs, depth, positions, y, false, windows.data(), true, w, /*accumulate=*/true);
  }
  store(tensors[form.result], values[form.result], memory.at(tensors[form.result].uid));
}

}  // namespace

bool is_convolution(const Operation& operation) {
  return forms().contains(operation.descriptor->type);
}

void convolve(const Operation& operation, const Memory& memory, bool on_tensor_cores) {
  const Descriptor& descriptor = *operation.descriptor;
  const Form& form = forms().at(descriptor.type);
  if (descriptor.real(form.alpha, 1) != 1 || descriptor.real(form.beta, 0) != 0)
    undefined_behaviour("the cuDNN stand-in convolves only with an alpha of 1 and a beta of 0");
  const int64_t sums = descriptor.child(form.settings).integer(CUDNN_ATTR_CONVOLUTION_COMP_TYPE);
  for (const Attribute scale : {form.alpha, form.beta}) {
    if (descriptor.types.contains(scale) &&
        (descriptor.types.at(scale) == CUDNN_TYPE_DOUBLE) != (sums == CUDNN_DATA_DOUBLE))
      undefined_behaviour("cuDNN's alpha and beta are doubles for float64, and floats otherwise");
  }
  if (sums == CUDNN_DATA_DOUBLE) return convolve_as<double>(operation, form, memory, false);
  convolve_as<float>(operation, form, memory,
                     on_tensor_cores && operation.inputs[0].type == CUDNN_DATA_FLOAT);
}

}  // namespace fake_gpu::cudnn
