// Telling tokenizers apart.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace shardwright::internal::hf {

constexpr const char* kTokenizerName = "tokenizer.json";

// Where a tokenizer was, and what to know it by.
struct Tokenizer {
  std::filesystem::path folder;  // Empty if that is not known.
  int64_t size = 0;
  std::string hash;  // The hash of all its tokens.
};

// What the ids of a tokenizer.json stand for.
class Vocabulary {
 public:
  explicit Vocabulary(const std::filesystem::path& path);
  // Returns none if the folder has no tokenizer.json, or its path is empty.
  static std::optional<Vocabulary> in(const std::filesystem::path& folder);

  // One more than the largest id.
  int64_t size() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }
  // The hash of the first `count` ids, however the file is spelled.
  std::string hash(int64_t count) const;
  // Whether it has all of the other's tokens, under the same ids.
  bool begins_with(const Tokenizer& other) const { return hash(other.size) == other.hash; }
  std::optional<int64_t> id_of(const std::string& token) const;

 private:
  std::map<int64_t, std::string> tokens_;
};

inline std::string vocabulary_hash(const std::filesystem::path& path, int64_t count) {
  return Vocabulary(path).hash(count);
}

// The special tokens by role, as in "eos_token", from the settings beside a tokenizer.
std::map<std::string, std::string> special_tokens_in(const std::filesystem::path& folder);

}  // namespace shardwright::internal::hf
