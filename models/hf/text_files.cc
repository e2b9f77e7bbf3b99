#include "models/hf/text_files.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/io/files.h"
#include "models/hf/config.h"
#include "models/hf/record.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Texts = std::map<std::string, std::string>;

constexpr std::array kVocabularyFiles = {kTokenizerName, "tokenizer.model", "vocab.json"};
constexpr std::array kOtherFiles = {"tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json", "merges.txt"};
constexpr const char* kTemplateName = "chat_template.jinja";
constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr const char* kGenerationName = "generation_config.json";
constexpr size_t kMostBytes = 256 << 20;

bool has_file(const fs::path& folder, const fs::path& name) {
  return !folder.empty() && is_there(folder / name);
}

bool has_tokenizer(const fs::path& folder) {
  return std::ranges::any_of(kVocabularyFiles,
                             [&](const char* name) { return has_file(folder, name); });
}

void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(path.parent_path());
  write_atomically(path, bytes);
}

void copy_if_there(const fs::path& from, const fs::path& to, const fs::path& name) {
  if (has_file(from, name)) write_file(to / name, MappedFile(from / name).bytes());
}

// A file that `edit` leaves as it was keeps its bytes. One that is missing begins as an empty
// object.
void edit_json(const fs::path& path, const std::function<void(Json&)>& edit) {
  const Json before = is_there(path) ? read_json(path, kMostBytes) : Json::object();
  Json after = before;
  edit(after);
  if (after == before) return;
  // "No limit" is a whole number of 31 digits, which would be written back as a float.
  if (after.value("model_max_length", Json()).is_number_float()) after.erase("model_max_length");
  write_atomically(path, after.dump(2) + "\n");
}

// Of the folders whose tokenizer has every token that the model trained on, the one with the most
// tokens. The data's comes first, as the same tokens may be split or framed in other ways.
fs::path choose_tokenizer(const Json& record, const fs::path& given) {
  if (!given.empty() && !has_tokenizer(given))
    refuse_file(given, "is not a folder with a tokenizer");
  const fs::path own = record.at("folder").get<std::string>();
  std::vector<Tokenizer> needed;
  if (record.contains("data")) needed.push_back(tokenizer_in(record.at("data").at("tokenizer")));
  if (record.contains("tokenizer")) needed.push_back(tokenizer_in(record.at("tokenizer")));
  if (needed.empty()) return given.empty() ? own : given;

  std::vector<fs::path> candidates = {given};
  if (given.empty()) candidates = {needed.front().folder, needed.back().folder, own};
  candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
  fs::path best;
  int64_t most = 0;
  for (const fs::path& folder : candidates) {
    const std::optional<Vocabulary> found = Vocabulary::in(folder);
    const auto is_held = [&](const Tokenizer& each) { return found->begins_with(each); };
    if (!found || found->size() <= most || !std::ranges::all_of(needed, is_held)) continue;
    best = folder;
    most = found->size();
  }
  if (!best.empty()) return best;
  // Only a tokenizer.json can be compared.
  const fs::path& last = candidates.back();
  if (!has_file(last, kTokenizerName) && (!given.empty() || !record.contains("tokenizer")))
    return last;
  throw ValueError(fmt::format(
      "the model was trained with the tokenizer of {} tokens that was in \"{}\", and \"{}\" does "
      "not have it. Name a folder that does with --tokenizer",
      needed.back().size, needed.back().folder.string(),
      (given.empty() ? needed.back().folder : given).string()));
}

// A template may write a special token by its role, as in `{{ eos_token }}`.
void set_special_tokens(const Texts& trained, const fs::path& folder) {
  const Texts present = special_tokens_in(folder);
  for (const auto& entry : trained) {
    if (present.contains(entry.first) && present.at(entry.first) == entry.second) continue;
    const auto set = [&](Json& settings) { settings[entry.first] = entry.second; };
    edit_json(folder / "tokenizer_config.json", set);
    if (has_file(folder, "special_tokens_map.json"))
      edit_json(folder / "special_tokens_map.json", set);
  }
}

