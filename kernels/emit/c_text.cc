#include "kernels/emit/c_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "core/base/error.h"
#include "core/base/promotion.h"

namespace shardwright::internal::codegen {
namespace {

using Kind = Statement::Kind;

std::string real_literal(double value, DType type) {
  const auto single = static_cast<float>(value);
  if (type == DType::kBFloat16) return fmt::format("(unsigned short){}", to_bfloat16(single));
  if (type == DType::kFloat16) return fmt::format("(unsigned short){}", to_float16(value));
  if (type == DType::kFloat64 && std::isfinite(value)) return fmt::format("({:a})", value);
  if (std::isfinite(single)) return fmt::format("({:a}f)", single);
  return fmt::format("({})bits_float({:#x}u)", c_type(type), std::bit_cast<uint32_t>(single));
}

std::string integer_literal(int64_t value, DType type) {
  if (type == DType::kUInt64) return fmt::format("{}ull", static_cast<uint64_t>(value));
  if (type == DType::kUInt32) return fmt::format("{}u", value);
  // The least integer has no literal of its own.
  return value < 0 ? fmt::format("({} - 1)", value + 1) : fmt::format("{}", value);
}

// C leaves a conversion undefined if the result does not fit. The greatest integer may round up as
// a float, and every float below that one fits.
std::string clamped(const std::string& value, DType from, DType to) {
  return fmt::format(
      "{0} != {0} ? ({1})0 : {0} <= {2} ? ({1}){3} : {0} >= {4} ? ({1}){5} : ({1}){0}", value,
      c_type(to), real_literal(static_cast<double>(lowest_of(to)), from),
      integer_literal(lowest_of(to), to), real_literal(static_cast<double>(highest_of(to)), from),
      integer_literal(static_cast<int64_t>(highest_of(to)), to));
}

// {0}, {1} and {2} are the arguments, and {3} is "f" for float32. Nothing branches, so that loops
// vectorise.
const std::map<Code, std::string>& formats() {
  static const std::map<Code, std::string> kFormats = {
      {Code::kNeg, "-{0}"},
      {Code::kAbs, "sw_fabs{3}({0})"},
      {Code::kExp, "sw_exp{3}({0})"},
      {Code::kLog, "sw_log{3}({0})"},
      {Code::kSqrt, "sw_sqrt{3}({0})"},
      {Code::kTanh, "sw_tanh{3}({0})"},
      {Code::kErf, "sw_erf{3}({0})"},
      {Code::kSin, "sw_sin{3}({0})"},
      {Code::kCos, "sw_cos{3}({0})"},
      {Code::kTan, "sw_tan{3}({0})"},
      {Code::kAtan, "sw_atan{3}({0})"},
      {Code::kLog1p, "sw_log1p{3}({0})"},
      {Code::kExpm1, "sw_expm1{3}({0})"},
      {Code::kFloor, "sw_floor{3}({0})"},
      {Code::kCeil, "sw_ceil{3}({0})"},
      {Code::kRound, "sw_rint{3}({0})"},
      {Code::kTrunc, "sw_trunc{3}({0})"},
      {Code::kBitNot, "~{0}"},
      {Code::kNot, "!{0}"},
      {Code::kAdd, "{0} + {1}"},
      {Code::kSub, "{0} - {1}"},
      {Code::kMul, "{0} * {1}"},
      {Code::kDiv, "{0} / {1}"},
      {Code::kMod, "{0} % {1}"},
      {Code::kFloorDiv, "sw_floor_div{3}({0}, {1})"},
      {Code::kFloorMod, "sw_floor_mod{3}({0}, {1})"},
      {Code::kPow, "sw_pow{3}({0}, {1})"},
      {Code::kAtan2, "sw_atan2{3}({0}, {1})"},
      {Code::kMax, "({0} > {1}) | ({0} != {0}) ? {0} : {1}"},
      {Code::kMin, "({0} < {1}) | ({0} != {0}) ? {0} : {1}"},
      {Code::kLess, "{0} < {1}"},
      {Code::kLessEqual, "{0} <= {1}"},
      {Code::kEqual, "{0} == {1}"},
      {Code::kXor, "{0} ^ {1}"},
      {Code::kAnd, "{0} & {1}"},
      {Code::kOr, "{0} | {1}"},
      {Code::kSelect, "{0} ? {1} : {2}"},
      {Code::kUniform, "sw_uniform({0}, {1}, {2})"},
      {Code::kNormal, "sw_normal({0}, {1}, {2})"},
      {Code::kRandomWord, "sw_random_word({0}, {1}, {2})"},
      {Code::kStochasticRound, "sw_stochastic_round({0}, {1})"},
  };
  return kFormats;
}

// Where integers differ from floats. Signed overflow is undefined in C, so what may wrap is
// computed unsigned, and narrowed by the definition of its variable.
std::optional<std::string> integer_format(const Term& term, bool may_wrap) {
  const std::string bits = size_of(term.type) == 8 ? "(unsigned long long)" : "(unsigned)";
  const std::string sign = is_unsigned(term.type) ? "unsigned" : "signed";
  switch (term.code) {
    case Code::kNeg:
      return "0 - " + bits + "{0}";
    case Code::kAbs:
      return lowest_of(term.type) == 0 ? "{0}" : "{0} < 0 ? 0 - " + bits + "{0} : " + bits + "{0}";
    case Code::kAdd:
    case Code::kSub:
    case Code::kMul:
      if (!may_wrap) return std::nullopt;
      return fmt::format(fmt::runtime(formats().at(term.code)), bits + "{0}", bits + "{1}");
    case Code::kFloorDiv:
      return sign + "_div({0}, {1})";
    case Code::kFloorMod:
      return sign + "_mod({0}, {1})";
    case Code::kPow:
      return sign + "_pow({0}, {1})";
    // GCC vectorises no comparison of bools.
    case Code::kMax:
      return term.type == DType::kBool ? "{0} | {1}" : "{0} > {1} ? {0} : {1}";
    case Code::kMin:
      return term.type == DType::kBool ? "{0} & {1}" : "{0} < {1} ? {0} : {1}";
    default:
      return std::nullopt;
  }
}

std::string format_of(const Term& term, Interval range) {
  if (!is_float(term.type)) {
    // Only an int64 sum that cannot overflow has a range below its type's.
    const bool may_wrap = term.type != DType::kInt64 || range.high == Interval().high;
    if (std::optional<std::string> format = integer_format(term, may_wrap)) return *format;
  }
  const auto found = formats().find(term.code);
  if (found == formats().end()) throw Error(describe(term.code) + " cannot be in a kernel");
  return found->second;
}

class BodyPrinter {
 public:
  BodyPrinter(const Nest& nest, DeviceKind device, int ahead)
      : nest_(nest), is_cuda_(device == DeviceKind::kCuda), ahead_(ahead) {}

