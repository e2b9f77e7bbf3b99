// Who takes part in a job, and how they find it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace shardwright::internal {

// A coordinator's address, and the secret that every call to it needs.
struct Endpoint {
  std::string address;
  std::string token;
};

// The token reaches a worker in this environment variable, since any user can read an argv.
constexpr const char* kTokenVariable = "SHARDWRIGHT_TOKEN";

// What a worker says of itself.
struct WorkerInfo {
  int rank = 0;
  std::string host;
  int64_t pid = 0;
  std::filesystem::path log;
};

// This release, as in "0.1.0". A coordinator takes only workers of its own.
std::string version();

// The job's status as JSON, or nothing if its coordinator does not answer within two seconds.
std::optional<std::string> fetch_status(const Endpoint& endpoint);

}  // namespace shardwright::internal
