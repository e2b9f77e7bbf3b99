#include "runtime/checkpoint/io.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

bool means_missing(int error) {
  return error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG;
}

[[noreturn]] void fail(const fs::path& path, int error) {
  const std::string text =
      fmt::format("cannot read \"{}\": {}", path.string(), std::generic_category().message(error));
  if (means_missing(error)) throw ValueError(text);
  throw Error(text);
}

}  // namespace

bool is_stored(const fs::path& path) {
  struct stat status = {};
  if (lstat(path.c_str(), &status) == 0) return true;
  if (!means_missing(errno)) fail(path, errno);
  return false;
}

std::set<std::string> stored_names(const fs::path& folder) {
  std::set<std::string> names;
  if (!is_stored(folder)) return names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  // A link that leads nowhere may be to a disk that is not mounted yet.
  if (error) throw Error(fmt::format("cannot list \"{}\": {}", folder.string(), error.message()));
  return names;
}

MappedFile map_stored(const fs::path& path) {
  try {
    return MappedFile(path);
  } catch (const ValueError& error) {
    const StoredFile file(path);  // This throws if the cause is damage.
    throw Error(error.what());
  }
}

// Without O_NONBLOCK, opening a named pipe waits for a writer.
StoredFile::StoredFile(fs::path path)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status = {};
  if (file_.number() < 0 || fstat(file_.number(), &status) != 0) fail(path_, errno);
  if (!S_ISREG(status.st_mode)) refuse_file(path_, "is not a file");
  size_ = status.st_size;
}

std::string StoredFile::read(int64_t offset, int64_t bytes) const {
  constexpr std::string_view kTooShort = "is damaged: it is too short";
  if (offset < 0 || bytes < 0 || bytes > size_ - offset) refuse_file(path_, kTooShort);
  std::string text(bytes, '\0');
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(file_.number(), &text[done], bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail(path_, errno);
    if (count == 0) refuse_file(path_, kTooShort);
    done += count;
  }
  return text;
}

}  // namespace shardwright::internal
