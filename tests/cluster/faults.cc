// Preloaded into a job, it makes something go wrong at a chosen moment.
//
//   FAULT_AT      start (of a worker), or save: each write, fsync and rename under checkpoints/
//   FAULT_RANK    only in this rank's worker; by default, in any process
//   FAULT_NUMBER  only at this one of those moments, counted in FAULT_COUNTER over all processes
//   FAULT_ACTION  kill, stop, full (the disk is), or late (by FAULT_SECONDS, at a rank's receipt)
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_chosen_process() {
  return setting("FAULT_RANK").empty() || setting("FAULT_RANK") == setting("OMPI_COMM_WORLD_RANK");
}

bool is_chosen_moment() {
  const int file = open(setting("FAULT_COUNTER").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  const off_t number = write(file, ".", 1) == 1 ? lseek(file, 0, SEEK_CUR) : 0;
  close(file);
  return std::to_string(number) == setting("FAULT_NUMBER");
}

// Whether the call is to fail.
bool strikes(const std::string& moment, const std::string& path) {
  if (setting("FAULT_AT") != moment || !is_chosen_process()) return false;
  const std::string action = setting("FAULT_ACTION");
  if (action == "late") {
    if (path.ends_with(".receipt")) sleep(std::stoi(setting("FAULT_SECONDS")));
    return false;
  }
  if (!is_chosen_moment()) return false;
  if (action != "full") raise(action == "kill" ? SIGKILL : SIGSTOP);
  errno = ENOSPC;
  return true;
}

bool strikes_path(const std::string& path) {
  return path.find("/checkpoints") != std::string::npos && strikes("save", path);
}

bool strikes_file(int file) {
  std::error_code ignored;
  return strikes_path(
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), ignored));
}

template <typename Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const bool kStarted = !setting("OMPI_COMM_WORLD_RANK").empty() && strikes("start", "");

}  // namespace

extern "C" {

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return strikes_file(file) ? -1 : real(pwrite, "pwrite")(file, bytes, count, offset);
}

int fsync(int file) { return strikes_file(file) ? -1 : real(fsync, "fsync")(file); }

int rename(const char* from, const char* to) noexcept {
  return strikes_path(to) ? -1 : real(rename, "rename")(from, to);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  return strikes_path(to) ? -1
                          : real(renameat2, "renameat2")(from_folder, from, to_folder, to, flags);
}
}
