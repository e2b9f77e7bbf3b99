// Formulas for one element of a mask or of the scores, as functions of an attention's loops.
//
// Equal formulas have equal numbers (hash consing), and each is simplified as it is made:
//   - Constants fold, and sums and multiples of counters stay affine. A comparison of two affine
//     numbers becomes that of their difference with 0, or a constant if their ranges decide it.
//   - A number that takes only a few constant values is kept as cases: a tree of selects with
//     constants for leaves. Arithmetic on cases moves into the leaves.
//   - A select of bools becomes and, or and not.
// So `(1 - float(m)) * -1e9 > -1e6`, for a bool m, goes by way of `select(m, 1, 0)`,
// `select(m, 0, 1)` and `select(m, 0, -1e9)` to m.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "core/base/array.h"
#include "core/expr/scalar.h"
#include "core/passes/attention/loops.h"

namespace shardwright::internal::masks {

struct Formula {
  // kConstant is `number`, kIndex is `affine`, and kLoad reads `value` at the places `affine`. Any
  // other is that operation on `args`.
  Code code = Code::kConstant;
  DType type = DType::kBool;
  std::array<int, 3> args = {-1, -1, -1};
  Scalar number = {};
  Affine affine = {};
  int value = -1;  // For an operation, the highest value that it loads.
  // The elements of a load, if they are fixed and are the same all along each diagonal.
  const Array* diagonals = nullptr;

  LoopSet loops = 0;         // Those that it varies with.
  bool by_distance = false;  // Whether it is a known function of key - query.
  bool is_trained = false;   // Whether a gradient flows through it.
  int cases = 0;             // Its leaves, if it is a constant or a tree of cases.

  bool is_within(std::initializer_list<Loop> allowed) const {
    return (loops & ~set_of(allowed)) == 0;
  }
};

class Formulas {
 public:
  explicit Formulas(const Extents& extents) : extents_(extents) {}

  const Extents& extents() const { return extents_; }
  // By value, since making a formula moves the others.
  Formula operator[](int id) const { return formulas_[id]; }

  int constant(Scalar number, DType type);
  int number(double value, DType type);
  int truth(bool value) { return number(value ? 1 : 0, DType::kBool); }
  int index(const Affine& affine, DType type = DType::kInt64);
  int load(const Strided& view, DType type, bool is_trained, const Array* diagonals = nullptr);

  // Whether `make` takes an operation with this result type.
  static bool can_make(Code code, DType type);
  int make(Code code, DType type, std::array<int, 3> args);
  // Both arguments have one type, which the result has too unless it is a comparison.
  int binary(Code code, int a, int b);
  int cast(int x, DType type) { return make(Code::kCast, type, {x, -1, -1}); }
  int negation(int x) { return make(Code::kNot, DType::kBool, {x, -1, -1}); }
  int both(int a, int b) { return binary(Code::kAnd, a, b); }
  int select(int condition, int a, int b);

  // The formula as a constant, or as a whole number that is affine in the loops.
  std::optional<double> as_number(int id) const;
  std::optional<Affine> as_affine(int id) const;
  bool is_truth(int id, bool value) const { return as_number(id) == (value ? 1.0 : 0.0); }
  // The different constants that a tree of cases can give.
  std::vector<double> case_values(int id) const;
  bool contains(int id, int part) const;
  // The formula and all its parts, each after its own parts.
  std::vector<int> parts_of(int id) const;

  // The formula with each part for which `change` gives a formula, and not -1, replaced by that.
  int substituted(int id, const std::function<int(int)>& change);
  // What a formula that is `by_distance` gives for key - query = 1 - queries, ..., keys - 1.
  std::vector<Scalar> along_distances(int id) const;

 private:
  int intern(Formula formula);
  bool holds_exactly(const Affine& affine, DType type) const;
  // Each of these gives -1 if none of its rules applies.
  int fold_constants(Code code, DType type, const std::array<int, 3>& args);
  int fold_logic(Code code, DType type, int a, int b);
  int fold_affine(Code code, DType type, int a, int b);
  int fold_neutral(Code code, int a, int b);
  int fold_cases(Code code, DType type, const std::array<int, 3>& args);

  using Key = std::tuple<Code, DType, std::array<int, 3>, uint64_t, int64_t, Affine, int>;
  Extents extents_;
  std::vector<Formula> formulas_;
  std::map<Key, int> numbers_;
};

}  // namespace shardwright::internal::masks
