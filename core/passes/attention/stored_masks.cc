#include "core/passes/attention/stored_masks.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/base/element.h"

namespace shardwright::internal::masks {
namespace {

// Whether `test` holds at every point of the loops from `loop` on. It gets `a` and `b` there.
template <typename Test>
bool holds_everywhere(Affine a, Affine b, const Extents& extents, const Test& test, int loop = 0) {
  while (loop < kLoops && a.steps[loop] == 0) ++loop;
  if (loop == kLoops) return test(a.offset, b.offset);
  for (int64_t i = 0; i < extents[loop]; ++i) {
    if (!holds_everywhere(a, b, extents, test, loop + 1)) return false;
    a.offset += a.steps[loop];
    b.offset += b.steps[loop];
  }
  return true;
}

// Whether one more step of each of `loops` always leads to the same bits.
bool repeats_along(const Array& array, Affine at, std::initializer_list<Loop> loops,
                   Extents extents) {
  Affine next = at;
  for (const Loop loop : loops) {
    next.offset += at.steps[loop];
    --extents[loop];
  }
  // Adjacent elements are compared in one go.
  const auto width = static_cast<int64_t>(size_of(array.dtype()));
  int64_t run = width;
  if (const auto inner = std::ranges::find(at.steps, 1); inner != at.steps.end()) {
    run *= extents[inner - at.steps.begin()];
    *inner = 0;
  }
  const std::byte* bytes = array.bytes().data();
  return holds_everywhere(at, next, extents, [&](int64_t one, int64_t other) {
    return std::memcmp(bytes + one * width, bytes + other * width, run) == 0;
  });
}

std::optional<Affine> as_counter(const Array& array, const Affine& at, const Extents& extents) {
  const auto whole_at = [&](int64_t place) {
    const double value = array.get(place);
    return std::abs(value) < 0x1p30 ? static_cast<int64_t>(value) : 0;
  };
  Affine counter{whole_at(at.offset)};
  for (int loop = 0; loop < kLoops; ++loop)
    counter.steps[loop] = whole_at(at.offset + at.steps[loop]) - counter.offset;
  const auto agrees = [&](int64_t place, int64_t number) {
    return array.get(place) == static_cast<double>(number);
  };
  return holds_everywhere(at, counter, extents, agrees) ? std::optional(counter) : std::nullopt;
}

// An additive mask has two values, and is a choice between them.
int as_two_cases(int load, Formulas& formulas) {
  const std::vector<Scalar> values = formulas.along_distances(load);
  const double first = values[0].real;
  const auto other = std::ranges::find_if(values, [&](Scalar x) { return x.real != first; });
  const auto is_either = [&](Scalar x) { return x.real == first || x.real == other->real; };
  if (other == values.end() || !std::ranges::all_of(values, is_either)) return load;
  const DType type = formulas[load].type;
  const int one = formulas.number(first, type);
  return formulas.select(formulas.binary(Code::kEqual, load, one), one,
                         formulas.number(other->real, type));
}

}  // namespace

int formula_of_array(const Array& array, Strided view, Formulas& formulas) {
  const Extents& extents = formulas.extents();
  const DType type = array.dtype();
  Affine& at = view.at;
  for (const Loop loop : {kBatch, kHead, kGroup, kQuery, kKey, kFeature}) {
    if (at.steps[loop] != 0 && repeats_along(array, at, {loop}, extents)) at.steps[loop] = 0;
  }
  if (at.loops() == 0) {
    return formulas.constant(
        is_float(type) ? of_real(array.get(at.offset))
                       : of_integer(load_element<int64_t>(type, array.bytes().data(), at.offset)),
        type);
  }
  if (at.loops() == set_of({kQuery, kKey}) && repeats_along(array, at, {kQuery, kKey}, extents)) {
    const int load = formulas.load(view, type, false, &array);
    return is_float(type) ? as_two_cases(load, formulas) : load;
  }
  const std::optional<Affine> counter =
      type == DType::kBool ? std::nullopt : as_counter(array, at, extents);
  return counter ? formulas.index(*counter, type) : formulas.load(view, type, false);
}

}  // namespace shardwright::internal::masks
