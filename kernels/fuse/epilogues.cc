// Epilogue fusion. A library call can add a bias, or add to what its output already holds, at
// almost no cost. So `t = a @ b; grad = grad + t` becomes one matmul with the attribute
// "accumulate", and so does each matmul but the first in `y = x @ w + h @ b`.
#include <algorithm>
#include <array>
#include <map>

#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"

namespace shardwright::internal::fuse {
namespace {

// The two addends, as the step walks them, if all it does is to add two tensors in its own type or,
// for bfloat16, in float32.
std::optional<std::array<View, 2>> addends(const Step& step) {
  const Call& call = step.call;
  if (!step.generated() || call.outputs.size() != 1 || !is_contiguous(call.outputs[0])) {
    return std::nullopt;
  }
  const bool narrow = call.outputs[0].dtype == DType::kBFloat16;
  const auto term_at = [&](int number) -> const Term& {
    const Term& term = call.body.terms[number];
    return narrow && term.code == Code::kCast ? call.body.terms[term.args[0]] : term;
  };
  const Term& sum = term_at(call.body.stores[0].value);
  if (sum.code != Code::kAdd) return std::nullopt;
  const Accesses accesses(call);
  std::array<View, 2> result;
  for (int side : {0, 1}) {
    const Term& load = term_at(sum.args[side]);
    const std::optional<View> view = load.code == Code::kLoad ? accesses.load(load) : std::nullopt;
    if (!view) return std::nullopt;
    result[side] = coalesced(*view);
  }
  return result;
}

// Marks a matmul whose last input is an earlier one's result, which it adds to its own.
constexpr const char* kChained = "chained";
// Marks a matmul of a gradient. Only sums of those are reordered, as a forward sum must have the
// same bits whichever of its terms are saved or recomputed.
constexpr const char* kOfGradient = "gradient";

// Whether only one step reads a buffer, and reads it whole and in order through this view.
bool is_sole_read(const Steps& steps, const std::vector<int>& reads, const View& view) {
  return !steps.live_out[view.buffer] && reads[view.buffer] == 1 && is_contiguous(view) &&
         element_count(view.shape) == element_count(steps.buffers[view.buffer].shape);
}

// Follows trees of additions from their leaves. Where both sides of one hold a matmul's result,
// the earlier matmul leaves the tree and becomes an input of the later. So (m1 + t) + m2 becomes
// t + m2, in which m2 adds to m1.
class SumChainer {
 public:
  explicit SumChainer(Steps& steps)
      : steps_(steps), writers_(writers(steps)), reads_(read_counts(steps)) {}

  void run() {
    for (int add = 0; add < std::ssize(steps_.list); ++add) {
      const auto sides = addends(steps_.list[add]);
      // In s + s, whatever is added to a matmul within s would count twice.
      if (!sides || (*sides)[0].buffer == (*sides)[1].buffer) continue;
      const int sum = steps_.list[add].call.outputs[0].buffer;
      std::optional<Leaf> early = leaf_in((*sides)[0], add);
      std::optional<Leaf> late = leaf_in((*sides)[1], add);
      if (!late || (early && early->matmul > late->matmul)) std::swap(early, late);
      if (!late) continue;
      if (early) chain(*early, *late);
      if (has_flag(call_at(late->matmul), kOfGradient)) leaves_[sum] = *late;
    }
  }

 private:
  // A matmul whose result only goes into a sum, and the step that adds it.
  struct Leaf {
    int matmul;
    int add;
  };

  Call& call_at(int step) { return steps_.list[step].call; }

  bool is_private_to(const View& side, int add) {
    return writers_[side.buffer] >= 0 && side.dtype == call_at(add).outputs[0].dtype &&
           is_sole_read(steps_, reads_, side);
  }

