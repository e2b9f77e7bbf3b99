// What C's literals, operators and functions mean, as expressions.
#pragma once

#include <optional>
#include <string>

#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

// Each function here throws a ValueError or a TypeError that says what is wrong, but not where.
Expr c_number(const std::string& text);
Expr c_unary(const std::string& sign, const Expr& x);
Expr c_binary(const std::string& sign, const Expr& a, const Expr& b);
Expr c_choice(const Expr& condition, const Expr& a, const Expr& b);

// The constant that C calls `name`, if there is one.
std::optional<Expr> c_constant(const std::string& name);
std::optional<Expr> c_function(const std::string& name, const Exprs& args);
// The type that C calls `words`, which have one space between them, as in "unsigned long".
std::optional<DType> c_type_named(const std::string& words);

}  // namespace shardwright::internal::te
