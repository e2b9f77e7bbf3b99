// The live handles of one type, so that a stand-in notices one that is stale or made up.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu {

// Work that is still queued may share an object, and then keeps it after its handle has gone.
template <typename Object>
class Handles {
 public:
  // It is never destroyed, since other libraries may release handles while the process exits.
  static Handles& make(const char* kind) { return *new Handles(kind); }

  Object* add(Object object) {
    auto shared = std::make_shared<Object>(std::move(object));
    const std::lock_guard lock(mutex_);
    return (live_[shared.get()] = shared).get();
  }

  std::shared_ptr<Object> at(const void* handle) {
    const std::lock_guard lock(mutex_);
    const auto found = live_.find(handle);
    if (found == live_.end()) undefined_behaviour(kind_ + " that was destroyed, or never made");
    return found->second;
  }

  std::shared_ptr<Object> remove(const void* handle) {
    std::shared_ptr<Object> object = at(handle);
    const std::lock_guard lock(mutex_);
    live_.erase(handle);
    return object;
  }

 private:
  explicit Handles(const char* kind) : kind_(kind) {}

  std::string kind_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<Object>> live_;
};

}  // namespace fake_gpu
