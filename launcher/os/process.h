// Child processes and file descriptors.
#pragma once

#include <sys/types.h>

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/files.h"

namespace shardwright::internal {

// Throws an Error: "<what>: <the text of errno>".
[[noreturn]] void throw_errno(const std::string& what);

// As `open`, but children do not inherit it, and a failure is an Error.
FileHandle open_file(const std::filesystem::path& path, int flags, mode_t mode = 0666);

// Raises the soft limit on open files towards the hard one, for this process and its later
// children.
void raise_open_file_limit();

// Two connected sockets that keep the bounds of messages.
std::array<FileHandle, 2> make_socket_pair();

struct Spawn {
  std::vector<std::string> arguments;              // The first is the program's path.
  std::map<std::string, std::string> environment;  // Added to this process's own.
  std::vector<std::string> without;  // Prefixes of this process's variables to leave out.
  int input = -1;                    // By default, /dev/null.
  int output = -1;                   // For both output and errors. By default, this process's.
  bool new_session = false;          // Out of reach of the terminal's signals.
};

// Starts a child with no other open file, and with every signal at its default. No shell is used.
pid_t spawn(const Spawn& spawn);

// Waits for a child, and returns what `waitpid` says of it.
int wait_for_child(pid_t child);

// "exited with status 3", "was killed by signal 9 (Killed)"
std::string describe_exit(int wait_status);

// Returns the children of a process, zombies included.
std::vector<pid_t> children_of(pid_t parent);

std::filesystem::path running_executable();

// Returns an environment variable, or nothing if it is unset or empty.
std::optional<std::string> variable(const char* name);

// A private folder, which is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// "shardwright: warning: ...", on standard error.
void warn(std::string_view text);

// The first executable of that name in `folder`, if one is given, or on PATH.
std::optional<std::filesystem::path> find_program(std::string_view name,
                                                  const std::filesystem::path& folder = {});

}  // namespace shardwright::internal
