// A run's `--out`, whose files docs/cli.md lists.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/endpoint.h"
#include "launcher/process.h"
#include "parallel/plan.h"

namespace shardwright::internal {

constexpr int kRunFormatVersion = 1;

// A ValueError, unless `out` is absent or a folder with none of a run's files.
void require_no_run(const std::filesystem::path& out);

// The launcher's hold on a folder. The run is live while this exists.
class RunFolder {
 public:
  // Makes and claims the folder, atomically: of two jobs, one gets a ValueError. So does a folder
  // that cannot be written, and then nothing of the run is left in it.
  RunFolder(std::filesystem::path out, const Endpoint& endpoint, const Plan& plan,
            std::string_view status);

  std::filesystem::path logs() const;

  // Both take one JSON object.
  void add_metrics(std::string_view line);
  void write_status(std::string_view status);
  // A list of rows, as KernelTable gives it.
  void write_profile(std::string_view rows);

 private:
  std::filesystem::path out_;
  FileHandle metrics_;  // Locked.
};

// What the run's own files say.
struct StoredRun {
  bool live = false;                 // Whether its launcher is.
  std::optional<Endpoint> endpoint;  // Only its owner can read this.
  std::string status;                // JSON, as last written.
  int64_t steps = 0;                 // In the metrics, which may be newer than that.
};

// A folder that holds no run is a ValueError.
StoredRun read_run(const std::filesystem::path& out);

}  // namespace shardwright::internal
