// Choosing the overload that a call's arguments fit, and applying its op.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>

#include "core/op/catalog.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

bool is_none(const Given& argument) { return std::holds_alternative<std::monostate>(argument); }

template <typename T>
const T* get_attr(const Given& argument) {
  return std::get_if<T>(std::get_if<Attr>(&argument));
}

std::string type_of(const Given& argument) {
  constexpr std::array kAttrTypes = {"bool",  "int",   "float",           "str",
                                     "int[]", "dtype", "int above 2**63", "float[]"};
  static_assert(kAttrTypes.size() == std::variant_size_v<Attr>);
  if (const auto* value = std::get_if<Attr>(&argument)) return kAttrTypes.at(value->index());
  if (const auto* foreign = std::get_if<Foreign>(&argument)) return foreign->type;
  if (is_none(argument)) return "None";
  if (std::holds_alternative<Pairs>(argument)) return "pairs";
  return std::holds_alternative<Tensor>(argument) ? "Tensor" : "Tensor[]";
}

std::optional<Operand> as_number(const Given& argument, Location at) {
  if (const auto* value = get_attr<bool>(argument)) return Operand(*value, at);
  if (const auto* value = get_attr<int64_t>(argument)) return Operand(*value, at);
  if (const auto* value = get_attr<uint64_t>(argument)) return Operand(*value, at);
  if (const auto* value = get_attr<double>(argument)) return Operand(*value, at);
  return std::nullopt;
}

std::optional<std::vector<Operand>> as_inputs(Kind kind, const Given& argument, Location at) {
  std::vector<Operand> inputs;
  if (kind == Kind::kTensors || kind == Kind::kRest) {
    const auto* list = std::get_if<Tensors>(&argument);
    if (list == nullptr || list->empty()) return std::nullopt;
    for (const Tensor& tensor : *list) inputs.emplace_back(tensor, at);
  } else if (const auto* tensor = std::get_if<Tensor>(&argument)) {
    inputs.emplace_back(*tensor, at);
  } else if (const auto number = as_number(argument, at); number && kind == Kind::kOperand) {
    inputs.push_back(*number);
  } else {
    return std::nullopt;
  }
  return inputs;
}

// What becomes of a setting that the call leaves out.
enum class Absent : uint8_t {
  kDefaultOrMisfit,
  kDefaultOrUnset,  // A constructor's, which may still come with the inputs.
  kUnset,           // An instance's, which its constructor has seen to.
};

// A call's arguments, handed out to one overload's parameters.
class Match {
 public:
  Match(const Overload& overload, const Arguments& arguments, Absent absent)
      : op_(*overload.op), location_(arguments.location) {
    for (const Given& argument : arguments.positional) positional_.push_back(&argument);
    for (const auto& entry : arguments.named) named_.push_back(&entry);
    if (overload.reflected && positional_.size() > 1) std::swap(positional_[0], positional_[1]);
    for (const Parameter& parameter : overload.parameters) {
      if (fits()) fill(parameter, &parameter == &overload.parameters.back(), absent);
    }
    if (fits() && !inputs_.empty() && inputs_.rbegin()->first >= inputs_.size()) {
      note_skipped_inputs();
    }
    for (const Given* argument : positional_) {
      if (fits() && !is_none(*argument)) misfit_ = "there are too many arguments";
    }
    for (const Named* entry : named_) {
      if (fits() && !is_none(entry->second)) {
        misfit_ = fmt::format("`{}` is unknown, or is given twice", entry->first);
      }
    }
  }

  bool fits() const { return misfit_.empty(); }
  const std::string& misfit() const { return misfit_; }
  const Attrs& attrs() const { return attrs_; }

  std::vector<Operand> inputs() const {
    std::vector<Operand> all;
    for (const auto& [slot, operands] : inputs_) {
      all.insert(all.end(), operands.begin(), operands.end());
    }
    return all;
  }

 private:
  using Named = std::pair<std::string, Given>;

  void note_skipped_inputs() {
    if (!op_.is(kSkipsInputs)) {
      misfit_ = "an optional tensor is given without the one before it";
      return;
    }
    int64_t skipped = 0;
    for (size_t slot = 0; slot < inputs_.rbegin()->first; ++slot) {
      if (!inputs_.contains(slot)) skipped |= int64_t{1} << slot;
    }
    attrs_[kSkippedInputsAttr] = skipped;
  }

