#include "models/hf/tokenizer.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "core/types_proto.h"
#include "models/hf/config.h"

namespace shardwright::internal::hf {

using Json = nlohmann::json;

std::string vocabulary_hash(const std::filesystem::path& path, int64_t count) {
  constexpr size_t kMostBytes = 256 << 20;
  const Json file = read_json(path, kMostBytes);
  std::map<int64_t, std::string> tokens;
  try {
    // A Unigram model lists (token, score), and the others map each token to its id.
    const Json& vocab = file.at("model").at("vocab");
    for (const auto& [key, value] : vocab.items()) {
      if (vocab.is_array()) {
        tokens.emplace(tokens.size(), value.at(0));
      } else {
        tokens.emplace(value, key);
      }
    }
    for (const Json& added : file.value("added_tokens", Json()))
      tokens[added.at("id")] = added.at("content");
  } catch (const Json::exception& error) {
    refuse_file(path, fmt::format("is not a tokenizer: {:.200}", error.what()));
  }
  std::string text;
  for (const auto& [id, token] : tokens) {
    if (id < count) text += fmt::format("{} {} {}", id, token.size(), token);
  }
  return fmt::format("{:016x}", stored_hash(text));
}

std::filesystem::path tokenizer_of(const std::string& record) {
  const std::filesystem::path folder =
      record.empty() ? "" : Json::parse(record).value("folder", "");
  return !folder.empty() && is_there(folder / "tokenizer.json") ? folder / "tokenizer.json" : "";
}

}  // namespace shardwright::internal::hf
