// Recursive descent, which makes each expression as it reads it. A helper is read again at each
// call.
#include "core/expr/c/parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>

#include "core/base/error.h"
#include "core/expr/c/arithmetic.h"

namespace shardwright::internal::te {

struct Helper {
  // A type is "auto", a template's parameter, or a name of a type.
  struct Parameter {
    std::string type;
    std::string name;
  };

  std::string name;
  std::string result;
  std::set<std::string> generic = {"auto"};
  std::vector<Parameter> parameters;
  size_t body = 0;  // The token after `return`.
};

namespace {

using Helpers = std::span<const std::shared_ptr<const Helper>>;
using Kind = Token::Kind;

// Helpers that call each other twice would otherwise take exponential time.
constexpr int kMostSteps = 100'000;

struct ParserContext {
  const Tokens& preamble;
  const Names& globals;
  int nesting = 0;
  int steps = 0;
};

int precedence_of(const Token& token) {
  static const std::map<std::string, int> kLevels = {
      {"||", 1}, {"&&", 2}, {"|", 3},  {"^", 4},  {"&", 5},  {"==", 6},
      {"!=", 6}, {"<", 7},  {"<=", 7}, {">", 7},  {">=", 7}, {"<<", 8},
      {">>", 8}, {"+", 9},  {"-", 9},  {"*", 10}, {"/", 10}, {"%", 10}};
  const auto found = kLevels.find(token.text);
  return found == kLevels.end() ? 0 : found->second;
}

class Parser {
 public:
  Parser(const Tokens& tokens, size_t first, const Names& names, Helpers helpers,
         ParserContext& context)
      : tokens_(tokens), next_(first), names_(names), helpers_(helpers), context_(context) {}

  size_t place() const { return next_; }
  bool at_end() const { return peek().kind == Kind::kEnd; }

  bool take(std::string_view text) {
    const bool found = peek().text == text;
    if (found) ++next_;
    return found;
  }

  void expect(std::string_view text) {
    if (!take(text)) unexpected(fmt::format("\"{}\"", text));
  }

  void finish() {
    take(";");
    if (!at_end()) unexpected("an operator or the end");
  }

  Exprs expression() {
    const Nested nested(*this);
    Exprs first = binary(1);
    const Token& sign = peek();
    if (!take("?")) return first;
    Exprs chosen = expression();
    expect(":");
    const Exprs other = expression();
    if (chosen.size() != other.size())
      tokens_.refuse(sign.at, "the two sides are tuples of different lengths");
    const Expr condition = one(first, sign);
    for (size_t k = 0; k < chosen.size(); ++k)
      chosen[k] = at(sign, [&] { return c_choice(condition, chosen[k], other[k]); });
    return chosen;
  }

  DType type() {
    const std::optional<DType> found = type_named(type_words());
    if (!found) unexpected("a type");
    return *found;
  }

  // `template <typename T> __device__ T name(T x, double y) { return ...; }`. Its body is tried on
  // stand-ins, so that a fault in a function that nothing calls is found too.
  Helper definition() {
    Helper helper;
    if (take("template")) {
      expect("<");
      do {
        if (!take("class")) expect("typename");
        helper.generic.insert(name());
      } while (take(","));
      expect(">");
    }
    helper.result = declared_type(helper);
    const Token& title = peek();
    helper.name = name();
    if (find_helper(helper.name) != nullptr)
      tokens_.refuse(title.at, "there is already a function of this name");
    expect("(");
    while (!take(")")) {
      if (!helper.parameters.empty()) expect(",");
      std::string type = declared_type(helper);
      helper.parameters.push_back({std::move(type), name()});
    }
    expect("{");
    expect("return");
    helper.body = next_;
    skip_body(helper);
    expect(";");
    if (!take("}")) unexpected("\"}\", as a function is one return statement");
    take(";");
    return helper;
  }

 private:
  class Nested {
   public:
    explicit Nested(Parser& parser) : context_(parser.context_) {
      if (++context_.nesting > kMaxNesting)
        parser.tokens_.refuse(parser.peek().at,
                              fmt::format("it is nested past the limit of {} levels", kMaxNesting));
    }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --context_.nesting; }

   private:
    ParserContext& context_;
  };

  const Token& peek(size_t ahead = 0) const { return tokens_[next_ + ahead]; }

  [[noreturn]] void unexpected(const std::string& wanted) const {
    tokens_.refuse(peek().at,
                   fmt::format("expected {}, but found {}", wanted,
                               at_end() ? "the end" : fmt::format("\"{:.40}\"", peek().text)));
  }