  // A setting may come by position straight after any of the inputs of an op that skips some.
  bool is_passed_over(const Parameter& parameter) const {
    return op_.is(kSkipsInputs) && parameter.kind == Kind::kTensor && parameter.fallback &&
           !is_none(*positional_.front()) && !std::holds_alternative<Tensor>(*positional_.front());
  }

  // The next positional arguments, while they are of type T, as one list.
  template <typename T, typename Get>
  std::vector<T> take_run(Get get) {
    std::vector<T> run;
    while (!positional_.empty() && get(*positional_.front()) != nullptr) {
      run.push_back(*get(*positional_.front()));
      positional_.pop_front();
    }
    return run;
  }

  std::optional<Given> take(const Parameter& parameter, bool last) {
    if (!positional_.empty() && !is_passed_over(parameter)) {
      const Given& next = *positional_.front();
      if (parameter.kind == Kind::kRest && std::holds_alternative<Tensor>(next)) {
        return take_run<Tensor>([](const Given& one) { return std::get_if<Tensor>(&one); });
      }
      if (parameter.kind == Kind::kInts && last && get_attr<int64_t>(next) != nullptr) {
        return Attr(take_run<int64_t>(get_attr<int64_t>));
      }
      positional_.pop_front();
      return next;
    }
    const auto found = std::find_if(named_.begin(), named_.end(), [&](const Named* entry) {
      return usual_spelling(entry->first) == usual_spelling(parameter.name);
    });
    if (found == named_.end()) return std::nullopt;
    const Given& argument = (*found)->second;
    named_.erase(found);
    return argument;
  }

  void fill(const Parameter& parameter, bool last, Absent absent) {
    const bool is_input = parameter.kind <= Kind::kRest;
    std::optional<Given> argument = take(parameter, last);
    if (argument && is_none(*argument) && parameter.kind == Kind::kInts) argument.reset();
    if (!argument && (absent != Absent::kUnset || is_input)) argument = parameter.fallback;
    if (!argument) {
      if (is_input || absent == Absent::kDefaultOrMisfit) {
        misfit_ = fmt::format("`{}` is missing", parameter.name);
      }
      return;
    }
    if (is_none(*argument) && parameter.fallback && is_none(*parameter.fallback)) return;
    if (is_input) {
      if (auto operands = as_inputs(parameter.kind, *argument, location_)) {
        inputs_[slot_of(parameter.target)] = *std::move(operands);
        return;
      }
    } else if (auto value = as_attr(parameter.kind, *argument)) {
      attrs_[parameter.target] = *std::move(value);
      return;
    }
    misfit_ = fmt::format("`{}` must be {}{}, not {}", parameter.name, describe(parameter.kind),
                          parameter.kind == Kind::kTensors ? " with at least one tensor" : "",
                          type_of(*argument));
  }

  size_t slot_of(const std::string& input) const {
    for (size_t slot = 0; slot < op_.input_names.size(); ++slot) {
      const std::string& name = op_.input_names[slot];
      if (name.substr(0, name.find_first_of(".?")) == input) return slot;
    }
    throw Error(fmt::format("{} has no input \"{}\"", op_.name, input));
  }

  const Op& op_;
  Location location_;
  std::deque<const Given*> positional_;
  std::vector<const Named*> named_;
  std::map<size_t, std::vector<Operand>> inputs_;
  Attrs attrs_;
  std::string misfit_;
};

[[noreturn]] void refuse(const Callable& callable, const Arguments& arguments,
                         const std::vector<std::string>& misfits) {
  std::vector<std::string> types;
  for (const Given& argument : arguments.positional) types.push_back(type_of(argument));
  for (const auto& [name, argument] : arguments.named) {
    types.push_back(name + "=" + type_of(argument));
  }
  std::string text =
      fmt::format("{}{}({}) fits no overload. There {}:", describe(arguments.location),
                  callable.name, fmt::join(types, ", "), misfits.size() == 1 ? "is one" : "are");
  for (size_t i = 0; i < misfits.size(); ++i) {
    text += fmt::format("\n  {}: {}", describe(callable.name, callable.overloads[i]), misfits[i]);
  }
  throw TypeError(text);
}

}  // namespace

