#include "core/base/location.h"

#include <mutex>
#include <set>
#include <string>

namespace shardwright::internal {

Location location_at(std::string_view file, int line) {
  static std::mutex mutex;
  // Never destroyed, since graphs may outlive static objects.
  static auto* const files = new std::set<std::string, std::less<>>();
  const std::lock_guard lock(mutex);
  auto found = files->find(file);
  if (found == files->end()) found = files->emplace(file).first;
  return Location(found->c_str(), line);
}

}  // namespace shardwright::internal
