#include "core/expr/c/routine.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/expr/te/folding.h"

namespace shardwright::internal::te {
namespace {

DType type_in(std::string types, size_t side) {
  constexpr std::string_view kLetters = "?BbHhIiLleEfd";  // In the order of DType.
  std::erase(types, ' ');
  const bool is_formed = types.size() == 4 && types.compare(1, 2, "->") == 0;
  const char letter = is_formed ? types[3 * side] : ' ';
  const size_t number = kLetters.find(letter == 'q' ? 'l' : letter == 'Q' ? 'L' : letter);
  if (number != std::string_view::npos) return static_cast<DType>(number);
  throw ValueError(fmt::format(
      "the signature \"{:.40}\" must be two of the letters {}qQ, as in \"f->d\"", types, kLetters));
}

Exprs as_types(Exprs values, const std::vector<DType>& types, const Tokens& text) {
  if (values.size() != types.size())
    text.refuse(text[0].at,
                fmt::format("it gives {} value(s), and must give {}", values.size(), types.size()));
  for (size_t k = 0; k < values.size(); ++k) values[k] = values[k].astype(types[k]);
  return values;
}

}  // namespace

TypedRoutine::TypedRoutine(const std::string& types, const RoutineText& text,
                           const std::map<std::string, double>& parameters)
    : input_(type_in(types, 0)),
      output_(type_in(types, 1)),
      map_("the map", text.map),
      combine_("the combining expression", text.combine),
      final_map_("the final map", text.final_map),
      identity_(text.identity ? std::optional(Tokens("the identity", *text.identity))
                              : std::nullopt),
      accumulator_{widen(output_)},
      program_(Tokens("the preamble", text.preamble), names_for(2, 1, parameters)) {
  if (text.accumulator)
    accumulator_ = program_.types(Tokens("the accumulator's type", *text.accumulator),
                                  names_for(2, 1, parameters));
  for (DType& type : accumulator_) type = widen(type);
  apply(shardwright::te::placeholder({2}, input_), {true}, false, parameters);
}

bool TypedRoutine::takes(DType dtype) const {
  if (dtype == input_ || dtype == DType::kBool) return true;
  if (is_float(input_)) return size_of(input_) > size_of(dtype) || input_ == DType::kFloat64;
  return is_integer(dtype) && is_integer(input_) && size_of(input_) > size_of(dtype) &&
         (is_unsigned(dtype) || !is_unsigned(input_));
}

Names TypedRoutine::names_for(int64_t inputs, int64_t outputs,
                              const std::map<std::string, double>& parameters) const {
  Names names;
  for (const auto& [name, value] : parameters)
    names.values[name] = {Expr(value).astype(DType::kFloat64)};
  names.values["_in_ind.size()"] = {Expr(inputs).astype(DType::kInt64)};
  names.values["_out_ind.size()"] = {Expr(outputs).astype(DType::kInt64)};
  names.types = {{"type_in0_raw", input_},
                 {"type_in0_data", input_},
                 {"type_out0_raw", output_},
                 {"type_out0_data", output_},
                 {"_type_reduce", accumulator_[0]}};
  return names;
}

Exprs TypedRoutine::totals(const Expr& element, const Axes& axes, Names names) const {
  std::optional<Exprs> identities;
  if (identity_)
    identities = as_types(program_.evaluate(*identity_, names), accumulator_, *identity_);
  const Combine combine = [&, seen = names](const Exprs& a, const Exprs& b) mutable {
    seen.values["a"] = a;
    seen.values["b"] = b;
    return as_types(program_.evaluate(combine_, seen), accumulator_, combine_);
  };
  // Where `dtype` chose the signature, its input type may not hold the element.
  names.values["in0"] = {takes(element.dtype()) ? element.astype(input_) : element};
  return fold_from(combine, identities,
                   as_types(program_.evaluate(map_, names), accumulator_, map_), axes);
}

Tensor TypedRoutine::apply(const Tensor& x, const std::vector<bool>& reduced, bool keepdims,
                           const std::map<std::string, double>& parameters) const {
  const Shape shape = shape_after(x.shape(), reduced, keepdims);
  Names names = names_for(element_count(x.shape()), element_count(shape), parameters);
  return shardwright::te::compute(
      shape,
      [&](const Axes& remaining) {
        Exprs at;
        Axes folded;
        auto next = remaining.begin();
        for (size_t d = 0; d < reduced.size(); ++d) {
          at.push_back(reduced[d] ? folded.emplace_back(shardwright::te::reduce_axis(x.shape()[d]))
                                  : *next);
          if (keepdims || !reduced[d]) ++next;
        }
        Exprs total = totals(x(at), folded, names);
        names.values["a"] = std::move(total);
        return as_types(program_.evaluate(final_map_, names, "out0"), {output_}, final_map_)[0];
      },
      "out");
}

Shape shape_after(const Shape& shape, const std::vector<bool>& reduced, bool keepdims) {
  Shape result;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (keepdims || !reduced[d]) result.push_back(reduced[d] ? 1 : shape[d]);
  }
  return result;
}

}  // namespace shardwright::internal::te
