#include "core/io/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

template <typename Failure>
[[noreturn]] void fail(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  throw Failure(fmt::format("cannot {} \"{}\": {}", action, path.string(), cause));
}

}  // namespace

void refuse_file(const std::filesystem::path& path, std::string_view problem) {
  throw ValueError(fmt::format("\"{}\" {}", path.string(), problem));
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  return names;
}

void move_file(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) throw Error(fmt::format("cannot create \"{}\": {}", to.string(), error.message()));
}

std::string random_name() {
  std::random_device random("/dev/urandom");
  return fmt::format("{:08x}{:08x}", random(), random());
}

FileHandle::~FileHandle() {
  if (number_ >= 0) close(number_);
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const FileHandle file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (file.number() < 0 || fstat(file.number(), &status) != 0) fail<ValueError>("read", path);
  if (S_ISDIR(status.st_mode)) refuse_file(path, "is a directory, not a file");
  if (!S_ISREG(status.st_mode)) refuse_file(path, "is a pipe or a device, not a file");
  size_ = status.st_size;
  if (size_ == 0) return;
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) fail<ValueError>("map", path);
  data_.reset(static_cast<char*>(data), [size = size_](char* start) { munmap(start, size); });
}

void MappedFile::release(std::string_view part) const {
  // A page fault maps its neighbours too, up to a huge page's worth.
  constexpr size_t kReach = 2 << 20;
  const size_t offset = part.data() - data_.get();
  const size_t begin = offset / kReach * kReach;
  const size_t end = std::min(size_, (offset + part.size()) / kReach * kReach + kReach);
  madvise(data_.get() + begin, end - begin, MADV_DONTNEED);
}

OutputFile::OutputFile(std::filesystem::path path, mode_t mode)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode)) {
  if (file_.number() < 0) fail<Error>("create", path_);
}

void OutputFile::write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.number(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail<Error>("write", path_);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::sync() {
  if (fsync(file_.number()) != 0) fail<Error>("write", path_);
}

void sync_folder(const std::filesystem::path& folder) {
  const FileHandle file(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and answer EINVAL or ENOTSUP.
  if (file.number() < 0 || (fsync(file.number()) != 0 && errno != EINVAL && errno != ENOTSUP))
    fail<Error>("sync", folder);
}

void write_atomically(const std::filesystem::path& path, std::string_view bytes, mode_t mode) {
  write_atomically(path, std::span(&bytes, 1), mode);
}

void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts,
                      mode_t mode) {
  if (path.empty()) throw ValueError("cannot write a file whose path is empty");
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  const std::filesystem::path draft = folder / fmt::format(".{}.tmp", random_name());
  try {
    OutputFile file(draft, mode);
    int64_t offset = 0;
    for (std::string_view part : parts) {
      file.write(offset, part);
      offset += std::ssize(part);
    }
    file.sync();
    if (rename(draft.c_str(), path.c_str()) != 0) fail<Error>("create", draft);
  } catch (const Error& error) {
    unlink(draft.c_str());
    // The user knows the file by its own name.
    std::string what = error.what();
    throw Error(what.replace(what.find(draft.string()), draft.string().size(), path.string()));
  }
  sync_folder(folder);
}

}  // namespace shardwright::internal
