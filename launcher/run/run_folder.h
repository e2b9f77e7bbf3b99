// A run's `--out`, whose files docs/cli.md lists.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/rpc/endpoint.h"
#include "launcher/run/journal.h"
#include "launcher/run/run_status.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// Throws a ValueError unless `out` is absent, or is a folder with none of a run's files. With
// `resume` it may have a run whose coordinator has gone.
void require_free(const std::filesystem::path& out, bool resume);

// The launcher's hold on a folder. The run is live while this exists.
class RunFolder {
 public:
  // Makes and claims the folder, atomically: of two jobs, one gets a ValueError. So does a folder
  // that cannot be written. Until `begin`, a new run leaves nothing behind.
  RunFolder(std::filesystem::path out, bool resume, const JobFile& job);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  // Writes the run's first files. A failure is a ValueError.
  void begin(const Plan& plan, std::string_view status, bool with_token_file);

  std::filesystem::path logs() const;

  // Drops the metrics of later steps, which are about to be done again. Call it before
  // `add_metrics`.
  void rewind(int64_t step);
  void add_metrics(const Metrics& metrics);
  // Tries once more to write the metrics that a full disk has held back, and says whether all are
  // now written.
  bool flush_metrics();
  // Returns when the metrics that have been written are on the disk. Any thread may call it.
  void sync_metrics() const;

  // Takes a JSON object. A failure is only a warning.
  void write_status(std::string_view status);
  // Takes a JSON list of rows, as KernelTable gives it.
  void write_profile(std::string_view rows);

 private:
  void claim(bool resume);
  void abandon();

  std::filesystem::path out_;
  Endpoint endpoint_;
  bool made_folder_ = false;
  bool disposable_ = false;
  FileHandle lock_;  // The locked metrics file.
  Journal metrics_;
  std::optional<Journal> events_;
};

// What the run's own files say.
struct StoredRun {
  bool live = false;                 // Whether its launcher holds the lock.
  std::optional<Endpoint> endpoint;  // Only its owner can read this.
  std::string status;                // JSON, as last written.
};

// A folder that holds no run is a ValueError.
StoredRun read_run(const std::filesystem::path& out);
// The last step in the run's metrics, which may be newer than its status.
int64_t last_step_of(const std::filesystem::path& out);

}  // namespace shardwright::internal
