#include "models/hf/tokenizer.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "core/io/files.h"
#include "core/io/types_proto.h"
#include "models/hf/config.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t kMostTokenizerBytes = 256 << 20;

// An empty object if there is no such file.
Json read_if_there(const fs::path& folder, const char* name) {
  return is_there(folder / name) ? read_json(folder / name, kMostTokenizerBytes) : Json::object();
}

// As in `transformers`, the older file counts only if the newer one lists no tokens.
Json settings_in(const fs::path& folder) {
  Json settings = read_if_there(folder, "tokenizer_config.json");
  if (!settings.contains("added_tokens_decoder"))
    settings.update(read_if_there(folder, "special_tokens_map.json"));
  return settings;
}

// A token is its text, or an object that also has options. Empty for anything else.
std::string token_text(const Json& token) {
  const Json text = token.is_object() ? token.value("content", Json()) : token;
  return text.is_string() ? text.get<std::string>() : "";
}

// The tokens that the settings name, in the order in which `transformers` adds any that are new.
std::vector<std::string> tokens_named_in(const fs::path& folder) {
  const Json settings = settings_in(folder);
  std::map<int64_t, std::string> numbered;
  if (settings.contains("added_tokens_decoder")) {
    for (const auto& [id, token] : settings.at("added_tokens_decoder").items())
      numbered[Json::parse(id)] = token_text(token);
  } else {
    const Json older = read_if_there(folder, "added_tokens.json");
    for (const auto& [token, id] : older.items()) numbered[id] = token;
  }
  std::vector<std::string> tokens;
  tokens.reserve(numbered.size());
  for (const auto& [id, token] : numbered) tokens.push_back(token);
  for (const auto& [role, token] : settings.items()) {
    if (role.ends_with("_token")) tokens.push_back(token_text(token));
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& token : settings.value(key, Json())) tokens.push_back(token_text(token));
  }
  return tokens;
}

}  // namespace

Vocabulary::Vocabulary(const fs::path& path) {
  const Json file = read_json(path, kMostTokenizerBytes);
  try {
    // A Unigram model lists (token, score), and the others map each token to its id.
    const Json& vocab = file.at("model").at("vocab");
    for (const auto& [key, value] : vocab.items()) {
      if (vocab.is_array()) {
        tokens_.emplace(tokens_.size(), value.at(0));
      } else {
        tokens_.emplace(value, key);
      }
    }
    for (const Json& added : file.value("added_tokens", Json()))
      tokens_[added.at("id")] = added.at("content");
    std::unordered_set<std::string_view> known = {""};
    for (const auto& [id, token] : tokens_) known.insert(token);
    for (const std::string& token : tokens_named_in(fs::absolute(path).parent_path())) {
      if (!known.contains(token)) known.insert(tokens_.emplace(size(), token).first->second);
    }
  } catch (const Json::exception& error) {
    refuse_file(path, fmt::format("is not a tokenizer: {:.200}", error.what()));
  }
}

std::optional<Vocabulary> Vocabulary::in(const fs::path& folder) {
  if (folder.empty() || !is_there(folder / kTokenizerName)) return std::nullopt;
  return Vocabulary(folder / kTokenizerName);
}

std::string Vocabulary::hash(int64_t count) const {
  std::string text;
  for (const auto& [id, token] : tokens_) {
    if (id < count) text += fmt::format("{} {} {}", id, token.size(), token);
  }
  return fmt::format("{:016x}", stored_hash(text));
}

std::optional<int64_t> Vocabulary::id_of(const std::string& token) const {
  for (auto entry = tokens_.rbegin(); entry != tokens_.rend(); ++entry) {
    if (entry->second == token) return entry->first;
  }
  return std::nullopt;
}

std::map<std::string, std::string> special_tokens_in(const fs::path& folder) {
  std::map<std::string, std::string> tokens;
  const Json settings = folder.empty() ? Json::object() : settings_in(folder);
  for (const auto& [role, token] : settings.items()) {
    if (role.ends_with("_token") && !token_text(token).empty()) tokens[role] = token_text(token);
  }
  return tokens;
}

}  // namespace shardwright::internal::hf
