// A run, as the commands that watch it see it.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

using Json = nlohmann::ordered_json;

// Calls `use` with the status: the coordinator's if it answers, and otherwise the folder's. A
// status that lacks what `use` reads is a ValueError.
void with_status(const std::filesystem::path& out, const std::function<void(const Json&)>& use);

// Throws a ValueError unless the run is live and this user may call it.
Endpoint live_endpoint(const std::filesystem::path& out);

// Bytes that are not UTF-8 are replaced.
std::string dump(const Json& json);

// Replaces each control character with "?", so that a name cannot command the terminal.
std::string printable(std::string text);

// "running, at step 5 of 100: loss 2.7310, 4102 tokens/s"
std::string headline(const Json& status);
// What a worker of a live run is doing, or for how long it has not answered.
std::string activity_of(const Json& worker);
bool is_silent(const Json& worker);

}  // namespace shardwright::internal
