// Runs the real `shardwright` command, as a user would.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "tests/files.h"

namespace shardwright::internal {

using Json = nlohmann::json;
using Words = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

// Far above what anything here takes, even with every kernel still to compile.
constexpr std::chrono::seconds kHangLimit(300);

// Whether the condition comes true within the limit.
bool eventually(const std::function<bool()>& condition, std::chrono::seconds limit = kHangLimit);

Words operator+(Words a, const Words& b);

std::filesystem::path program();
std::string prose();  // The path of some text.

struct Outcome {
  int status = 0;      // Or minus the signal that killed it.
  std::string output;  // Standard output and standard error.
};

// Killed when this object goes.
class Process {
 public:
  explicit Process(const Words& arguments, Variables environment = {});
  ~Process();

  pid_t pid() const { return pid_; }
  // What the command's TMPDIR is.
  const std::filesystem::path& temporary() const { return temporary_.path(); }

  bool ended();
  // Throws if it hangs.
  Outcome wait();

 private:
  ScratchFolder folder_;
  ScratchFolder temporary_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

Outcome run_command(const Words& arguments, const Variables& environment = {});

// Throws unless the command succeeds.
Json run_for_json(const Words& arguments);

// A `train` command and its `--out`.
class Training {
 public:
  // `flags` follow these, and may replace them: gpt2-mini on the CPU, 12 x 8 tokens of `prose`.
  // A switch has an empty value.
  explicit Training(const Variables& flags, const Variables& environment = {});

  static Words arguments(Variables flags);

  const std::filesystem::path& out() const { return out_; }
  Process& process() { return process_; }

  // Each throws if the command fails first.
  Training& wait_for_step(size_t step);
  Training& finish();

  std::vector<Json> metrics() const;
  Json status() const;

 private:
  ScratchFolder folder_;
  std::filesystem::path out_;
  Process process_;
};

// Children, their children, and so on.
std::vector<pid_t> descendants_of(pid_t ancestor);

// Whether they have all ended within the ten seconds that the command promises.
bool all_end(const std::vector<pid_t>& processes);

}  // namespace shardwright::internal
