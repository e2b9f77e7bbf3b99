// RNN, GRU and LSTM, written out step by step.
#include <fmt/format.h>
#include <strings.h>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

constexpr int64_t kMostSteps = 4096;

// One direction's weights and activations.
class Cell {
 public:
  Cell(Use& n, int64_t direction, int64_t gates, const std::vector<std::string>& usual)
      : n_(n), gates_(gates), recurrent_(slice_at(n[2], 0, direction)), clip_(n.get("clip", 0.0)) {
    const auto names = n.get<std::vector<std::string>>("activations", {});
    for (size_t i = 0; i < usual.size(); ++i) {
      const size_t place = direction * usual.size() + i;
      activations_.push_back(place < names.size() ? names[place] : usual[i]);
    }
    if (n.has(3)) biases_ = ops::split(slice_at(n[3], 0, direction), 2);
    if (n.has(7)) peepholes_ = ops::split(slice_at(n[7], 0, direction), 3);
    input_ = slice_at(n[1], 0, direction);
  }

  // What the input adds to the gates, for all steps at once.
  Tensor projected(const Tensor& x) const {
    return biases_.empty() ? ops::linear(x, input_) : ops::linear(x, input_, biases_[0]);
  }

  Tensors step(const Tensor& given, const Tensors& state) const {
    if (gates_ == 1) return {activated(0, given + carried(state[0], 0, 1))};
    return gates_ == 3 ? gru_step(ops::split(given, 3, 1), state[0]) : lstm_step(given, state);
  }

 private:
  Tensor activated(size_t number, const Tensor& given) const {
    const Tensor x = clip_ > 0 ? ops::clip(given, -clip_, clip_) : given;
    const auto is = [&](const char* name) {
      return strcasecmp(activations_[number].c_str(), name) == 0;
    };
    if (is("Sigmoid")) return ops::sigmoid(x);
    if (is("Tanh")) return ops::tanh(x);
    require(is("Relu"),
            fmt::format("its activation {} is not supported. Sigmoid, Tanh and Relu are",
                        activations_[number]));
    return ops::relu(x);
  }

  // What the state adds to `count` gates.
  Tensor carried(const Tensor& h, int64_t first, int64_t count) const {
    const int64_t size = h.shape()[1];
    const auto part = [&](const Tensor& x) {
      return ops::narrow(x, 0, first * size, count * size);
    };
    return biases_.empty() ? ops::linear(h, part(recurrent_))
                           : ops::linear(h, part(recurrent_), part(biases_[1]));
  }

  Tensors gru_step(const Tensors& given, const Tensor& h) const {
    const Tensors own = ops::split(carried(h, 0, 2), 2, 1);
    const Tensor update = activated(0, given[0] + own[0]);
    const Tensor reset = activated(0, given[1] + own[1]);
    const Tensor recurrent =
        n_.flag("linear_before_reset") ? reset * carried(h, 2, 1) : carried(reset * h, 2, 1);
    return {(1 - update) * activated(1, given[2] + recurrent) + update * h};
  }

  // The gates are input, output, forget and cell.
  Tensors lstm_step(const Tensor& given, const Tensors& state) const {
    const Tensors sums = ops::split(given + carried(state[0], 0, 4), 4, 1);
    const auto gate = [&](size_t number, const Tensor& c) {
      return activated(0,
                       peepholes_.empty() ? sums[number] : sums[number] + peepholes_[number] * c);
    };
    const Tensor input = gate(0, state[1]);
    const Tensor forget = n_.flag("input_forget") ? 1 - input : gate(2, state[1]);
    const Tensor c = forget * state[1] + input * activated(1, sums[3]);
    require(clip_ == 0, "a clip is not supported, as runtimes differ on it");
    return {gate(1, c) * activated(2, c), c};
  }

  Use& n_;
  int64_t gates_;
  Tensor input_;
  Tensor recurrent_;
  double clip_;
  std::vector<std::string> activations_;
  Tensors biases_;
  Tensors peepholes_;
};

Tensors recur(Use& n, int64_t gates, const std::vector<std::string>& activations) {
  n.ignore("hidden_size");
  require(n[0].ndim() == 3 && n[2].ndim() == 3, "its inputs X and R must have three dimensions");
  const std::string direction = n.choice("direction", {"forward", "reverse", "bidirectional"});
  // Where the steps are in X and Y, and the directions in a state.
  const int64_t axis = n.flag("layout") ? 1 : 0;
  const int64_t steps = checked_count("the number of steps", n[0].shape()[axis], 1, kMostSteps);
  std::vector<Tensors> results(gates == 4 ? 3 : 2);
  for (int64_t d = 0; d < (direction == "bidirectional" ? 2 : 1); ++d) {
    const Cell cell(n, d, gates, activations);
    Tensors state;
    for (size_t slot = 5; slot < 4 + results.size(); ++slot)
      state.push_back(
          n.has(slot) ? slice_at(n[slot], axis, d)
                      : n.graph.full({n[0].shape()[1 - axis], n[2].shape()[2]}, 0, n[0].dtype()));
    const Tensors given = ops::unstack(cell.projected(n[0]), axis);
    Tensors outputs(steps);
    for (int64_t turn = 0; turn < steps; ++turn) {
      const int64_t t = d == 1 || direction == "reverse" ? steps - 1 - turn : turn;
      const Tensors next = cell.step(given[t], state);
      const Tensor goes_on = n.has(4) ? ops::expand_dims(n[4] > t, 1) : Tensor();
      outputs[t] = goes_on ? ops::where(goes_on, next[0], 0) : next[0];
      for (size_t k = 0; k < state.size(); ++k)
        state[k] = goes_on ? ops::where(goes_on, next[k], state[k]) : next[k];
    }
    results[0].push_back(ops::stack(outputs, axis));
    for (size_t k = 0; k < state.size(); ++k) results[k + 1].push_back(state[k]);
  }
  Tensors stacked;
  for (const Tensors& parts : results)
    stacked.push_back(ops::stack(parts, stacked.empty() ? axis + 1 : axis));
  return stacked;
}

}  // namespace

void declare_recurrent(Operators& add) {
  add(
      "RNN", [](Use& n) { return recur(n, 1, {"Tanh"}); }, 7);
  add(
      "GRU",
      [](Use& n) {
        return recur(n, 3, {"Sigmoid", "Tanh"});
      },
      7);
  add(
      "LSTM",
      [](Use& n) {
        return recur(n, 4, {"Sigmoid", "Tanh", "Tanh"});
      },
      7);
}

}  // namespace shardwright::internal::onnx