  std::optional<Leaf> leaf_in(const View& side, int add) {
    if (!is_private_to(side, add)) return std::nullopt;
    const int writer = writers_[side.buffer];
    if (call_at(writer).kind == CallKind::kMatMul && is_contiguous(call_at(writer).outputs[0]))
      return Leaf{writer, add};
    const auto found = leaves_.find(side.buffer);
    return found == leaves_.end() ? std::nullopt : std::optional(found->second);
  }

  void chain(const Leaf& early, const Leaf& late) {
    int first = late.matmul;
    while (has_flag(call_at(first), kChained))
      first = writers_[call_at(first).inputs.back().buffer];
    const auto sides = addends(steps_.list[early.add]);
    const View result = call_at(early.matmul).outputs[0];
    const bool reorders = first != late.matmul && !has_flag(call_at(first), kOfGradient);
    if (first < early.matmul || reorders || !sides ||
        std::ranges::count(*sides, result.buffer, &View::buffer) != 1)
      return;
    const View rest = (*sides)[(*sides)[0].buffer == result.buffer ? 1 : 0];
    call_at(first).inputs.push_back(result);
    call_at(first).attrs[kChained] = true;

    // What is left of the earlier one's addition is a copy, which its other writer may save.
    Call& add = call_at(early.add);
    const int sum = add.outputs[0].buffer;
    if (!is_private_to(rest, early.add)) {
      std::string name = std::move(add.name);
      add = coalesce(conversion(rest, dense_view(sum, {result.dtype, rest.shape})));
      add.name = std::move(name);
      return;
    }
    writers_[sum] = writers_[rest.buffer];
    Call& writer = call_at(writers_[sum]);
    for (View& output : writer.outputs) {
      if (output.buffer == rest.buffer) output.buffer = sum;
    }
    add_name(writer.name, add.name);
    steps_.list[early.add] = {};
  }

  Steps& steps_;
  std::vector<int> writers_;
  std::vector<int> reads_;
  std::map<int, Leaf> leaves_;  // By the buffer of a sum.
};

// Step `add` writes `sum` = the whole result of library call `writer` + `other`.
struct Addition {
  int add;
  int writer;
  View sum;
  View other;
};

// A step that is folded away is left empty.
class EpilogueFolder {
 public:
  using Fold = bool (EpilogueFolder::*)(const Addition&);

  explicit EpilogueFolder(Steps& steps)
      : steps_(steps), writers_(writers(steps)), reads_(read_counts(steps)) {}

  void run(std::initializer_list<Fold> folds) {
    for (int add = 0; add < steps_.list.size(); ++add) {
      for (const Fold fold : folds) {
        for (const Addition& addition : additions(add)) {
          if ((this->*fold)(addition)) break;
        }
      }
    }
  }

  bool into_accumulator(const Addition& addition) {
    if (addition.other.buffer != addition.sum.buffer) return false;
    absorb(addition).attrs["accumulate"] = true;
    return true;
  }

  bool as_bias(const Addition& addition) {
    if (!is_bias(addition) || addition.other.dtype != addition.sum.dtype) return false;
    absorb(addition).inputs.push_back(pick(addition.other, {1}));
    // The bias may not exist any earlier.
    std::swap(steps_.list[addition.add], steps_.list[addition.writer]);
    writers_[addition.sum.buffer] = addition.add;
    return true;
  }

  // Rounds a float32 bias for a bfloat16 matmul, as PyTorch's mixed precision does.
  bool as_rounded_bias(const Addition& addition) {
    if (!is_bias(addition) || writers_[addition.other.buffer] > addition.writer) return false;
    const View wide = pick(addition.other, {1});
    const TensorType type{addition.sum.dtype, wide.shape};
    const View rounded = dense_view(static_cast<int>(steps_.buffers.size()), type);
    steps_.buffers.push_back(type);
    steps_.live_out.push_back(false);
    const View bias{rounded.buffer, rounded.dtype, 0, addition.other.shape, {0, 1}};
    as_bias({addition.add, addition.writer, addition.sum, bias});
    Call& rounding = steps_.list[addition.writer].call = coalesce(conversion(wide, rounded));
    rounding.name = steps_.list[addition.add].call.name;
    return true;
  }

