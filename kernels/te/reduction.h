// Reductions that users write as C expressions. docs/reductions.md is their manual.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/array_view.h"
#include "core/graph/primitive.h"

namespace shardwright {

namespace internal::te {
class Reducing;
}  // namespace internal::te

// In a signature, a part that is absent is the function's.
struct Routine {
  std::optional<std::string> map = std::nullopt;          // Of `in0`.
  std::optional<std::string> combine = std::nullopt;      // Of `a` and `b`.
  std::optional<std::string> final_map = std::nullopt;    // `out0 = ...`, of `a`.
  std::optional<std::string> accumulator = std::nullopt;  // A type. With none, the output's.
};

struct Signature {
  // NOLINTBEGIN(google-explicit-constructor): most are just their types.
  Signature(const char* types) : types(types) {}
  Signature(std::string types, Routine routine = {})
      : types(std::move(types)), routine(std::move(routine)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string types;  // As in "f->d", in NumPy's letters, with E for bfloat16.
  Routine routine;
};

// Numbers that the expressions see by name, as doubles.
using Parameters = std::map<std::string, double>;

struct ReduceOptions {
  std::optional<std::vector<int64_t>> axes = std::nullopt;  // By default, all.
  std::optional<DType> dtype = std::nullopt;
  bool keepdims = false;
  Parameters parameters = {};
};

class ReductionFunc {
 public:
  // Every signature's routine is parsed now. A fault is a ValueError that gives its column.
  ReductionFunc(std::string name, const std::vector<Signature>& signatures, const Routine& routine,
                const std::optional<std::string>& identity = std::nullopt,
                const std::string& preamble = "", Parameters parameters = {});

  const std::string& name() const;

  // To be marked, and applied to a tensor. Any of its dimensions can be cut.
  Primitive primitive(const ReduceOptions& options = {}) const;
  Tensor operator()(const Operand& x, const ReduceOptions& options = {}) const {
    return primitive(options)(x);
  }

  // Computed now, on the device that `x` is on.
  Array operator()(const ArrayView& x, const ReduceOptions& options = {}) const;
  // The same, into a dense array of the type and the shape that `result_of` gives.
  void operator()(const ArrayView& x, const ReduceOptions& options, const ArrayView& out) const;
  std::pair<DType, Shape> result_of(DType dtype, const Shape& shape,
                                    const ReduceOptions& options) const;

 private:
  std::shared_ptr<internal::te::Reducing> state_;
};

inline ReductionFunc create_reduction_func(
    std::string name, const std::vector<Signature>& signatures, const Routine& routine,
    const std::optional<std::string>& identity = std::nullopt, const std::string& preamble = "",
    Parameters parameters = {}) {
  return {std::move(name), signatures, routine, identity, preamble, std::move(parameters)};
}

// "all", "any", "sum", "prod", "mean", "count_nonzero", "nanmean", "nanvar" or "nanstd", with
// NumPy's result types. The last two have the parameter "ddof".
const ReductionFunc& reduction_named(const std::string& name);

}  // namespace shardwright