  // What `make` gives, with the token's column in its errors.
  template <typename Make>
  std::invoke_result_t<Make> at(const Token& token, const Make& make) const {
    try {
      return make();
    } catch (const Error& error) {
      tokens_.refuse(token.at, error.what());
    }
  }

  Expr one(const Exprs& value, const Token& token) const {
    if (value.size() != 1)
      tokens_.refuse(token.at, "this takes one value, not a tuple. Pick a part, as in a[0]");
    return value[0];
  }

  std::string name() {
    if (peek().kind != Kind::kName) unexpected("a name");
    return tokens_[next_++].text;
  }

  std::optional<DType> type_named(const std::string& words) const {
    const auto found = names_.types.find(words);
    return found != names_.types.end() ? found->second : c_type_named(words);
  }

  // The longest run of words that names a type, or nothing.
  std::string type_words() {
    std::string words;
    while (peek().kind == Kind::kName) {
      const std::string longer = words.empty() ? peek().text : words + " " + peek().text;
      if (!type_named(longer)) break;
      words = longer;
      ++next_;
    }
    return words;
  }

  std::string declared_type(const Helper& helper) {
    static const std::set<std::string> kIgnored = {
        "__device__", "__host__", "__forceinline__", "inline", "static", "constexpr", "const", "&"};
    while (kIgnored.contains(peek().text)) ++next_;
    std::string words = helper.generic.contains(peek().text) ? name() : type_words();
    if (words.empty()) unexpected("a type, as the preamble holds only functions");
    while (kIgnored.contains(peek().text)) ++next_;
    return words;
  }

  // A function of tuples can be tried only when it is called.
  void skip_body(const Helper& helper) {
    if (std::ranges::count(helper.parameters, "auto", &Helper::Parameter::type) > 0) {
      while (!at_end() && peek().text != ";") ++next_;
      return;
    }
    const std::vector<Exprs> stand_ins(helper.parameters.size(), {Expr(1).astype(DType::kInt64)});
    next_ = call(helper, helpers_, stand_ins, peek()).second;
  }

  const std::shared_ptr<const Helper>* find_helper(const std::string& name) const {
    const auto found = std::ranges::find(helpers_, name, &Helper::name);
    return found == helpers_.end() ? nullptr : &*found;
  }

  // Gives a call's result, and the token after the body. A helper sees only the helpers before it,
  // so none recurses.
  std::pair<Exprs, size_t> call(const Helper& helper, Helpers earlier,
                                const std::vector<Exprs>& args, const Token& token) {
    if (args.size() != helper.parameters.size())
      tokens_.refuse(token.at, fmt::format("it takes {} argument(s), not {}",
                                           helper.parameters.size(), args.size()));
    Names names = context_.globals;
    const auto convert = [&](const std::string& type, const Exprs& value) -> Exprs {
      if (type == "auto") return value;
      const Expr x = one(value, token);
      const std::optional<DType> known =
          helper.generic.contains(type) ? std::nullopt : c_type_named(type);
      const DType dtype = known ? *known : names.types.try_emplace(type, x.dtype()).first->second;
      return {at(token, [&] { return x.astype(dtype); })};
    };
    for (size_t k = 0; k < args.size(); ++k)
      names.values[helper.parameters[k].name] = convert(helper.parameters[k].type, args[k]);
    Parser body(context_.preamble, helper.body, names, earlier, context_);
    const Exprs result = body.expression();
    const size_t end = body.place();
    body.expect(";");
    return {convert(helper.result, result), end};
  }

  Exprs binary(int least) {
    Exprs left = unary();
    while (precedence_of(peek()) >= least) {
      const Token& sign = tokens_[next_++];
      const Expr a = one(left, sign);
      const Expr b = one(binary(precedence_of(sign) + 1), sign);
      left = {at(sign, [&] { return c_binary(sign.text, a, b); })};
    }
    return left;
  }

  Exprs converted(const Exprs& value, DType type, const Token& token) const {
    const Expr x = one(value, token);
    return {at(token, [&] { return x.astype(type); })};
  }

