#include "models/hf/record.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/base/error.h"
#include "core/io/files.h"
#include "models/hf/config.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Templates = std::map<std::string, std::string>;

constexpr size_t kMostManifestBytes = 16 << 20;

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Null if `object` is no object, or lacks the key.
Json field(const Json& object, const char* key) {
  return object.contains(key) ? object.at(key) : Json();
}

// Calls `use` with a checkpoint's record, which a user may have edited.
template <typename Use>
auto with_record(const std::string& record, const Use& use) {
  try {
    return use(record.empty() ? Json::object() : Json::parse(record));
  } catch (const Json::exception& error) {
    throw ValueError(
        fmt::format("the checkpoint's record of its model is damaged: {:.200}", error.what()));
  }
}

// An earlier `prepare` recorded only the name that the user gave it.
fs::path folder_in(const Json& tokenizer) {
  const fs::path place = tokenizer.value("folder", tokenizer.value("name", ""));
  std::error_code ignored;
  if (place.empty() || !is_there(place)) return {};
  return fs::is_directory(place, ignored) ? fs::absolute(place) : fs::absolute(place).parent_path();
}

// A template's name becomes that of a file in the export.
void check_template_name(const fs::path& manifest, const std::string& name) {
  constexpr size_t kLongest = 200;
  if (name.empty() || name.size() > kLongest ||
      name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
    refuse_file(manifest, fmt::format("has a chat template with the bad name \"{:.40}\"", name));
}

// Version 1 took one side of settings that contradict each other, and gave all of a Mistral's
// layers the window. This spells out what it then computed, and drops what it did not.
Json as_version_one_read(Json config) {
  const Json type = field(config, "model_type");
  if (type == "gpt2") return config;
  const char* key = field(config, "rope_scaling").is_null() ? "rope_parameters" : "rope_scaling";
  Json theta;
  for (const Json& place : {config, field(config, "rope_parameters"), field(config, key)}) {
    if (!field(place, "rope_theta").is_null()) theta = place.at("rope_theta");
  }
  if (!field(config, "rope_scaling").is_null() && !field(config, "rope_parameters").is_null()) {
    config.erase("rope_parameters");
    if (!theta.is_null()) config["rope_theta"] = theta;
  }
  if (!field(config, "rope_theta").is_null()) config["rope_theta"] = theta;

  const Json layers = field(config, "layer_types");
  const bool names_window =
      std::ranges::any_of(layers, [](const Json& each) { return each == "sliding_attention"; });
  const bool had_windows = type != "llama" && field(config, "use_sliding_window") == true &&
                           !config.value("sliding_window", Json(true)).is_null();
  if (type == "mistral" || (names_window && !had_windows)) config.erase("layer_types");
  if (const Json pad = field(config, "pad_token_id");
      pad.is_number() && pad >= field(config, "vocab_size"))
    config["pad_token_id"] = nullptr;
  return config;
}

}  // namespace

Tokenizer tokenizer_in(const Json& entry) {
  return {entry.at("folder").get<std::string>(), entry.at("size"), entry.at("hash")};
}

Json json_of(const Tokenizer& tokenizer) {
  return {
      {"folder", tokenizer.folder.string()}, {"size", tokenizer.size}, {"hash", tokenizer.hash}};
}

fs::path tokenizer_folder_of(const fs::path& prepared) {
  const fs::path path = prepared / "prepared.json";
  try {
    return folder_in(read_json(path, kMostManifestBytes).at("tokenizer"));
  } catch (const Json::exception& error) {
    refuse_file(path, fmt::format("is damaged: {:.200}", error.what()));
  }
}

