// Reading and printing the signatures in ops' declarations.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/op/catalog.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// The names are in the order of Kind.
constexpr std::array<std::string_view, 13> kKindNames = {
    "Tensor", "Operand", "Tensor[]", "Tensor...", "number", "bool",   "int",
    "float",  "str",     "int[]",    "dtype",     "pairs",  "float[]"};

// The parts between the commas that are outside brackets.
std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (char letter : text) {
    depth += static_cast<int>(letter == '(') - static_cast<int>(letter == ')');
    if (letter == ',' && depth == 0) {
      parts.emplace_back();
    } else if (letter != ' ' || !parts.back().empty()) {
      parts.back() += letter;
    }
  }
  if (parts.back().empty()) parts.pop_back();
  return parts;
}

Given parse_default(const std::string& text, Kind kind) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return Attr(text == "True");
  const std::string inside = text.size() < 2 ? "" : text.substr(1, text.size() - 2);
  if (text[0] == '\'') return Attr(inside);
  if (text[0] == '(') {
    Shape numbers;
    for (const std::string& part : split_list(inside)) numbers.push_back(std::stoll(part));
    return Attr(numbers);
  }
  if (kind == Kind::kDType) return Attr(dtype_named(text));
  if (text.find_first_not_of("-0123456789") == std::string::npos) {
    return Attr(int64_t{std::stoll(text)});
  }
  return Attr(std::stod(text));
}

Parameter parse_parameter(const std::string& text) {
  const size_t space = text.find(' ');
  const auto* kind = std::find(kKindNames.begin(), kKindNames.end(), text.substr(0, space));
  if (space == std::string::npos || kind == kKindNames.end()) {
    throw Error(fmt::format("the parameter \"{}\" does not begin with a kind", text));
  }
  const size_t equals = text.find('=');
  const std::string names = text.substr(0, equals).substr(space + 1);
  const size_t colon = names.find(':');
  Parameter parameter{.kind = static_cast<Kind>(kind - kKindNames.begin()),
                      .name = names.substr(0, colon),
                      .target = colon == std::string::npos ? names : names.substr(colon + 1)};
  if (equals != std::string::npos) {
    parameter.fallback_text = text.substr(equals + 1);
    parameter.fallback = parse_default(parameter.fallback_text, parameter.kind);
  }
  return parameter;
}

}  // namespace

std::vector<Parameter> parse_parameters(std::string_view text) {
  std::vector<Parameter> parameters;
  for (const std::string& part : split_list(text)) parameters.push_back(parse_parameter(part));
  return parameters;
}

std::vector<Parameter> inputs_and_settings(const Op& op, Kind kind) {
  std::vector<Parameter> parameters;
  for (const std::string& input : op.input_names) {
    const std::string name = input.substr(0, input.find_first_of(".?"));
    const Kind list = kind == Kind::kTensor ? Kind::kTensors : Kind::kRest;
    if (input.ends_with('?')) {
      parameters.push_back({Kind::kTensor, name, name, Given(), "None"});
    } else {
      parameters.push_back({name == input ? kind : list, name, name});
    }
  }
  for (Parameter& setting : parse_parameters(op.settings_text)) {
    parameters.push_back(std::move(setting));
  }
  return parameters;
}

std::string_view describe(Kind kind) {
  if (kind == Kind::kOperand) return "Tensor | number";
  return kind == Kind::kRest ? "Tensor" : kKindNames.at(static_cast<size_t>(kind));
}

std::string describe(const std::string& name, const Overload& overload) {
  std::vector<std::string> parts;
  for (const Parameter& parameter : overload.parameters) {
    parts.push_back(fmt::format("{}{}: {}{}{}", parameter.kind == Kind::kRest ? "*" : "",
                                parameter.name, describe(parameter.kind),
                                parameter.fallback ? " = " : "", parameter.fallback_text));
  }
  if (overload.reflected) std::swap(parts.at(0), parts.at(1));
  return fmt::format("{}({})", name, fmt::join(parts, ", "));
}

}  // namespace shardwright::internal
