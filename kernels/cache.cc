#include "kernels/cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>

#include "core/error.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

// Empty if there is no such file.
std::string contents(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

[[noreturn]] void refuse(const fs::path& path, std::error_code cause) {
  throw Error(
      fmt::format("Cannot write {} in the kernel cache: {}. Set SHARDWRIGHT_CACHE to a folder that "
                  "you can write.",
                  path.string(), cause.message()));
}

// The checksum file of an entry, locked. The system drops the lock if its holder dies.
class LockedChecksum {
 public:
  explicit LockedChecksum(fs::path path)
      : path_(std::move(path)), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644)) {
    if (file_ < 0) refuse(path_, {errno, std::generic_category()});
    // Where a file system has no locks, work is repeated, and the rename still keeps entries whole.
    while (flock(file_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  LockedChecksum(const LockedChecksum&) = delete;
  LockedChecksum& operator=(const LockedChecksum&) = delete;
  ~LockedChecksum() { close(file_); }

  bool is(const std::string& checksum) const {
    std::string stored(checksum.size(), '\0');
    return pread(file_, stored.data(), stored.size(), 0) > 0 && stored == checksum;
  }

  void set(const std::string& checksum) {
    if (pwrite(file_, checksum.data(), checksum.size(), 0) < 0) {
      refuse(path_, {errno, std::generic_category()});
    }
  }

 private:
  fs::path path_;
  int file_;
};

// A new folder that is removed with all that is left in it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) : path_(parent / "tmp-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) refuse(parent, {errno, std::generic_category()});
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_;
};

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

fs::path cache_folder() {
  if (const fs::path own = environment("SHARDWRIGHT_CACHE"); !own.empty()) return fs::absolute(own);
  fs::path caches = environment("XDG_CACHE_HOME");
  if (!caches.is_absolute()) caches = fs::path(environment("HOME")) / ".cache";
  if (!caches.is_absolute()) {
    throw Error("The kernel cache has no folder, since HOME is not set. Set SHARDWRIGHT_CACHE.");
  }
  return caches / "shardwright";
}

fs::path cached_file(std::string_view key, std::string_view suffix,
                     const std::function<void(const fs::path& temporary)>& produce) {
  const fs::path folder = cache_folder() / "kernels-v1";
  std::error_code cause;
  fs::create_directories(folder, cause);
  if (cause) refuse(folder, cause);

  const std::string name = digest(key).append(suffix);
  fs::path entry = folder / name;
  LockedChecksum checksum(folder / (name + ".sum"));
  if (fs::exists(entry) && checksum.is(digest(contents(entry)))) return entry;

  const ScratchFolder scratch(folder);
  const fs::path temporary = scratch.path() / name;
  produce(temporary);
  checksum.set(digest(contents(temporary)));
  fs::rename(temporary, entry, cause);
  if (cause) refuse(entry, cause);
  return entry;
}

}  // namespace shardwright::internal
