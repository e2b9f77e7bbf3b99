// Who takes part in a job, and how they find it.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardwright::internal {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A server's address, and what a call to it needs. A job's servers differ only in their addresses.
struct Endpoint {
  std::string address;  // "10.0.0.5:41023"
  std::string token;
  std::string certificate = {};  // The certificate and the key are in PEM, or empty without TLS.
  std::string key = {};
  std::vector<std::string> other_addresses = {};  // Of the same server.
};

// What a coordinator leaves for those who look for it.
struct JobFile {
  Endpoint endpoint;
  std::string launch;  // Tells this launch from others that have written the same file.
};

constexpr int kRunFormatVersion = 1;
constexpr const char* kJobFile = "job.json";

// Writes the file atomically, readable by its owner alone.
void write_job_file(const std::filesystem::path& folder, const JobFile& job);
// Returns nothing if there is no such file, or it cannot be read.
std::optional<JobFile> read_job_file(const std::filesystem::path& folder);

// What a worker says of itself.
struct WorkerInfo {
  int rank = 0;
  std::string host;
  int64_t pid = 0;
  std::filesystem::path log;
  std::string address;  // The address of its monitoring server.
  std::string machine;
};

// This release, as in "1.2.3". A coordinator takes only workers of its own.
std::string version();

// How often each worker of a job shows that it is alive.
Seconds heartbeat_interval(int ranks);

}  // namespace shardwright::internal