std::string describe_data(const std::vector<fs::path>& folders) {
  if (folders.empty()) return "";
  Templates templates;
  std::map<std::string, fs::path> first_with;
  std::set<int64_t> stop_tokens;
  Tokenizer largest;
  // Templates spell special tokens by role, so the roles are those of a conversation's tokenizer.
  fs::path roles;
  for (const fs::path& folder : folders) {
    const fs::path path = folder / "prepared.json";
    try {
      const Json manifest = read_json(path, kMostManifestBytes);
      const Json& tokenizer = manifest.at("tokenizer");
      if (tokenizer.at("size") > largest.size)
        largest = {folder_in(tokenizer), tokenizer.at("size"), tokenizer.at("hash")};
      if (roles.empty() && manifest.at("chat") == true) roles = folder_in(tokenizer);
      stop_tokens.merge(manifest.value("stop_tokens", std::set<int64_t>()));
      for (const auto& [name, source] : manifest.value("chat_templates", Templates())) {
        check_template_name(path, name);
        first_with.try_emplace(name, folder);
        if (templates.try_emplace(name, source).first->second == source) continue;
        throw ValueError(fmt::format(
            "\"{}\" and \"{}\" were prepared with different chat templates, and a model is served "
            "with only one. Prepare them with the same --tokenizer and --chat-template",
            first_with.at(name).string(), folder.string()));
      }
    } catch (const Json::exception& error) {
      refuse_file(path, fmt::format("is damaged: {:.200}", error.what()));
    }
  }
  return text_of({{"tokenizer", json_of(largest)},
                  {"special_tokens", special_tokens_in(roles.empty() ? largest.folder : roles)},
                  {"chat_templates", templates},
                  {"stop_tokens", stop_tokens}});
}

std::string after_training(const std::string& record, const std::string& data) {
  if (record.empty() || data.empty()) return record;
  return with_record(record, [&](Json changed) {
    Json now = Json::parse(data);
    const Json before = changed.value("data", now);
    // The newest way to spell a conversation replaces an earlier one. Plain text leaves it be.
    const Json& templates = before.at("chat_templates");
    const bool is_respelled =
        !std::ranges::all_of(now.at("chat_templates").get<Templates>(), [&](const auto& entry) {
          return templates.value(entry.first, entry.second) == entry.second;
        });
    if (!is_respelled) {
      if (now.at("chat_templates").empty() && !templates.empty())
        now["special_tokens"] = before.at("special_tokens");
      now["chat_templates"].update(templates);
      std::set<int64_t> stop_tokens = now.at("stop_tokens");
      stop_tokens.merge(before.at("stop_tokens").get<std::set<int64_t>>());
      now["stop_tokens"] = stop_tokens;
    }
    // A tokenizer's folder may have gone since, and one that the earlier data needs may be larger.
    const Tokenizer earlier = tokenizer_in(before.at("tokenizer"));
    const Tokenizer later = tokenizer_in(now.at("tokenizer"));
    if (earlier.size > later.size || (earlier.hash == later.hash && later.folder.empty()))
      now["tokenizer"] = before.at("tokenizer");
    if (now.at("special_tokens").empty()) now["special_tokens"] = before.at("special_tokens");
    changed["data"] = now;
    return text_of(changed);
  });
}

std::string after_loading(const std::string& record, const std::string& earlier) {
  if (record.empty()) return record;
  return with_record(earlier, [&](const Json& stored) {
    Json changed = Json::parse(record);
    const auto inherit = [&](const char* key) {
      changed.erase(key);
      if (stored.contains(key)) changed[key] = stored.at(key);
    };
    inherit("data");
    if (!changed.contains("tokenizer")) inherit("tokenizer");
    // The hub may have a newer commit by now, but the weights came from the earlier one.
    if (changed.contains("name") && changed.at("name") == field(stored, "name") &&
        origin_in(record).commit != origin_in(earlier).commit) {
      inherit("folder");
      inherit("revision");
    }
    return text_of(changed);
  });
}

ModelOrigin origin_in(const std::string& record) {
  return with_record(record, [](const Json& stored) {
    ModelOrigin origin;
    origin.folder = stored.value("folder", "");
    origin.name = stored.value("name", "");
    origin.revision = stored.value("revision", "");
    // The hub's cache names each snapshot after its commit.
    if (!origin.name.empty()) origin.commit = origin.folder.filename();
    if (stored.contains("tokenizer")) {
      origin.tokenizer = tokenizer_in(stored.at("tokenizer"));
      origin.has_added_tokens = stored.at("tokenizer").at("adds_tokens");
    }
    return origin;
  });
}

Json config_in(const Json& record) {
  const Json& config = record.at("config");
  return record.at("version") == 1 ? as_version_one_read(config) : config;
}

Json config_to_continue(Json config, const std::string& earlier) {
  if (earlier.empty()) return config;
  const Json trained = with_record(earlier, config_in);
  Json settled = as_version_one_read(config);
  const bool began_so = std::ranges::all_of(
      std::array{"rope_theta", "rope_scaling", "rope_parameters", "layer_types", "pad_token_id"},
      [&](const char* key) { return field(settled, key) == field(trained, key); });
  return began_so ? settled : config;
}

}  // namespace shardwright::internal::hf
