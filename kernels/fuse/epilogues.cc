// A library call can add to what its output holds, or start from a bias, for next to nothing.
#include <array>

#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

// The two addends, as the step walks them, if all it does is to add two tensors of its own type.
std::optional<std::array<View, 2>> addends(const Step& step) {
  const Call& call = step.call;
  if (!step.generated() || call.outputs.size() != 1 || !is_contiguous(call.outputs[0])) {
    return std::nullopt;
  }
  const DType dtype = call.outputs[0].dtype;
  const auto term_at = [&](int number) -> const Term& {
    const Term& term = call.body.terms[number];
    const bool widening = dtype == DType::kBFloat16 && term.code == Code::kCast;
    return widening ? call.body.terms[term.args[0]] : term;
  };
  const Term& sum = term_at(call.body.stores[0].value);
  if (sum.code != Code::kAdd) return std::nullopt;
  const Accesses accesses(call);
  std::array<View, 2> result;
  for (int side : {0, 1}) {
    const Term& load = term_at(sum.args[side]);
    if (load.code != Code::kLoad || load.type != dtype) return std::nullopt;
    const std::optional<View> view = accesses.load(load);
    if (!view) return std::nullopt;
    result[side] = coalesced(*view);
  }
  return result;
}

class Folder {
 public:
  explicit Folder(Steps& steps)
      : steps_(steps), writers_(writers(steps)), reads_(read_counts(steps)) {}

  // Folds step `add` into the writer of `result`, if it can, and leaves one of the two empty.
  bool fold(int add, const View& result, const View& other) {
    const int writer = writers_[result.buffer];
    if (writer < 0 || writer == add || !is_only_use_of_all(result)) return false;
    Call& call = steps_.list[writer].call;
    const int sum = steps_.list[add].call.outputs[0].buffer;
    const bool product = call.kind == CallKind::kMatMul;
    if (!product && call.kind != CallKind::kScatterAdd) return false;

    const int64_t width = call.outputs[0].shape.back();
    const bool is_bias = other.strides == Shape{0, 1} && other.shape[1] == width;
    int place = writer;
    if (other.buffer == sum) {
      call.attrs["accumulate"] = true;
    } else if (product && is_bias && call.inputs.size() == 2) {
      call.inputs.push_back(pick(other, {1}));
      place = add;  // The bias may not exist any earlier.
    } else {
      return false;
    }
    call.outputs[0].buffer = sum;
    add_name(call.name, steps_.list[add].call.name);
    steps_.list[add] = {};
    if (place != writer) std::swap(steps_.list[place], steps_.list[writer]);
    writers_[sum] = place;
    return true;
  }

 private:
  bool is_only_use_of_all(const View& view) const {
    return !steps_.kept[view.buffer] && reads_[view.buffer] == 1 && is_contiguous(view) &&
           element_count(view.shape) == element_count(steps_.buffers[view.buffer].shape);
  }

  Steps& steps_;
  std::vector<int> writers_;
  std::vector<int> reads_;
};

}  // namespace

void fold_epilogues(Steps& steps) {
  Folder folder(steps);
  for (int step = 0; step < steps.list.size(); ++step) {
    const auto sides = addends(steps.list[step]);
    if (sides && !folder.fold(step, (*sides)[0], (*sides)[1])) {
      folder.fold(step, (*sides)[1], (*sides)[0]);
    }
  }
}

}  // namespace shardwright::internal::fuse
