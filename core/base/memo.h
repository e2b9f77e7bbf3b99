// Memoisation. A model repeats its layers, so the planner meets most questions
// often.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>

namespace shardwright::internal {

class Hash {
 public:
  void add(uint64_t word) { value_ = ((value_ << 23 | value_ >> 41) ^ word) * 0x9e3779b97f4a7c15; }
  template <typename Integer>
  void add(std::span<const Integer> words) {
    add(words.size());
    for (Integer word : words) add(static_cast<uint64_t>(word));
  }
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 1;
};

// The memo holds one entry for each hash, and forgets all when it is full.
template <typename Key, typename Result>
class Memo {
 public:
  // `key` is anything that compares with a Key.
  template <typename Like>
  const Result* find(Hash hash, const Like& key) const {
    const auto found = entries_.find(hash.value());
    return found != entries_.end() && found->second.first == key ? &found->second.second : nullptr;
  }

  const Result& keep(Hash hash, Key key, Result result) {
    if (entries_.size() == kMostEntries) entries_.clear();
    return entries_.insert_or_assign(hash.value(), std::pair(std::move(key), std::move(result)))
        .first->second.second;
  }

 private:
  static constexpr size_t kMostEntries = 4096;
  std::unordered_map<uint64_t, std::pair<Key, Result>> entries_;
};

}  // namespace shardwright::internal
