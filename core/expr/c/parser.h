// Reads C expressions as tensor expressions. docs/reductions.md has the language.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/expr/c/tokens.h"
#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

constexpr int kMaxNesting = 100;

// What the names in a text stand for. A value is a tuple, usually of one.
struct Names {
  std::map<std::string, Exprs> values;  // With "x.size()" for a size.
  std::map<std::string, DType> types;
};

struct Helper;

// A preamble's functions, and the texts that may call them. Each error is a ValueError that gives
// the column.
class CProgram {
 public:
  // `names` are also visible in the functions. Their values may differ in later calls.
  CProgram(Tokens preamble, const Names& names);

  // An expression, or several in braces. With `target`, it follows `target =`.
  Exprs evaluate(const Tokens& text, const Names& names, const std::string& target = "") const;
  // A type, or several with commas between them.
  std::vector<DType> types(const Tokens& text, const Names& names) const;

 private:
  Tokens preamble_;
  std::vector<std::shared_ptr<const Helper>> helpers_;
};

}  // namespace shardwright::internal::te