  std::string run() {
    std::set<int> used;
    for (const Statement& statement : nest_.statements) {
      used.insert({statement.memory, statement.lanes});
    }
    used.erase(-1);
    for (const int memory : used) declare(memory);
    for (const Statement& statement : nest_.statements) print(statement);
    return text_;
  }

 private:
  void line(const std::string& code) {
    text_.append(2 * (open_.size() + 1), ' ').append(code) += '\n';
  }

  void declare(int number) {
    const Memory& memory = nest_.memories[number];
    const std::string type = c_type(memory.dtype);
    const std::string name = memory_name(nest_, number);
    if (memory.space == Space::kWorkspace) {
      line(fmt::format("{0}* const {1} = ({0}*)(workspace + {2});", type, name, memory.place));
    } else if (memory.space == Space::kShared) {
      line(fmt::format("__shared__ {} {}[{}];", type, name, memory.size));
    } else if (memory.space == Space::kPrivate) {
      const char* alignment = is_cuda_ ? "" : "_Alignas(64) ";
      line(fmt::format("{}{} {}[{}];", alignment, type, name, memory.size));
    }
  }

  // A GPU is much faster in 32 bits, so there an int64 that is known to fit is an int.
  bool is_narrow(int number) const {
    const Interval range = nest_.ranges[number];
    return is_cuda_ && nest_.terms[number].type == DType::kInt64 &&
           range.low > std::numeric_limits<int32_t>::min() &&
           range.high <= std::numeric_limits<int32_t>::max();
  }

