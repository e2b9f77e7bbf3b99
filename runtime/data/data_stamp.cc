#include "runtime/data/data_stamp.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <system_error>
#include <thread>

#include "core/base/error.h"
#include "core/io/running_hash.h"
#include "runtime/data/for_each_file.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kBlockBytes = 4096;

[[noreturn]] void refuse_changed(const DataFile& file, std::string_view how) {
  refuse_file(file.path, fmt::format("has changed since the job checked it: {}", how));
}

[[noreturn]] void refuse_unreadable(const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  throw ValueError(fmt::format("cannot read \"{}\": {}", path, cause));
}

// Reports a system call that has just failed on a file that was there before.
[[noreturn]] void refuse_lost(const DataFile& file) {
  if (errno == ENOENT || errno == ENOTDIR) refuse_changed(file, "it was removed");
  if (errno == ESTALE) refuse_changed(file, "it was removed or replaced");
  refuse_unreadable(file.path);
}

int64_t nanoseconds(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

// Linux stamps files with a clock that ticks every 10 ms or less, so a second write within one tick
// leaves the times as they were. Contents that are read after this wait cannot change unseen.
void wait_for_next_tick(int64_t changed) {
  constexpr std::chrono::milliseconds kTick(11);
  const auto age =
      std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(changed);
  if (age > -kTick && age < kTick) std::this_thread::sleep_for(kTick - age);
}

int open_for_reading(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer. O_NOATIME keeps the evidence for
  // `DataFile::was_written`, but only the file's owner may ask for it.
  constexpr int kFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
  const int number = open(path.c_str(), kFlags | O_NOATIME);
  return number < 0 && errno == EPERM ? open(path.c_str(), kFlags) : number;
}

}  // namespace

DataFile find_data_file(const std::filesystem::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) refuse_unreadable(path);
  if (S_ISDIR(status.st_mode)) refuse_file(path, "is a directory, not a file");
  if (!S_ISREG(status.st_mode)) refuse_file(path, "is a pipe or a device, not a file");
  DataFile file{.path = path,
                .size = status.st_size,
                .modified = nanoseconds(status.st_mtim),
                .changed = nanoseconds(status.st_ctim),
                .inode = status.st_ino};
  // A write sets these two times. `touch` sets the time of access as well.
  file.was_written = file.modified == file.changed && file.modified != nanoseconds(status.st_atim);
  return file;
}

bool hash_data_files(const std::vector<DataFile*>& files, const DataPoll& poll) {
  constexpr int64_t kBlocksInAll = 4096;
  constexpr int64_t kMostBlocks = 256;
  int64_t bytes = 0;
  for (const DataFile* file : files) bytes += file->size;
  const bool is_small = bytes < kLargeDataBytes;
  for_each_file(files.size(), poll, [&](size_t number, const DataPoll& own_poll) {
    DataFile* file = files[number];
    const int64_t blocks = std::clamp<int64_t>(kBlocksInAll / std::ssize(files), 2, kMostBlocks);
    const int64_t sampled =
        is_small || file->size <= blocks * kBlockBytes ? DataFile::kHashedWhole : blocks;
    wait_for_next_tick(file->changed);
    const OpenFile opened(*file);
    const uint64_t hash = opened.hash(sampled, own_poll);
    opened.confirm();
    file->hash = hash;
    file->sampled_blocks = sampled;
  });
  return is_small;
}

OpenFile::OpenFile(const DataFile& file) : file_(&file), handle_(open_for_reading(file.path)) {
  if (handle_.number() < 0) refuse_lost(file);
}

void OpenFile::read(int64_t offset, std::span<std::byte> bytes) const {
  // A write moves the times before it changes any byte, so they are compared after the read.
  do {
    read_unconfirmed(offset, bytes);
  } while (!confirm());
}

std::string OpenFile::read(int64_t offset, int64_t count) const {
  std::string bytes(std::clamp<int64_t>(size() - offset, 0, count), '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void OpenFile::read_unconfirmed(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(handle_.number(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse_lost(*file_);
    if (count == 0) refuse_changed(*file_, fmt::format("it was truncated from {} bytes", size()));
    bytes = bytes.subspan(count);
    offset += count;
  }
}

uint64_t OpenFile::hash(int64_t sampled_blocks, const DataPoll& poll) const {
  const bool is_whole = sampled_blocks == DataFile::kHashedWhole;
  const int64_t length = is_whole ? std::clamp<int64_t>(size(), 1, 1 << 20) : kBlockBytes;
  const int64_t parts = is_whole ? (size() + length - 1) / length : sampled_blocks;
  if (!is_whole) posix_fadvise(handle_.number(), 0, 0, POSIX_FADV_RANDOM);
  RunningHash hash(size());
  std::vector<std::byte> buffer(length);
  for (int64_t part = 0; part < parts; ++part) {
    if (poll) poll();
    // The first and the last block are always among the samples.
    const int64_t offset = is_whole            ? part * length
                           : part == parts - 1 ? size() - length
                                               : (size() - length) / (parts - 1) * part;
    const std::span bytes = std::span(buffer).first(std::min(length, size() - offset));
    read_unconfirmed(offset, bytes);
    hash.add(as_text(bytes));
  }
  return hash.value();
}

bool OpenFile::confirm() const {
  const DataFile& file = *file_;
  struct stat status = {};
  if (fstat(handle_.number(), &status) != 0) refuse_lost(file);
  if (status.st_size != file.size)
    refuse_changed(file, fmt::format("it had {} bytes, and now has {}", file.size, status.st_size));
  const int64_t modified = nanoseconds(status.st_mtim);
  const int64_t changed = nanoseconds(status.st_ctim);
  if (modified == file.modified && changed == file.changed) return true;
  const std::array<int64_t, 2> both = {modified, changed};
  const uint64_t times = XXH3_64bits(both.data(), sizeof both);
  const std::atomic_ref verified(file.verified_times);
  if (times == verified) return true;

  wait_for_next_tick(changed);
  if (file.sampled_blocks != DataFile::kNotHashed && hash(file.sampled_blocks) != file.hash)
    refuse_changed(file, "it has other contents");
  // With the old modification time, it was only linked, given other permissions, or restored.
  if (file.sampled_blocks != DataFile::kHashedWhole && modified != file.modified) {
    refuse_changed(file,
                   "it has a new modification time, and its contents cannot be shown to be the "
                   "same, as they were not read whole");
  }
  verified = times;
  return false;
}

}  // namespace shardwright::internal
