// The settings in one object of a config.json. A null counts as absent, and whatever is wrong is a
// ValueError that names the file and the setting.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/io/files.h"

namespace shardwright::internal::hf {

class Settings {
 public:
  using Json = nlohmann::json;

  Settings(const std::filesystem::path& path, Json json, bool only_shapes)
      : path_(path), json_(std::move(json)), only_shapes_(only_shapes) {}

  bool has(const char* key) const { return json_.contains(key) && !json_[key].is_null(); }
  const Json& json() const { return json_; }

  template <typename Value>
  Value get(const char* key, Value usual) const {
    if (!has(key)) return usual;
    try {
      return json_[key].get<Value>();
    } catch (const Json::exception& error) {
      refuse_file(path_, fmt::format("has a bad {}: {}", key, error.what()));
    }
  }

  Settings within(const char* key) const {
    return {path_, get(key, Json::object_t()), only_shapes_};
  }

  // Without a `usual` value, the next two require the setting.
  int64_t size(const char* key, int64_t usual = 0) const {
    const double value = get(key, static_cast<double>(usual));
    if (value < 1 || value > kLargestSize || value != std::floor(value))
      refuse_file(path_,
                  fmt::format("needs {} to be a whole number from 1 to {}", key, kLargestSize));
    return static_cast<int64_t>(value);
  }

  double positive(const char* key, double usual = 0) const {
    const double value = get(key, usual);
    if (value <= 0) refuse_file(path_, fmt::format("needs {} to be above 0", key));
    return value;
  }

  double probability(const char* key, double usual) const {
    const double value = get(key, usual);
    if (value < 0 || value >= 1)
      refuse_file(path_, fmt::format("needs {} to be from 0 to below 1", key));
    return value;
  }

  // An absent setting means the first of the choices.
  void require(const char* key, const std::vector<Json>& known) const {
    const Json value = get(key, known[0]);
    if (only_shapes_ || std::ranges::find(known, value) != known.end()) return;
    refuse_file(path_,
                fmt::format("has {} = {:.80}, and Shardwright has only {}", key, value.dump(),
                            known.size() == 1 ? known[0].dump() : Json(known).dump()));
  }

  // Each of `one` and `other` is a setting with its value.
  [[noreturn]] void refuse_both(std::string_view one, std::string_view other) const {
    refuse_file(path_, fmt::format("contradicts itself: it has {}, but {}. Change or remove one",
                                   one, other));
  }

  // As in `rope_theta = 10000`, for an error.
  std::string show(const char* key) const {
    return fmt::format("{} = {:.200}", key, json_.value(key, Json()).dump());
  }

  [[noreturn]] void refuse(std::string_view problem) const { refuse_file(path_, problem); }

 private:
  static constexpr int64_t kLargestSize = 1 << 24;

  const std::filesystem::path& path_;
  Json json_;
  bool only_shapes_;
};

}  // namespace shardwright::internal::hf