  Exprs unary() {
    const Token& token = peek();
    if (++context_.steps > kMostSteps)
      tokens_.refuse(
          token.at,
          fmt::format("with its functions, it is past the limit of {} operands", kMostSteps));
    if (take("-") || take("+") || take("!") || take("~")) {
      const Nested nested(*this);
      const Expr x = one(unary(), token);
      return {at(token, [&] { return c_unary(token.text, x); })};
    }
    const size_t start = next_;
    if (take("(")) {
      const std::optional<DType> cast = type_named(type_words());
      if (cast && take(")")) {
        const Nested nested(*this);
        return converted(unary(), *cast, token);
      }
      next_ = start;
    }
    Exprs value = primary();
    while (take("[")) {
      const Token& number = peek();
      const Term& part = Access::node(value.emplace_back(one(expression(), number))).term;
      if (part.code != Code::kConstant || is_float(part.type) || part.integer < 0 ||
          part.integer + 1 >= std::ssize(value))
        tokens_.refuse(number.at,
                       fmt::format("a part is a constant from 0 to {}", value.size() - 2));
      value = {Expr(value[part.integer])};
      expect("]");
    }
    return value;
  }

  std::vector<Exprs> list(const char* end) {
    std::vector<Exprs> items;
    while (!take(end)) {
      if (!items.empty() && !take(",")) unexpected(fmt::format(R"("," or "{}")", end));
      items.push_back(expression());
    }
    return items;
  }

  Exprs in_parentheses() {
    expect("(");
    Exprs value = expression();
    expect(")");
    return value;
  }

  Exprs primary() {
    const Token& token = peek();
    if (token.kind == Kind::kNumber)
      return {at(tokens_[next_++], [&] { return c_number(token.text); })};
    if (token.text == "(") return in_parentheses();
    if (take("{")) {
      Exprs tuple;
      for (const Exprs& item : list("}")) tuple.push_back(one(item, token));
      if (tuple.empty() || tuple.size() >= kMaxComponents)
        tokens_.refuse(token.at, fmt::format("a tuple has from 1 to {} parts", kMaxComponents - 1));
      return tuple;
    }
    if (take("static_cast")) {
      expect("<");
      const DType to = type();
      expect(">");
      return converted(in_parentheses(), to, token);
    }
    if (const std::optional<DType> to = type_named(type_words()))
      return converted(in_parentheses(), *to, token);
    if (token.kind != Kind::kName) unexpected("a value");
    if (take("std")) expect("::");
    return named(peek());
  }

  Exprs named(const Token& token) {
    std::string word = name();
    if (take("(")) {
      const std::vector<Exprs> args = list(")");
      if (const auto* helper = find_helper(word))
        return call(**helper, helpers_.first(helper - helpers_.data()), args, token).first;
      Exprs plain;
      for (const Exprs& arg : args) plain.push_back(one(arg, token));
      if (const std::optional<Expr> result = at(token, [&] { return c_function(word, plain); }))
        return {*result};
      tokens_.refuse(token.at, fmt::format("there is no function \"{:.40}\"", word));
    }
    if (take(".")) {
      for (const char* part : {"size", "(", ")"}) expect(part);
      word += ".size()";
    }
    if (const auto found = names_.values.find(word); found != names_.values.end())
      return found->second;
    if (const std::optional<Expr> constant = c_constant(word)) return {*constant};
    std::vector<std::string> known;
    for (const auto& entry : names_.values) known.push_back(entry.first);
    tokens_.refuse(token.at, fmt::format("\"{:.40}\" is not known here. The names are {:.200}",
                                         word, fmt::format("{}", fmt::join(known, ", "))));
  }

  const Tokens& tokens_;
  size_t next_;
  const Names& names_;
  Helpers helpers_;
  ParserContext& context_;
};

}  // namespace

CProgram::CProgram(Tokens preamble, const Names& names) : preamble_(std::move(preamble)) {
  ParserContext context{preamble_, names};
  for (size_t next = 0; preamble_[next].kind != Kind::kEnd;) {
    Parser parser(preamble_, next, names, helpers_, context);
    auto helper = std::make_shared<const Helper>(parser.definition());
    next = parser.place();
    helpers_.push_back(std::move(helper));
  }
}

Exprs CProgram::evaluate(const Tokens& text, const Names& names, const std::string& target) const {
  // A function does not see its caller's operands.
  Names globals = names;
  for (const char* operand : {"in0", "a", "b"}) globals.values.erase(operand);
  ParserContext context{preamble_, globals};
  Parser parser(text, 0, names, helpers_, context);
  if (!target.empty()) {
    parser.expect(target);
    parser.expect("=");
  }
  Exprs value = parser.expression();
  parser.finish();
  return value;
}

std::vector<DType> CProgram::types(const Tokens& text, const Names& names) const {
  ParserContext context{preamble_, names};
  Parser parser(text, 0, names, helpers_, context);
  const bool is_braced = parser.take("{");
  std::vector<DType> found = {parser.type()};
  while (parser.take(",")) found.push_back(parser.type());
  if (is_braced) parser.expect("}");
  parser.finish();
  return found;
}

}  // namespace shardwright::internal::te
