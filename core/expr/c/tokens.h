// The tokens of a C expression.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardwright::internal::te {

struct Token {
  enum class Kind : uint8_t { kName, kNumber, kSign, kEnd };

  Kind kind = Kind::kEnd;
  std::string text;
  size_t at = 0;  // In bytes.
};

class Tokens {
 public:
  static constexpr size_t kMostBytes = 64 << 10;

  // `title` names the text in errors. Comments and a byte-order mark are passed over.
  Tokens(std::string title, std::string text);

  // A number past the last token gives the end token.
  const Token& operator[](size_t number) const {
    return tokens_[std::min(number, tokens_.size() - 1)];
  }

  // Throws a ValueError that gives the column of a byte.
  [[noreturn]] void refuse(size_t at, std::string_view why) const;

 private:
  size_t skip_blanks(size_t at) const;
  Token read(size_t at) const;

  std::string title_;
  std::string text_;
  std::vector<Token> tokens_;
};

}  // namespace shardwright::internal::te