  // An earlier step writes the other addend where the sum belongs.
  bool onto_earlier_result(const Addition& addition) {
    const View& other = addition.other;
    const int earlier = writers_[other.buffer];
    if (earlier < 0 || earlier >= addition.writer || other.dtype != addition.sum.dtype ||
        !is_only_use_of_all(other)) {
      return false;
    }
    const Call& first = steps_.list[earlier].call;
    if (first.kind == CallKind::kTransfer && !first.attrs.contains(kLoopAttr)) return false;
    for (View& output : steps_.list[earlier].call.outputs) {
      if (output.buffer == other.buffer) output.buffer = addition.sum.buffer;
    }
    absorb(addition).attrs["accumulate"] = true;
    ++reads_[addition.sum.buffer];  // By the library call, so no later fold moves it.
    return true;
  }

 private:
  std::vector<Addition> additions(int add) const {
    std::vector<Addition> found;
    const auto sides = addends(steps_.list[add]);
    for (int side = 0; sides && side < 2; ++side) {
      const View& result = (*sides)[side];
      const View& sum = steps_.list[add].call.outputs[0];
      const int writer = writers_[result.buffer];
      if (writer < 0 || result.dtype != sum.dtype || !is_only_use_of_all(result)) continue;
      const Call& call = steps_.list[writer].call;
      const LibraryCallEntry* entry = entry_of(call);
      if (entry != nullptr && entry->can_accumulate != nullptr && entry->can_accumulate(call) &&
          !has_flag(call, kChained)) {
        found.push_back({add, writer, sum, (*sides)[1 - side]});
      }
    }
    return found;
  }

  bool is_only_use_of_all(const View& view) const { return is_sole_read(steps_, reads_, view); }

  bool is_bias(const Addition& addition) const {
    const Call& call = steps_.list[addition.writer].call;
    return call.kind == CallKind::kMatMul && call.inputs.size() == 2 &&
           addition.other.strides == Shape{0, 1} &&
           addition.other.shape[1] == call.outputs[0].shape.back();
  }

  // Makes the library call the writer of the sum, and returns it.
  Call& absorb(const Addition& addition) {
    Call& call = steps_.list[addition.writer].call;
    call.outputs[0].buffer = addition.sum.buffer;
    add_name(call.name, steps_.list[addition.add].call.name);
    steps_.list[addition.add] = {};
    writers_[addition.sum.buffer] = addition.writer;
    return call;
  }

  Steps& steps_;
  std::vector<int> writers_;
  std::vector<int> reads_;
};

}  // namespace

void fold_epilogues(Steps& steps) {
  EpilogueFolder(steps).run({&EpilogueFolder::into_accumulator, &EpilogueFolder::as_bias,
                             &EpilogueFolder::as_rounded_bias});
}

void chain_matmul_sums(Steps& steps) { SumChainer(steps).run(); }

void accumulate_matmul_sums(Steps& steps) {
  std::map<int, int> sums;  // For the result of each matmul in a chain, that of the last.
  for (auto step = steps.list.rbegin(); step != steps.list.rend(); ++step) {
    Call& call = step->call;
    if (call.kind != CallKind::kMatMul) continue;
    call.attrs.erase(kOfGradient);
    if (const auto sum = sums.find(call.outputs[0].buffer); sum != sums.end())
      call.outputs[0].buffer = sum->second;
    if (call.attrs.erase(kChained) == 0) continue;
    sums[call.inputs.back().buffer] = call.outputs[0].buffer;
    call.inputs.pop_back();
    call.attrs["accumulate"] = true;
  }
}

void fold_lone_additions(Steps& steps) {
  EpilogueFolder(steps).run({&EpilogueFolder::as_bias, &EpilogueFolder::as_rounded_bias,
                             &EpilogueFolder::onto_earlier_result});
}

}  // namespace shardwright::internal::fuse
