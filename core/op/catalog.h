// The classes, functions, methods and operators that the ops' declarations spell, and the choice
// among a function's overloads. Python's `ops`, its type stubs and the reference page come from
// here.
//
//   op("LessEqualScalar").inputs({"x"}).doc("Whether x <= other.")
//       .settings("number other")
//       .function("less_equal le .less_equal .le .__le__", "Tensor x, number other")
//
// Names are separated by spaces. A plain one is a function of `ops`, and the first of those is the
// main one. One that begins with a dot is a method of Tensor, whose `self` is the first parameter.
// One that begins with a tilde is a method whose `self` is the second, as in `~__rsub__`.
// Declarations that share a name are its overloads, and are tried in order.
//
// A parameter is `KIND NAME` or `KIND NAME=DEFAULT`. It fills the op's input or attribute NAME, or,
// if written `KIND NAME:TARGET`, the one called TARGET. `None` leaves an attribute as the op's own
// default has it. Defaults are spelled as in Python: None, True, -1, 1e-5, 'tanh', (), (0, 1).
//
// `usual_spelling` lists the keywords that stand for each other, such as `axis` and `dim`. A None
// that no parameter takes counts as absent.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/graph/primitive.h"

namespace shardwright::internal {

// For an op with the trait kSkipsInputs, a bit for each input that a node leaves out. The bits past
// its last input do not matter, and without the attribute it has its first inputs.
inline constexpr const char* kSkippedInputsAttr = "skipped_inputs";

enum class Kind : uint8_t {
  kTensor,   // "Tensor"
  kOperand,  // "Operand": a tensor, or a number that becomes a constant beside the tensors.
  kTensors,  // "Tensor[]": a list of tensors.
  kRest,     // "Tensor...": the next positional arguments that are tensors, or one list.
  kNumber,   // "number": a bool, an integer or a float, kept as it is.
  kBool,     // "bool"
  kInt,      // "int"
  kFloat,    // "float": an integer is converted.
  kString,   // "str"
  kInts,     // "int[]": a list of integers, or one. As the last parameter it may be spread out.
  kDType,    // "dtype": a DType, or its name.
  kPairs,    // "pairs": a list of pairs of integers, which the attribute holds end to end.
  kFloats,   // "float[]": a list of floats, or one. Integers are converted.
};

// An argument that fits no kind. It keeps its type's name for the error.
struct Foreign {
  std::string type;
};

struct Pairs {
  Shape flat;
};

// One argument of a call.
using Given = std::variant<std::monostate, Attr, Tensor, std::vector<Tensor>, Pairs, Foreign>;

struct Arguments {
  std::vector<Given> positional;
  std::vector<std::pair<std::string, Given>> named;
  Location location{"", 0};
};

struct Parameter {
  Kind kind = Kind::kTensor;
  std::string name;
  std::string target;
  std::optional<Given> fallback;
  std::string fallback_text;
};

struct Overload {
  const Op* op = nullptr;
  std::vector<Parameter> parameters;
  bool reflected = false;
};

struct Callable {
  std::string name;
  std::vector<Overload> overloads;
};

// Each list is in the order of the declarations. A class has one overload, its constructor.
struct Catalog {
  std::vector<Callable> classes;
  std::vector<Callable> functions;
  std::vector<Callable> methods;
};

const Catalog& catalog();

// Arguments that fit no overload are a TypeError that lists the overloads.
Primitive construct(const Callable& op_class, const Arguments& arguments);
// For a method, `self` is the first argument.
std::vector<Tensor> call(const Callable& function, const Arguments& arguments);
bool accepts(const Callable& function, const Arguments& arguments);
// Calls an instance of a class. Settings may follow the inputs, as in `Reshape()(x, (2, 3))`.
std::vector<Tensor> apply(const Primitive& primitive, const Arguments& arguments);

// The parameters of a signature such as "Tensor x, int axis=-1".
std::vector<Parameter> parse_parameters(std::string_view text);
// The op's inputs, each of kind `kind` or a list, and then its settings.
std::vector<Parameter> inputs_and_settings(const Op& op, Kind kind);
// The argument as a setting of that kind, if it is one.
std::optional<Attr> as_attr(Kind kind, const Given& argument);
// One name for all those that NumPy, PyTorch and MindSpore have for a parameter.
std::string_view usual_spelling(std::string_view name);
// "int[]"
std::string_view describe(Kind kind);

// "less_equal(x: Tensor, other: number)"
std::string describe(const std::string& name, const Overload& overload);

}  // namespace shardwright::internal
