#include "launcher/run/journal.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstring>

#include "launcher/os/process.h"

namespace shardwright::internal {

void Journal::add(std::string_view record) {
  pending_ += record;
  const bool failed = !flush();
  if (failed && !warned_) {
    warn(fmt::format("cannot write {}: {}. Its records are kept until they can be.", path_.string(),
                     std::strerror(errno)));
  }
  warned_ = failed;
}

bool Journal::flush() {
  if (file_.number() < 0)
    file_ = FileHandle(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  while (file_.number() >= 0 && !pending_.empty()) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(write(file_.number(), pending_.data(), pending_.size()));
    if (written < 0) break;
    pending_.erase(0, written);
  }
  return pending_.empty();
}

}  // namespace shardwright::internal