  std::string type_of(int number) const {
    const DType type = nest_.terms[number].type;
    if (type == DType::kBool) return is_cuda_ ? "bool" : "_Bool";
    return is_narrow(number) ? "int" : c_type(type);
  }

  std::string name(int number) const {
    const Term& term = nest_.terms[number];
    if (term.code != Code::kConstant) return fmt::format("v{}", number);
    return is_float(term.type) ? real_literal(term.real, term.type)
                               : integer_literal(term.integer, term.type);
  }

  std::string cast(const Term& term) const {
    const DType from = nest_.terms[term.args[0]].type;
    std::string value = name(term.args[0]);
    // GCC vectorises this select, but not the conversion that it equals.
    if (from == DType::kBool) {
      value = fmt::format("({0} ? ({1})1 : ({1})0)", value, c_type(widen(term.type)));
    }
    if (is_half(from)) value = fmt::format("from_{}({})", to_string(from), value);
    if (from == DType::kFloat64 && term.type == DType::kFloat16)
      value = "round_to_odd(" + value + ")";
    if (is_half(term.type)) return fmt::format("to_{}((float){})", to_string(term.type), value);
    if (is_float(from) && is_integer(term.type)) return clamped(value, widen(from), term.type);
    return term.type == DType::kBool ? value + " != 0" : "(" + c_type(term.type) + ")" + value;
  }

  // Where a GPU has one instruction for what C spells in several.
  std::optional<std::string> cuda_form(const Term& term) const {
    if (term.type != DType::kFloat32 || term.args.empty()) return std::nullopt;
    const Term& first = nest_.terms[term.args[0]];
    if (term.code == Code::kMax || term.code == Code::kMin) {
      return fmt::format("{}({}, {})", term.code == Code::kMax ? "larger" : "smaller",
                         name(term.args[0]), name(term.args[1]));
    }
    if (term.code == Code::kDiv && first.code == Code::kConstant && first.real == 1)
      return fmt::format("reciprocal({})", name(term.args[1]));
    if (term.code == Code::kCast && first.code == Code::kCast && first.type == DType::kBFloat16 &&
        nest_.terms[first.args[0]].type == DType::kFloat32)
      return fmt::format("through_bfloat16({})", name(first.args[0]));
    return std::nullopt;
  }

  std::string expression(int number) const {
    const Term& term = nest_.terms[number];
    if (term.code == Code::kIndex) return term.integer == kBlockVariable ? "block" : "thread";
    if (term.code == Code::kArgument) return fmt::format("arg{}", term.integer);
    if (const auto special = is_cuda_ ? cuda_form(term) : std::nullopt) return *special;
    if (term.code == Code::kCast) return cast(term);
    std::array<std::string, 3> args;
    for (size_t k = 0; k < term.args.size(); ++k) {
      const int arg = term.args[k];
      const bool may_be_int = is_narrow(arg) || nest_.terms[arg].code == Code::kConstant;
      const bool widens = term.type == DType::kInt64 && !is_narrow(number) && may_be_int;
      args.at(k) = widens ? "(long long)" + name(arg) : name(arg);
    }
    return fmt::format(fmt::runtime(format_of(term, nest_.ranges[number])), args[0], args[1],
                       args[2], term.type == DType::kFloat32 ? "f" : "");
  }

