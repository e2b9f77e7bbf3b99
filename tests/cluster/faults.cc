// Preloaded into a job, it makes something go wrong at a chosen moment.
//
//   FAULT_AT      start (of a worker), load (each mapping of a checkpoint's file), or save: each
//                 write, fsync and rename under checkpoints/
//   FAULT_RANK    only in this rank's worker; by default, in any process
//   FAULT_NUMBER  only at this one of those moments, counted in FAULT_COUNTER over all processes
//   FAULT_ACTION  kill, stop, full (the disk is), or late (by FAULT_SECONDS, at a rank's receipt);
//                 hang (the call never returns), or slow (each write takes FAULT_SECONDS)
//
// With FAULT_AT=open, every opening of a file whose path has FAULT_PATH fails with FAULT_ERRNO.
// With FAULT_AT=network, the calls that a network file system may lack all fail.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Empty in a process that is no worker.
std::string own_rank() {
  const std::string from_mpirun = setting("OMPI_COMM_WORLD_RANK");
  return from_mpirun.empty() ? setting("SHARDWRIGHT_RANK") : from_mpirun;
}

bool is_chosen_process() {
  return setting("FAULT_RANK").empty() || setting("FAULT_RANK") == own_rank();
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
  if (action == "slow" || !is_chosen_moment()) return false;
  while (action == "hang") pause();
  if (action != "full") raise(action == "kill" ? SIGKILL : SIGSTOP);
  errno = ENOSPC;
  return true;
}

bool strikes_path(const std::string& path) {
  return path.find("/checkpoints") != std::string::npos && strikes("save", path);
}

std::string path_of(int file) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), ignored);
}

bool strikes_file(int file) { return strikes_path(path_of(file)); }

bool is_lacking(int error) {
  if (setting("FAULT_AT") != "network") return false;
  errno = error;
  return true;
}

bool is_folder(int file) {
  struct stat status = {};
  return fstat(file, &status) == 0 && S_ISDIR(status.st_mode);
}

template <typename Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const bool kStarted = !own_rank().empty() && strikes("start", "");

}  // namespace

extern "C" {

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  if (setting("FAULT_ACTION") == "slow" && path_of(file).ends_with(".safetensors"))
    usleep(static_cast<useconds_t>(std::stod(setting("FAULT_SECONDS")) * 1e6));
  return strikes_file(file) ? -1 : real(pwrite, "pwrite")(file, bytes, count, offset);
}

void* mmap(void* at, size_t bytes, int protection, int flags, int file, off_t offset) noexcept {
  if (file >= 0 && path_of(file).ends_with(".safetensors") && strikes("load", ""))
    return MAP_FAILED;
  return real(mmap, "mmap")(at, bytes, protection, flags, file, offset);
}

int fsync(int file) {
  if (is_folder(file) && is_lacking(EINVAL)) return -1;
  return strikes_file(file) ? -1 : real(fsync, "fsync")(file);
}

int flock(int file, int operation) noexcept {
  return is_lacking(ENOLCK) ? -1 : real(flock, "flock")(file, operation);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (setting("FAULT_AT") == "open" && is_chosen_process() &&
      std::string(path).find(setting("FAULT_PATH")) != std::string::npos) {
    errno = std::stoi(setting("FAULT_ERRNO"));
    return -1;
  }
  return reinterpret_cast<int (*)(const char*, int, ...)>(dlsym(RTLD_NEXT, "open"))(path, flags,
                                                                                    mode);
}

int rename(const char* from, const char* to) noexcept {
  return strikes_path(to) ? -1 : real(rename, "rename")(from, to);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  if (flags != 0 && is_lacking(EINVAL)) return -1;
  return strikes_path(to) ? -1
                          : real(renameat2, "renameat2")(from_folder, from, to_folder, to, flags);
}
}