void copy_templates(const fs::path& from, const fs::path& to) {
  for (const char* name : {kTemplateName, "chat_template.json"}) copy_if_there(from, to, name);
  if (!has_file(from, kTemplateFolder)) return;
  for (const std::string& name : names_in(from / kTemplateFolder)) {
    if (name.ends_with(".jinja")) copy_if_there(from, to, fs::path(kTemplateFolder) / name);
  }
}

// `transformers` takes the files, and some other readers the settings, so the two must agree.
void write_templates(const Texts& templates, const fs::path& folder) {
  Json listed = Json::array();
  for (const auto& [name, source] : templates) {
    write_file(
        name == "default" ? folder / kTemplateName : folder / kTemplateFolder / (name + ".jinja"),
        source);
    listed.push_back({{"name", name}, {"template", source}});
  }
  if (templates.size() == 1 && templates.contains("default")) listed = templates.at("default");
  edit_json(folder / "tokenizer_config.json", [&](Json& settings) {
    if (settings.contains("chat_template")) settings["chat_template"] = listed;
  });
}

// One token is written as a number, and several as a list.
void add_stop_tokens(const std::vector<int64_t>& tokens, Json& settings) {
  const Json before = settings.value("eos_token_id", Json());
  Json all = before.is_number() ? Json::array({before}) : before;
  const size_t count = all.size();
  for (const int64_t token : tokens) {
    if (std::find(all.begin(), all.end(), token) == all.end()) all.push_back(token);
  }
  if (all.size() > count) settings["eos_token_id"] = all.size() == 1 ? all[0] : all;
}

// A turn ends with one of the data's stop tokens, and a document with the tokenizer's own.
std::vector<int64_t> stop_tokens_of(const Json& data, const fs::path& folder) {
  std::vector<int64_t> tokens = data.at("stop_tokens");
  const Texts roles = data.at("special_tokens");
  if (!roles.contains("eos_token")) return tokens;
  const std::optional<Vocabulary> vocabulary = Vocabulary::in(folder);
  if (const auto end = vocabulary ? vocabulary->id_of(roles.at("eos_token")) : std::nullopt)
    tokens.push_back(*end);
  return tokens;
}

// Without a generation_config.json, `transformers` makes one from config.json.
void write_stop_tokens(const std::vector<int64_t>& tokens, const fs::path& folder, Json& config) {
  add_stop_tokens(tokens, config);
  if (tokens.empty()) return;
  const bool is_new = !has_file(folder, kGenerationName);
  edit_json(folder / kGenerationName, [&](Json& settings) {
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (is_new && config.contains(key)) settings[key] = config.at(key);
    }
    add_stop_tokens(tokens, settings);
  });
}

}  // namespace

std::string write_text_files(const Json& record, const fs::path& tokenizer, const fs::path& folder,
                             Json& config) {
  const fs::path from = choose_tokenizer(record, tokenizer);
  const fs::path own = record.at("folder").get<std::string>();
  for (const char* name : kVocabularyFiles) copy_if_there(from, folder, name);
  for (const char* name : kOtherFiles) copy_if_there(from, folder, name);
  copy_if_there(has_file(own, kGenerationName) || tokenizer.empty() ? own : tokenizer, folder,
                kGenerationName);
  const Json data = record.value("data", Json::object());
  if (const Texts templates = data.value("chat_templates", Texts()); templates.empty()) {
    copy_templates(from, folder);
  } else {
    write_templates(templates, folder);
  }
  if (!data.empty()) {
    if (has_tokenizer(from)) set_special_tokens(data.at("special_tokens"), folder);
    write_stop_tokens(stop_tokens_of(data, folder), folder, config);
  }
  if (has_tokenizer(from) || (from.empty() && data.empty())) return "";
  return from.empty()
             ? "the export has no tokenizer, as that of its data is gone"
             : fmt::format("the export has no tokenizer, as \"{}\" has none", from.string());
}

}  // namespace shardwright::internal::hf