  void define(int term, const std::string& value) {
    line(fmt::format("const {} {} = {};", type_of(term), name(term), value));
  }

  std::string element(const Statement& s) const {
    return fmt::format("{}[{}]", memory_name(nest_, s.memory), name(s.offset));
  }

  void prefetch(const Statement& fetch) {
    const auto loop = std::find_if(open_.rbegin(), open_.rend(),
                                   [](const Statement* s) { return s->kind == Kind::kLoop; });
    if (loop == open_.rend() || (*loop)->is_vector) return;
    const int64_t distance = ahead_ * slope(nest_, fetch.offset, (*loop)->term).value_or(0);
    if (distance == 0) return;
    const std::string later = fmt::format("{} + {}ll", name(fetch.offset), distance);
    line(fmt::format("if ({} + {} < {} && (unsigned long long)({}) < {}) prefetch(&{}[{}]);",
                     name((*loop)->term), ahead_, name((*loop)->value), later,
                     nest_.memories[fetch.memory].size, memory_name(nest_, fetch.memory), later));
  }

  void draw(const Statement& s) {
    const std::string operands = fmt::format("{}, {}, {}, {}", memory_name(nest_, s.lanes),
                                             name(s.key), name(s.step), name(s.offset));
    line(is_cuda_ ? fmt::format("draw<{}>({});", s.width, operands)
                  : fmt::format("draw({}, {});", operands, name(s.value)));
  }

  void print(const Statement& s) {
    switch (s.kind) {
      case Kind::kLet:
        return define(s.term, expression(s.term));
      case Kind::kRead:
        return define(s.term, element(s));
      case Kind::kWrite:
        return line(fmt::format("{} = {};", element(s), name(s.value)));
      case Kind::kFetch:
        if (ahead_ > 0) prefetch(s);
        [[fallthrough]];
      case Kind::kFlush:
        return line(fmt::format("{}<{}>({}, &{});", s.kind == Kind::kFetch ? "fetch" : "flush",
                                s.width, memory_name(nest_, s.lanes), element(s)));
      case Kind::kDraw:
        return draw(s);
      case Kind::kLoop:
        if (s.is_vector) line(is_cuda_ ? "#pragma unroll" : "#pragma omp simd");
        line(fmt::format("for ({0} {1} = 0; {1} < {2}; ++{1}) {{",
                         is_narrow(s.value) ? "int" : "long long", name(s.term), name(s.value)));
        open_.push_back(&s);
        return;
      case Kind::kIf:
        line(fmt::format("if ({}) {{", name(s.value)));
        open_.push_back(&s);
        return;
      case Kind::kEnd:
        open_.pop_back();
        return line("}");
      case Kind::kShuffle:
        return define(s.term,
                      fmt::format("__shfl_xor_sync(0xffffffffu, {}, {})", name(s.value), s.width));
      case Kind::kBarrier:
        return line("__syncthreads();");
    }
  }

  const Nest& nest_;
  bool is_cuda_;
  int ahead_;
  std::string text_;
  std::vector<const Statement*> open_;  // Loops and branches.
};

}  // namespace

std::string c_type(DType dtype) {
  constexpr std::array kNames = {"unsigned char",
                                 "unsigned char",
                                 "signed char",
                                 "unsigned short",
                                 "short",
                                 "unsigned",
                                 "int",
                                 "unsigned long long",
                                 "long long",
                                 "unsigned short",
                                 "unsigned short",
                                 "float",
                                 "double"};
  static_assert(kNames.size() == static_cast<size_t>(DType::kFloat64) + 1);
  return kNames.at(static_cast<size_t>(dtype));
}

std::string function_body(const Nest& nest, DeviceKind device, int ahead) {
  return BodyPrinter(nest, device, ahead).run();
}

}  // namespace shardwright::internal::codegen
