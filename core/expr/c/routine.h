// One signature of a user's reduction, as tensor expressions.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/expr/c/parser.h"

namespace shardwright::internal::te {

struct RoutineText {
  std::string map;
  std::string combine;
  std::string final_map;
  std::optional<std::string> accumulator;
  std::optional<std::string> identity;
  std::string preamble;
};

class TypedRoutine {
 public:
  // `types` is as in "f->d". It is tried once, so that any fault is found now.
  TypedRoutine(const std::string& types, const RoutineText& text,
               const std::map<std::string, double>& parameters);

  // Whether its input type holds every value of `dtype`, by NumPy's rule.
  bool takes(DType dtype) const;
  DType output() const { return output_; }

  // `reduced` has a flag for each dimension of `x`.
  Tensor apply(const Tensor& x, const std::vector<bool>& reduced, bool keepdims,
               const std::map<std::string, double>& parameters) const;

 private:
  Names names_for(int64_t inputs, int64_t outputs,
                  const std::map<std::string, double>& parameters) const;
  Exprs totals(const Expr& element, const Axes& axes, Names names) const;

  DType input_;
  DType output_;
  Tokens map_;
  Tokens combine_;
  Tokens final_map_;
  std::optional<Tokens> identity_;
  std::vector<DType> accumulator_;
  CProgram program_;
};

Shape shape_after(const Shape& shape, const std::vector<bool>& reduced, bool keepdims);

}  // namespace shardwright::internal::te
