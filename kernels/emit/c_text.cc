#include "kernels/emit/c_text.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "core/body.h"
#include "core/error.h"

namespace shardwright::internal::codegen {

const char* const kCommonPrelude = R"(
SW_FUNCTION float from_bfloat16(unsigned short x) { return bits_float((unsigned)x << 16); }
#ifndef SW_HAS_TO_BFLOAT16
SW_FUNCTION unsigned short to_bfloat16(float x) {
  const unsigned bits = float_bits(x);
  return (x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
#endif
/* Words 0 and 1 of Philox4x32-10, as the low and high halves. */
SW_FUNCTION unsigned long long philox(unsigned long long key, unsigned long long step,
                                      unsigned long long element) {
  unsigned a = element, b = element >> 32, c = step, d = step >> 32, k0 = key, k1 = key >> 32;
#define SW_ROUND { \
    const unsigned long long p = 0xD2511F53ull * a, q = 0xCD9E8D57ull * c; \
    a = (unsigned)(q >> 32) ^ b ^ k0; b = q; c = (unsigned)(p >> 32) ^ d ^ k1; d = p; \
    k0 += 0x9E3779B9u; k1 += 0xBB67AE85u; }
  SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND
  return (unsigned long long)b << 32 | a;
}
SW_FUNCTION double sw_uniform(long long key, long long step, long long element) {
  return (int)((unsigned)philox(key, step, element) >> 8) * 0x1p-24;
}
SW_FUNCTION double sw_normal(long long key, long long step, long long element) {
  const unsigned long long words = philox(key, step, element);
  return sw_sqrt(-2 * scalar_log(((unsigned)words + 1.0) * 0x1p-32)) *
         scalar_cos(6.283185307179586 * ((unsigned)(words >> 32) * 0x1p-32));
}
)";

namespace {

using Kind = Statement::Kind;

std::string real_literal(double value, DType type) {
  const auto single = static_cast<float>(value);
  if (type == DType::kBFloat16) return fmt::format("(unsigned short){}", to_bfloat16(single));
  if (type == DType::kFloat64 && std::isfinite(value)) return fmt::format("({:a})", value);
  if (std::isfinite(single)) return fmt::format("({:a}f)", single);
  return fmt::format("({})bits_float({:#x}u)", c_type(type), std::bit_cast<uint32_t>(single));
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
      {Code::kNot, "!{0}"},
      {Code::kAdd, "{0} + {1}"},
      {Code::kSub, "{0} - {1}"},
      {Code::kMul, "{0} * {1}"},
      {Code::kDiv, "{0} / {1}"},
      {Code::kMod, "{0} % {1}"},
      {Code::kPow, "sw_pow{3}({0}, {1})"},
      {Code::kMax, "({0} > {1}) | ({0} != {0}) ? {0} : {1}"},
      {Code::kMin, "({0} < {1}) | ({0} != {0}) ? {0} : {1}"},
      {Code::kLess, "{0} < {1}"},
      {Code::kLessEqual, "{0} <= {1}"},
      {Code::kEqual, "{0} == {1}"},
      {Code::kAnd, "{0} & {1}"},
      {Code::kOr, "{0} | {1}"},
      {Code::kSelect, "{0} ? {1} : {2}"},
      {Code::kUniform, "sw_uniform({0}, {1}, {2})"},
      {Code::kNormal, "sw_normal({0}, {1}, {2})"},
  };
  return kFormats;
}

std::string format_of(const Term& term) {
  if (!is_float(term.type)) {
    if (term.code == Code::kAbs) return "{0} < 0 ? -{0} : {0}";
    if (term.code == Code::kMax) return "{0} > {1} ? {0} : {1}";
    if (term.code == Code::kMin) return "{0} < {1} ? {0} : {1}";
  }
  const auto found = formats().find(term.code);
  if (found == formats().end()) throw Error(describe(term.code) + " cannot be in a kernel");
  return found->second;
}

class BodyPrinter {
 public:
  BodyPrinter(const Nest& nest, DeviceKind device)
      : nest_(nest), is_cuda_(device == DeviceKind::kCuda) {}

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
  void line(const std::string& code) { text_.append(2 * depth_, ' ').append(code) += '\n'; }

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
    if (is_float(term.type)) return real_literal(term.real, term.type);
    // The least integer has no literal of its own.
    return term.integer < 0 ? fmt::format("({} - 1)", term.integer + 1)
                            : fmt::format("{}", term.integer);
  }

  std::string cast(const Term& term) const {
    std::string value = name(term.args[0]);
    // GCC vectorises this select, but not the conversion that it equals.
    if (nest_.terms[term.args[0]].type == DType::kBool) {
      value = fmt::format("({0} ? ({1})1 : ({1})0)", value, c_type(widen(term.type)));
    }
    if (nest_.terms[term.args[0]].type == DType::kBFloat16) value = "from_bfloat16(" + value + ")";
    if (term.type == DType::kBFloat16) return "to_bfloat16((float)" + value + ")";
    return term.type == DType::kBool ? value + " != 0" : "(" + c_type(term.type) + ")" + value;
  }

  std::string expression(int number) const {
    const Term& term = nest_.terms[number];
    if (term.code == Code::kIndex) return term.integer == kBlockVariable ? "block" : "thread";
    if (term.code == Code::kArgument) return fmt::format("arg{}", term.integer);
    if (term.code == Code::kCast) return cast(term);
    std::array<std::string, 3> args;
    for (size_t k = 0; k < term.args.size(); ++k) {
      const int arg = term.args[k];
      const bool may_be_int = is_narrow(arg) || nest_.terms[arg].code == Code::kConstant;
      const bool widens = term.type == DType::kInt64 && !is_narrow(number) && may_be_int;
      args.at(k) = widens ? "(long long)" + name(arg) : name(arg);
    }
    return fmt::format(fmt::runtime(format_of(term)), args[0], args[1], args[2],
                       term.type == DType::kFloat32 ? "f" : "");
  }

  void define(int term, const std::string& value) {
    line(fmt::format("const {} {} = {};", type_of(term), name(term), value));
  }

  std::string element(const Statement& s) const {
    return fmt::format("{}[{}]", memory_name(nest_, s.memory), name(s.offset));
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
      case Kind::kFlush:
        return line(fmt::format("{}<{}>({}, &{});", s.kind == Kind::kFetch ? "fetch" : "flush",
                                s.width, memory_name(nest_, s.lanes), element(s)));
      case Kind::kLoop:
        if (s.is_vector) line(is_cuda_ ? "#pragma unroll" : "#pragma omp simd");
        line(fmt::format("for ({0} {1} = 0; {1} < {2}; ++{1}) {{",
                         is_narrow(s.value) ? "int" : "long long", name(s.term), name(s.value)));
        ++depth_;
        return;
      case Kind::kIf:
        line(fmt::format("if ({}) {{", name(s.value)));
        ++depth_;
        return;
      case Kind::kEnd:
        --depth_;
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
  std::string text_;
  size_t depth_ = 1;
};

}  // namespace

std::string c_type(DType dtype) {
  constexpr std::array kNames = {"unsigned char",  "int",   "long long",
                                 "unsigned short", "float", "double"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string function_body(const Nest& nest, DeviceKind device) {
  return BodyPrinter(nest, device).run();
}

}  // namespace shardwright::internal::codegen
