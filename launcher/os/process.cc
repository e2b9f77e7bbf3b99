#include "launcher/os/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_of(const Spawn& spawn) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    const auto leaves_out = [&](const std::string& prefix) { return name.starts_with(prefix); };
    if (!spawn.environment.contains(name) && std::ranges::none_of(spawn.without, leaves_out))
      entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : spawn.environment)
    entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

// Returns 0 if the process has gone.
pid_t parent_of(const fs::path& process) {
  std::string stat;
  std::ifstream file(process / "stat");
  std::getline(file, stat, '\0');
  // The program's name comes first, in brackets, and may hold anything.
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  fields >> state >> parent;
  return parent;
}

}  // namespace

void throw_errno(const std::string& what) { throw Error(what + ": " + std::strerror(errno)); }

FileHandle open_file(const fs::path& path, int flags, mode_t mode) {
  FileHandle file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (file.number() < 0) throw_errno("cannot open " + path.string());
  return file;
}

void raise_open_file_limit() {
  // A container's hard limit may be a billion, and some programs close every number up to theirs.
  constexpr rlim_t kEnough = 1 << 20;
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kEnough));
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::array<FileHandle, 2> make_socket_pair() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("cannot make a socket");
  }
  return {FileHandle(ends[0]), FileHandle(ends[1])};
}

pid_t spawn(const Spawn& spawn) {
  const std::vector<std::string> environment = environment_of(spawn);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  if (spawn.input >= 0) {
    posix_spawn_file_actions_adddup2(&files, spawn.input, STDIN_FILENO);
  } else {
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  if (spawn.output >= 0) {
    posix_spawn_file_actions_adddup2(&files, spawn.output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, spawn.output, STDERR_FILENO);
  }
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                            (spawn.new_session ? POSIX_SPAWN_SETSID : 0));

  pid_t child = 0;
  const int error = posix_spawn(&child, spawn.arguments[0].c_str(), &files, &attributes,
                                c_strings(spawn.arguments).data(), c_strings(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  errno = error;
  if (error != 0) throw_errno("cannot start " + spawn.arguments[0]);
  return child;
}

int wait_for_child(pid_t child) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status;
}

std::string describe_exit(int wait_status) {
  return WIFSIGNALED(wait_status)
             ? fmt::format("was killed by signal {} ({})", WTERMSIG(wait_status),
                           strsignal(WTERMSIG(wait_status)))
             : fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (std::isdigit(name[0]) != 0 && parent_of(entry) == parent) {
      children.push_back(std::stoi(name));
    }
  }
  return children;
}

fs::path running_executable() { return fs::read_symlink("/proc/self/exe"); }

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = fs::absolute(fs::temp_directory_path()) / "shardwright-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw_errno("cannot make " + pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void warn(std::string_view text) {
  std::cerr.clear();  // The disk may have been full.
  std::cerr << fmt::format("shardwright: warning: {}\n", text);
}

std::optional<fs::path> find_program(std::string_view name, const fs::path& folder) {
  std::vector<fs::path> folders = {folder};
  std::istringstream entries(variable("PATH").value_or(""));
  for (std::string entry; std::getline(entries, entry, ':');) folders.emplace_back(entry);

  for (const fs::path& candidate : folders) {
    const fs::path program = candidate / name;
    if (!candidate.empty() && access(program.c_str(), X_OK) == 0 && fs::is_regular_file(program)) {
      return fs::absolute(program);
    }
  }
  return std::nullopt;
}

}  // namespace shardwright::internal
