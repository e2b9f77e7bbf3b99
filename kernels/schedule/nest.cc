#include "kernels/schedule/nest.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardwright::internal::codegen {
namespace {

using Kind = Statement::Kind;

std::string name(const Nest& nest, int number) {
  const Term& term = nest.terms[number];
  if (term.code != Code::kConstant) return fmt::format("v{}", number);
  return is_float(term.type) ? fmt::format("{}", term.real) : fmt::format("{}", term.integer);
}

std::string definition(const Nest& nest, const Term& term) {
  if (term.code == Code::kIndex) return term.integer == kBlockVariable ? "block" : "thread";
  if (term.code == Code::kArgument) return fmt::format("argument {}", term.integer);
  std::string text = term.code == Code::kCast ? to_string(term.type) : describe(term.code);
  for (const int arg : term.args) text += " " + name(nest, arg);
  return text;
}

std::string line(const Nest& nest, const Statement& s) {
  const std::string term = s.term < 0 ? "" : name(nest, s.term);
  const std::string value = s.value < 0 ? "" : name(nest, s.value);
  const std::string element =
      s.memory < 0 ? "" : fmt::format("{}[{}]", memory_name(nest, s.memory), name(nest, s.offset));
  switch (s.kind) {
    case Kind::kLet:
      return fmt::format("{} = {}", term, definition(nest, nest.terms[s.term]));
    case Kind::kRead:
      return fmt::format("{} = {}", term, element);
    case Kind::kWrite:
      return fmt::format("{} = {}", element, value);
    case Kind::kFetch:
      return fmt::format("fetch {} from {} by {}", memory_name(nest, s.lanes), element, s.width);
    case Kind::kFlush:
      return fmt::format("flush {} to {} by {}", memory_name(nest, s.lanes), element, s.width);
    case Kind::kDraw:
      return fmt::format("draw {} random words into {} from {}", value, memory_name(nest, s.lanes),
                         name(nest, s.offset));
    case Kind::kLoop:
      return fmt::format("{} {} < {}", s.is_vector ? "vector" : "for", term, value);
    case Kind::kIf:
      return "if " + value;
    case Kind::kShuffle:
      return fmt::format("{} = shuffle {} xor {}", term, value, s.width);
    case Kind::kBarrier:
      return "barrier";
    case Kind::kEnd:
      break;
  }
  return "";
}

}  // namespace

std::string memory_name(const Nest& nest, int memory) {
  const Memory& named = nest.memories[memory];
  if (named.space == Space::kInput) return fmt::format("in{}", named.place);
  if (named.space == Space::kOutput) return fmt::format("out{}", named.place);
  if (named.space == Space::kWorkspace) return fmt::format("work{}", memory);
  return fmt::format("{}{}", named.space == Space::kShared ? "shared" : "local", memory);
}

std::optional<int64_t> slope(const Nest& nest, int term, int variable) {
  if (term == variable) return 1;
  const Term& made = nest.terms[term];
  if (made.code == Code::kLoad) return std::nullopt;
  std::vector<int64_t> slopes;
  for (const int arg : made.args) {
    const std::optional<int64_t> each = slope(nest, arg, variable);
    if (!each) return std::nullopt;
    slopes.push_back(*each);
  }
  if (std::all_of(slopes.begin(), slopes.end(), [](int64_t each) { return each == 0; })) return 0;
  if (made.code == Code::kAdd) return slopes[0] + slopes[1];
  if (made.code == Code::kSub) return slopes[0] - slopes[1];
  if (made.code == Code::kMul && nest.terms[made.args[1]].code == Code::kConstant)
    return slopes[0] * nest.terms[made.args[1]].integer;
  return std::nullopt;
}

std::string describe(const Nest& nest) {
  std::string text =
      fmt::format("{}: {} blocks of {} threads\n", nest.pattern, nest.blocks, nest.threads);
  for (int m = 0; m < nest.memories.size(); ++m) {
    const Memory& memory = nest.memories[m];
    if (memory.space == Space::kInput || memory.space == Space::kOutput) continue;
    text +=
        fmt::format("  {}: {}[{}]\n", memory_name(nest, m), to_string(memory.dtype), memory.size);
  }
  int depth = 1;
  for (const Statement& statement : nest.statements) {
    if (statement.kind == Kind::kEnd) {
      --depth;
      continue;
    }
    text += fmt::format("{:{}}{}\n", "", 2 * depth, line(nest, statement));
    if (statement.kind == Kind::kLoop || statement.kind == Kind::kIf) ++depth;
  }
  return text;
}

}  // namespace shardwright::internal::codegen
