#include "kernels/cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "core/base/error.h"
#include "kernels/cache_folder.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 32;
constexpr std::string_view kChecksumSuffix = ".sum";
constexpr std::string_view kScratchPrefix = "tmp-";
// An entry that was used this recently may be about to be loaded.
constexpr time_t kInUseSeconds = 600;
constexpr time_t kAbandonedSeconds = time_t{24} * 60 * 60;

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

// A small file of this user's, locked. The system drops the lock if its holder dies.
class LockedFile {
 public:
  explicit LockedFile(fs::path path) : path_(std::move(path)) {
    while (!try_to_lock()) close(file_);
  }
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile() { close(file_); }

  std::string text() const {
    std::string stored(64, '\0');
    stored.resize(std::max<ssize_t>(pread(file_, stored.data(), stored.size(), 0), 0));
    return stored;
  }

  void set(const std::string& text) {
    if (pwrite(file_, text.data(), text.size(), 0) < 0 || ftruncate(file_, std::ssize(text)) != 0)
      refuse(path_, {errno, std::generic_category()});
  }

  void touch() const { futimens(file_, nullptr); }

 private:
  // False if the file was evicted while this waited for it.
  bool try_to_lock() {
    struct stat named = {};
    if (lstat(path_.c_str(), &named) == 0 && !is_own_file(named)) unlink(path_.c_str());
    file_ = open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (file_ < 0) refuse(path_, {errno, std::generic_category()});
    // Where a file system has no locks, work is repeated, and the rename still keeps entries whole.
    while (flock(file_, LOCK_EX) != 0 && errno == EINTR) {
    }
    struct stat decomposed = {};
    return fstat(file_, &decomposed) == 0 && lstat(path_.c_str(), &named) == 0 &&
           decomposed.st_ino == named.st_ino;
  }

  fs::path path_;
  int file_ = -1;
};

// A new folder that is removed with all that is left in it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent)
      : path_(parent / fmt::format("{}XXXXXX", kScratchPrefix)) {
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

int64_t disk_bytes(const struct stat& status) {
  return std::max<int64_t>(status.st_blocks * 512, status.st_size);
}

// Removes an entry and its checksum, unless a process has them locked or has used them since.
bool evict(const fs::path& entry, time_t unused_since) {
  const std::string checksum = entry.string().append(kChecksumSuffix);
  const int file = open(checksum.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  struct stat status = {};
  const bool is_busy =
      file >= 0 && ((flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
                    fstat(file, &status) != 0 || status.st_mtime > unused_since);
  if (!is_busy) {
    unlink(entry.c_str());
    unlink(checksum.c_str());
  }
  if (file >= 0) close(file);
  return !is_busy;
}

// Evicts the least recently used entries until `most` bytes remain, or only those in use. Returns
// what remains. An entry was last used when its checksum file was last touched.
int64_t trim(const fs::path& folder, int64_t most) {
  struct Entry {
    time_t used = 0;
    int64_t bytes = 0;
  };
  const time_t now = std::time(nullptr);
  std::map<std::string, Entry> entries;
  int64_t total = 0;
  std::error_code ignored;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, ignored)) {
    std::string name = file.path().filename();
    struct stat status = {};
    if (lstat(file.path().c_str(), &status) != 0) continue;
    // A process that was killed while it compiled has left its folder.
    if (name.starts_with(kScratchPrefix) && status.st_mtime < now - kAbandonedSeconds)
      fs::remove_all(file.path(), ignored);
    if (name.find_first_not_of("0123456789abcdef") != kDigestLength) continue;
    if (name.ends_with(kChecksumSuffix)) name.resize(name.size() - kChecksumSuffix.size());
    Entry& entry = entries[name];
    entry = {std::max(entry.used, status.st_mtime), entry.bytes + disk_bytes(status)};
    total += disk_bytes(status);
  }
  std::vector<std::pair<std::string, Entry>> oldest_first(entries.begin(), entries.end());
  std::ranges::sort(oldest_first, {}, [](const auto& each) { return each.second.used; });
  for (const auto& [name, entry] : oldest_first) {
    if (total <= most || entry.used > now - kInUseSeconds) break;
    if (evict(folder / name, now - kInUseSeconds)) total -= entry.bytes;
  }
  return total;
}

// A file counts the cache's bytes, so the folder is listed only when they pass the limit. Trimming
// then makes room for many more entries.
void count_new_entry(const fs::path& entry, int64_t limit) {
  const fs::path folder = entry.parent_path();
  LockedFile ledger(folder / "size");
  const std::string text = ledger.text();
  int64_t total = 0;
  const bool is_known =
      std::from_chars(text.data(), text.data() + text.size(), total).ec == std::errc();
  for (const std::string& file : {entry.string(), entry.string().append(kChecksumSuffix)}) {
    if (struct stat status = {}; lstat(file.c_str(), &status) == 0) total += disk_bytes(status);
  }
  const int64_t most = limit / 5 * 4;
  // If entries in use keep it above that, the next listing still waits for another fifth.
  if (!is_known || total > limit) total = std::min(trim(folder, most), most);
  ledger.set(std::to_string(total));
}

}  // namespace

int64_t cache_limit() {
  const char* given = std::getenv("SHARDWRIGHT_CACHE_SIZE");
  if (given == nullptr || *given == '\0') return int64_t{1} << 30;
  const std::string_view text = given;
  double bytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), bytes);
  std::string unit;
  for (const unsigned char letter : text.substr(end - text.data())) {
    if (letter != ' ') unit += static_cast<char>(std::toupper(letter));
  }
  if (unit.ends_with('B')) unit.pop_back();
  const size_t power = unit.empty() ? 0 : std::string_view(" KMGT").find(unit[0]);
  const bool is_binary = unit.size() == 2 && unit[1] == 'I';
  bytes *= std::pow(is_binary ? 1024.0 : 1000.0, static_cast<double>(power));
  if (error != std::errc() || power == std::string_view::npos || (unit.size() > 1 && !is_binary) ||
      !(bytes >= 0 && bytes < 1e18)) {
    throw ValueError(fmt::format(
        "$SHARDWRIGHT_CACHE_SIZE must be a size such as 500MB or 2GiB, not \"{:.40}\"", text));
  }
  return static_cast<int64_t>(bytes);
}

fs::path cached_file(std::string_view key, std::string_view suffix,
                     const std::function<void(const fs::path& temporary)>& produce) {
  const int64_t limit = cache_limit();
  const fs::path folder = cache_folder();
  const std::string name = digest(key).append(suffix);
  fs::path entry = folder / name;
  LockedFile checksum(entry.string().append(kChecksumSuffix));
  if (struct stat status = {}; lstat(entry.c_str(), &status) == 0 && is_own_file(status) &&
                               checksum.text() == digest(contents(entry))) {
    checksum.touch();
    return entry;
  }

  const ScratchFolder scratch(folder);
  const fs::path temporary = scratch.path() / name;
  produce(temporary);
  checksum.set(digest(contents(temporary)));
  std::error_code cause;
  fs::permissions(temporary, fs::perms::group_write | fs::perms::others_write,
                  fs::perm_options::remove, cause);
  if (!cause) fs::rename(temporary, entry, cause);
  if (cause) refuse(entry, cause);
  count_new_entry(entry, limit);
  return entry;
}

}  // namespace shardwright::internal