std::string_view usual_spelling(std::string_view name) {
  static const std::map<std::string_view, std::string_view> kUsual = {{"input", "x"},
                                                                      {"logits", "x"},
                                                                      {"axes", "axis"},
                                                                      {"dim", "axis"},
                                                                      {"dims", "axis"},
                                                                      {"keepdim", "keepdims"},
                                                                      {"keep_dims", "keepdims"},
                                                                      {"ddof", "correction"},
                                                                      {"is_causal", "causal"},
                                                                      {"attn_mask", "mask"},
                                                                      {"epsilon", "eps"},
                                                                      {"target", "targets"},
                                                                      {"constant_values", "value"}};
  const auto found = kUsual.find(name);
  return found == kUsual.end() ? name : found->second;
}

std::optional<Attr> as_attr(Kind kind, const Given& argument) {
  const auto* integer = get_attr<int64_t>(argument);
  const auto* text = get_attr<std::string>(argument);
  bool fits = false;
  switch (kind) {
    case Kind::kNumber:
      fits = as_number(argument, Location()).has_value();
      break;
    case Kind::kBool:
      fits = get_attr<bool>(argument) != nullptr;
      break;
    case Kind::kInt:
      fits = integer != nullptr;
      break;
    case Kind::kFloat:
      if (integer != nullptr) return static_cast<double>(*integer);
      fits = get_attr<double>(argument) != nullptr;
      break;
    case Kind::kInts:
      if (integer != nullptr) return Shape{*integer};
      fits = get_attr<Shape>(argument) != nullptr;
      break;
    case Kind::kFloats:
      if (const auto one = as_attr(Kind::kFloat, argument))
        return std::vector{std::get<double>(*one)};
      if (const auto* list = get_attr<Shape>(argument))
        return std::vector<double>(list->begin(), list->end());
      fits = get_attr<std::vector<double>>(argument) != nullptr;
      break;
    case Kind::kDType:
      if (text != nullptr) return dtype_named(*text);
      fits = get_attr<DType>(argument) != nullptr;
      break;
    case Kind::kPairs:
      if (const auto* pairs = std::get_if<Pairs>(&argument)) return pairs->flat;
      fits = get_attr<Shape>(argument) != nullptr;
      break;
    default:
      fits = text != nullptr;
  }
  return fits ? std::optional(std::get<Attr>(argument)) : std::nullopt;
}

Primitive construct(const Callable& op_class, const Arguments& arguments) {
  const Match match(op_class.overloads.at(0), arguments, Absent::kDefaultOrUnset);
  if (!match.fits()) refuse(op_class, arguments, {match.misfit()});
  return PrimitiveAccess::make(op_class.name, match.attrs());
}

Tensors call(const Callable& function, const Arguments& arguments) {
  std::vector<std::string> misfits;
  for (const Overload& overload : function.overloads) {
    const Match match(overload, arguments, Absent::kDefaultOrMisfit);
    if (match.fits()) {
      return PrimitiveAccess::make(overload.op->name, match.attrs()).apply(match.inputs());
    }
    misfits.push_back(match.misfit());
  }
  refuse(function, arguments, misfits);
}

bool accepts(const Callable& function, const Arguments& arguments) {
  return std::any_of(function.overloads.begin(), function.overloads.end(),
                     [&](const Overload& overload) {
                       return Match(overload, arguments, Absent::kDefaultOrMisfit).fits();
                     });
}

Tensors apply(const Primitive& primitive, const Arguments& arguments) {
  const Op& op = PrimitiveAccess::op(primitive);
  const Callable instance{primitive.name() + "()",
                          {{&op, inputs_and_settings(op, Kind::kOperand)}}};
  const Overload& overload = instance.overloads[0];
  const Match match(overload, arguments, Absent::kUnset);
  if (!match.fits()) refuse(instance, arguments, {match.misfit()});
  const Primitive set = PrimitiveAccess::with_attrs(primitive, match.attrs());
  const Attrs attrs = set.attrs();
  for (const Parameter& setting : overload.parameters) {
    if (setting.kind <= Kind::kRest || setting.fallback || attrs.contains(setting.target)) continue;
    refuse(instance, arguments,
           {fmt::format("`{}` is missing, here and in the constructor", setting.name)});
  }
  return set.apply(match.inputs());
}

}  // namespace shardwright::internal
