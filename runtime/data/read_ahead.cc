#include "runtime/data/read_ahead.h"

#include <utility>

#include "core/base/error.h"

namespace shardwright::internal {

Reader ReadAhead::reader(int64_t step) {
  if (std::exchange(step_, step) != step) ahead_.clear();
  asked_.clear();
  return [this, read = readers_(step)](const std::string& name, const Box& box) {
    asked_.push_back({name, box, {}});
    if (ahead_.empty() || ahead_.front().name != name || ahead_.front().box != box)
      return read(name, box);
    Array data = std::move(ahead_.front().data);
    ahead_.pop_front();
    return data;
  };
}

void ReadAhead::read_next() {
  constexpr size_t kMostBytes = size_t{512} << 20;
  ahead_.clear();
  try {
    const Reader read = readers_(++step_);
    size_t bytes = 0;
    for (auto part = asked_.begin(); part != asked_.end() && bytes < kMostBytes; ++part) {
      ahead_.push_back({part->name, part->box, read(part->name, part->box)});
      bytes += ahead_.back().data.bytes().size();
    }
  } catch (const Error&) {
    ahead_.clear();
  }
}

}  // namespace shardwright::internal
