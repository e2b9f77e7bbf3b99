// A scheduled function as text, for people.
#include <fmt/format.h>

#include <algorithm>

#include "kernels/te/statements.h"

namespace shardwright::internal::te {
namespace {

using codegen::Space;
using Kind = StageStatement::Kind;

struct Sign {
  const char* text;
  int binding;
};

constexpr int kTightest = 9;

std::optional<Sign> sign_of(const Term& term) {
  static const std::map<Code, Sign> kSigns = {
      {Code::kOr, {"|", 1}},      {Code::kXor, {"^", 1}},    {Code::kAnd, {"&", 2}},
      {Code::kLess, {"<", 3}},    {Code::kEqual, {"==", 3}}, {Code::kLessEqual, {"<=", 3}},
      {Code::kAdd, {"+", 4}},     {Code::kSub, {"-", 4}},    {Code::kMul, {"*", 5}},
      {Code::kDiv, {"/", 5}},     {Code::kMod, {"%", 5}},    {Code::kFloorDiv, {"//", 5}},
      {Code::kFloorMod, {"%", 5}}};
  const auto found =
      kSigns.find(term.code == Code::kDiv && !is_float(term.type) ? Code::kFloorDiv : term.code);
  return found == kSigns.end() ? std::nullopt : std::optional(found->second);
}

// A name stays on its line.
std::string shown(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char letter) { return letter < ' '; }, '?');
  return name;
}

class Printer {
 public:
  explicit Printer(const Placement& placement) : placement_(placement), pool_(placement.pool) {}

  std::string run(const std::vector<StageLaunch>& launches) {
    std::vector<std::string> arguments;
    for (const StageBuffer& buffer : placement_.buffers) {
      if (buffer.space <= Space::kOutput)
        arguments.push_back(fmt::format("{}: {}{}", shown(buffer.name), to_string(buffer.dtype),
                                        to_string(buffer.shape)));
    }
    text_ = fmt::format("function({}):\n", fmt::join(arguments, ", "));
    for (const StageLaunch& launch : launches) {
      for (const int buffer : launch.root->buffers) {
        if (placement_.buffers[buffer].space == Space::kWorkspace) print({Kind::kAllocate, buffer});
      }
      for (const StageStatement& statement : launch.body) print(statement);
    }
    return text_;
  }

 private:
  void line(const std::string& text) { text_.append(2 * depth_, ' ').append(text) += '\n'; }

  std::string list(const auto& terms) {
    std::vector<std::string> texts;
    for (const int term : terms) texts.push_back(expression(term));
    return fmt::format("{}", fmt::join(texts, ", "));
  }

  // A long one that is used again gets a line of its own.
  std::string expression(int number, int binding = 0) {
    constexpr size_t kLongest = 100;
    auto known = known_.find(number);
    if (known == known_.end()) {
      std::pair<std::string, int> made = spell(pool_[number]);
      known = known_.emplace(number, std::move(made)).first;
    }
    auto& [text, own] = known->second;
    if (text.size() > kLongest && binding > 0) {
      line(fmt::format("t{} = {}", number, text));
      known->second = {fmt::format("t{}", number), kTightest};
    }
    return own < binding ? "(" + text + ")" : text;
  }

  std::pair<std::string, int> spell(const Term& term) {
    if (term.code == Code::kConstant)
      return {is_float(term.type) ? fmt::format("{:#}", term.real) : fmt::to_string(term.integer),
              kTightest};
    if (term.code == Code::kIndex) return {shown(placement_.loops[term.integer].name), kTightest};
    if (const std::optional<Sign> sign = sign_of(term)) {
      const std::string left = expression(term.args[0], sign->binding);
      const int64_t addend = pool_.constant(term.args[1]).value_or(0);
      if (term.code == Code::kAdd && addend < 0)
        return {fmt::format("{} - {}", left, 0 - static_cast<uint64_t>(addend)), sign->binding};
      return {
          fmt::format("{} {} {}", left, sign->text, expression(term.args[1], sign->binding + 1)),
          sign->binding};
    }
    std::vector<std::string> args;
    for (const int arg : term.args) args.push_back(expression(arg, 1));
    if (term.code == Code::kLoad) {
      const std::string name = shown(placement_.buffers[term.integer].name);
      return {args.empty() ? name : fmt::format("{}[{}]", name, fmt::join(args, ", ")), kTightest};
    }
    return {
        fmt::format("{}({})", term.code == Code::kCast ? to_string(term.type) : describe(term.code),
                    fmt::join(args, ", ")),
        kTightest};
  }

  std::string allocation(const StageBuffer& buffer) {
    const char* scope = buffer.space == Space::kShared    ? "shared"
                        : buffer.space == Space::kPrivate ? "local"
                                                          : "global";
    const bool is_moved =
        std::ranges::any_of(buffer.starts, [&](int start) { return pool_.constant(start) != 0; });
    return fmt::format("allocate {}: {} {}{}{}", shown(buffer.name), scope, to_string(buffer.dtype),
                       to_string(buffer.shape),
                       is_moved ? " from [" + list(buffer.starts) + "]" : "");
  }

  static std::string heading(const Loop& loop) {
    constexpr std::array kKinds = {"", " unrolled", " vectorized", " parallel"};
    const Annotation& annotation = loop.annotation;
    return fmt::format("for {} in range({}){}:", shown(loop.name), loop.extent,
                       annotation.thread_axis.empty()
                           ? kKinds.at(static_cast<size_t>(annotation.kind))
                           : " on " + annotation.thread_axis);
  }

  void print(const StageStatement& statement) {
    known_.clear();
    switch (statement.kind) {
      case Kind::kLoop:
        line(heading(placement_.loops[statement.number]));
        break;
      case Kind::kIf:
        line("if " + expression(statement.number) + ":");
        break;
      case Kind::kAllocate:
        return line(allocation(placement_.buffers[statement.number]));
      case Kind::kAssign:
        return line(list(statement.targets) + " = " + list(statement.values));
      case Kind::kFold:
        return line(fmt::format("combine {} over {}", list(statement.targets),
                                placement_.loops[statement.number].annotation.thread_axis));
      case Kind::kBarrier:
        return line("barrier");
    }
    ++depth_;
    for (const StageStatement& inner : statement.body) print(inner);
    --depth_;
  }

  const Placement& placement_;
  const TermPool& pool_;
  std::map<int, std::pair<std::string, int>> known_;  // Each term's text, and how tightly it binds.
  std::string text_;
  size_t depth_ = 1;
};

}  // namespace

std::string describe(const Placement& placement, const std::vector<StageLaunch>& launches) {
  return Printer(placement).run(launches);
}

}  // namespace shardwright::internal::te
