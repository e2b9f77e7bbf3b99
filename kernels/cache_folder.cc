#include "kernels/cache_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <grp.h>
#include <pwd.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEntries = "kernels-v1";
constexpr uint64_t kLeastFreeBytes = 4 << 20;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

[[noreturn]] void fail(const fs::path& path, std::string_view why) {
  throw Error(fmt::format("{} {}", path.string(), why));
}

[[noreturn]] void fail_with_errno(const fs::path& path) {
  fail(path, fmt::format("cannot be written: {}", std::strerror(errno)));
}

// Many systems give each user a group of the same name, and let that group write all new folders.
// Root's group is no such group, since containers put their arbitrary users in it.
bool is_private_group(gid_t number) {
  std::vector<char> user_text(1 << 14);
  std::vector<char> group_text(1 << 14);
  passwd user = {};
  group entry = {};
  passwd* found_user = nullptr;
  group* found_group = nullptr;
  getpwuid_r(geteuid(), &user, user_text.data(), user_text.size(), &found_user);
  getgrgid_r(number, &entry, group_text.data(), group_text.size(), &found_group);
  if (number == 0 || found_user == nullptr || found_group == nullptr || user.pw_gid != number)
    return false;
  for (char** member = entry.gr_mem; *member != nullptr; ++member) {
    if (std::strcmp(*member, user.pw_name) != 0) return false;
  }
  return std::strcmp(entry.gr_name, user.pw_name) == 0;
}

bool others_can_write(const fs::path& folder, const struct stat& status) {
  if ((status.st_mode & S_IWOTH) != 0) return true;
  if ((status.st_mode & S_IWGRP) == 0) return false;
  // With an access control list, the group's bits stand for all whom the list names.
  return lgetxattr(folder.c_str(), "system.posix_acl_access", nullptr, 0) > 0 ||
         !is_private_group(status.st_gid);
}

// Throws unless only this user and root can rename or replace what they have put in the folder. A
// sticky one, such as /tmp, is safe above the entries' own, since the next folder's owner is
// checked.
void require_safe(const fs::path& folder, bool holds_entries) {
  struct stat status = {};
  if (lstat(folder.c_str(), &status) != 0) fail_with_errno(folder);
  if (!S_ISDIR(status.st_mode)) fail(folder, "is not a folder");
  if (status.st_uid != geteuid() && status.st_uid != 0) fail(folder, "belongs to another user");
  const bool is_sticky = (status.st_mode & S_ISVTX) != 0;
  if ((holds_entries || !is_sticky) && others_can_write(folder, status))
    fail(folder, "can be written by other users");
}

void require_usable(const fs::path& folder) {
  struct statvfs disk = {};
  if (faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) != 0 ||
      statvfs(folder.c_str(), &disk) != 0)
    fail_with_errno(folder);
  if ((disk.f_flag & ST_NOEXEC) != 0) fail(folder, "is mounted noexec");
  if (disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < kLeastFreeBytes)
    fail(folder, "is on a full disk");
}

// Makes the folder of the entries, and returns its path without links. The checks go down from the
// root. Nobody else can change a folder that has passed, so nothing can be swapped after its check.
fs::path make_safe(const fs::path& cache) {
  std::error_code error;
  fs::path entries = fs::weakly_canonical(cache / kEntries, error);
  if (error) fail(cache, "cannot be written: " + error.message());
  fs::path folder;
  for (const fs::path& name : entries) {
    folder /= name;
    if (access(folder.c_str(), F_OK) != 0 && mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)
      fail_with_errno(folder);
    require_safe(folder, /*holds_entries=*/folder == entries);
  }
  require_usable(entries);
  return entries;
}

std::vector<fs::path> named_caches() {
  std::vector<fs::path> caches;
  if (const fs::path own = environment("SHARDWRIGHT_CACHE"); !own.empty())
    caches.push_back(fs::absolute(own));
  for (const fs::path& each :
       {fs::path(environment("XDG_CACHE_HOME")), fs::path(environment("HOME")) / ".cache"}) {
    if (each.is_absolute()) caches.push_back(each / "shardwright");
  }
  return caches;
}

// The last resort, as in a container whose only writable folder is open to all and not sticky. Its
// path goes through an open descriptor, so it does not matter who can change the folders above it.
class ProcessCache {
 public:
  ProcessCache() = default;
  ProcessCache(const ProcessCache&) = delete;
  ProcessCache& operator=(const ProcessCache&) = delete;
  ~ProcessCache() {
    if (owner_ != getpid()) return;
    std::error_code ignored;
    fs::remove_all(entries_, ignored);
    rmdir(name_.c_str());
  }

  fs::path entries() {
    const std::lock_guard lock(mutex_);
    if (owner_ == getpid()) return entries_;
    std::string causes;
    for (const std::string& parent : {environment("TMPDIR"), std::string("/tmp"),
                                      std::string("/var/tmp"), std::string("/dev/shm")}) {
      try {
        if (!parent.empty()) return make_in(fs::absolute(parent));
      } catch (const Error& error) {
        causes += fmt::format("{}. ", error.what());
      }
    }
    throw Error(fmt::format(
        "The kernel cache has no folder. {}Set SHARDWRIGHT_CACHE to one that only you can write.",
        causes));
  }

 private:
  fs::path make_in(const fs::path& parent) {
    require_usable(parent);
    name_ = parent / "shardwright-cache-XXXXXX";
    if (mkdtemp(name_.data()) == nullptr) fail_with_errno(parent);
    const int file = open(name_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status = {};
    if (file < 0 || fstat(file, &status) != 0) fail_with_errno(name_);
    if (status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
        mkdirat(file, kEntries, 0700) != 0) {
      close(file);
      rmdir(name_.c_str());
      fail(parent, "cannot hold a private folder");
    }
    owner_ = getpid();
    // The compiler, which is another process, uses the path too.
    return entries_ = fs::canonical("/proc/self") / "fd" / std::to_string(file) / kEntries;
  }

  std::mutex mutex_;
  pid_t owner_ = 0;
  std::string name_;
  fs::path entries_;
};

fs::path first_usable(std::string& complaint) {
  for (const fs::path& cache : named_caches()) {
    try {
      return make_safe(cache);
    } catch (const Error& error) {
      if (complaint.empty()) complaint = error.what();
    }
  }
  // Not $TMPDIR, which for a worker lasts only as long as its launch.
  try {
    return make_safe(fmt::format("/tmp/shardwright-cache-{}", geteuid()));
  } catch (const Error&) {
    static ProcessCache own;
    return own.entries();
  }
}

}  // namespace

fs::path cache_folder() {
  std::string complaint;
  fs::path folder = first_usable(complaint);
  static std::atomic<bool> has_warned = false;
  if (!complaint.empty() && !has_warned.exchange(true)) {
    const std::string warning = fmt::format("shardwright: warning: {}, so the kernel cache is {}\n",
                                            complaint, folder.string());
    std::fputs(warning.c_str(), stderr);
  }
  return folder;
}

bool is_own_file(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace shardwright::internal
