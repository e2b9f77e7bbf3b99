#include "core/expr/c/tokens.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"

namespace shardwright::internal::te {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_in_name(char letter) {
  return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}

}  // namespace

Tokens::Tokens(std::string title, std::string text)
    : title_(std::move(title)), text_(std::move(text)) {
  if (text_.size() > kMostBytes)
    throw ValueError(fmt::format("{} is past the limit of {} bytes", title_, kMostBytes));
  if (text_.starts_with("\xef\xbb\xbf")) text_.erase(0, 3);
  for (size_t at = skip_blanks(0); at < text_.size();
       at = skip_blanks(at + tokens_.back().text.size()))
    tokens_.push_back(read(at));
  tokens_.push_back({.at = text_.size()});
}

void Tokens::refuse(size_t at, std::string_view why) const {
  const std::string_view before = std::string_view(text_).substr(0, at);
  const std::string_view line = before.substr(before.rfind('\n') + 1);
  const auto column =
      1 + std::ranges::count_if(line, [](char byte) { return (byte & 0xc0) != 0x80; });
  const std::string row = text_.find('\n') == std::string::npos
                              ? ""
                              : fmt::format("line {}, ", 1 + std::ranges::count(before, '\n'));
  throw ValueError(fmt::format("{}, at {}column {}: {}", title_, row, column, why));
}

size_t Tokens::skip_blanks(size_t at) const {
  while (true) {
    at = std::min(text_.find_first_not_of(" \t\r\n\f\v", at), text_.size());
    const bool is_block = text_.compare(at, 2, "/*") == 0;
    if (!is_block && text_.compare(at, 2, "//") != 0) return at;
    const size_t end = text_.find(is_block ? "*/" : "\n", at + 2);
    if (end == std::string::npos && is_block) refuse(at, "the comment has no end");
    at = end == std::string::npos ? text_.size() : end + (is_block ? 2 : 1);
  }
}

Token Tokens::read(size_t at) const {
  const bool is_number = is_digit(text_[at]) || (text_[at] == '.' && is_digit(text_[at + 1]));
  if (is_number || is_in_name(text_[at])) {
    const bool is_hex = text_.compare(at, 2, "0x") == 0 || text_.compare(at, 2, "0X") == 0;
    const auto goes_on = [&](size_t k) {
      const bool is_exponent_sign =
          (text_[k] == '+' || text_[k] == '-') && !is_hex && (text_[k - 1] | ' ') == 'e';
      return is_in_name(text_[k]) || (is_number && (text_[k] == '.' || is_exponent_sign));
    };
    size_t end = at + 1;
    while (end < text_.size() && goes_on(end)) ++end;
    return {is_number ? Token::Kind::kNumber : Token::Kind::kName, text_.substr(at, end - at), at};
  }
  for (const char* sign : {"<=", ">=", "==", "!=", "&&", "||", "<<", ">>", "::", "++", "--"}) {
    if (text_.compare(at, 2, sign) == 0) return {Token::Kind::kSign, sign, at};
  }
  if (std::string_view("+-*/%&|^~!<>=?:(){}[],;.").find(text_[at]) == std::string_view::npos) {
    refuse(at, text_[at] > ' ' && text_[at] <= '~'
                   ? fmt::format("'{}' has no meaning in an expression", text_[at])
                   : "this character has no meaning in an expression");
  }
  return {Token::Kind::kSign, text_.substr(at, 1), at};
}

}  // namespace shardwright::internal::te
