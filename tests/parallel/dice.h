// Seeded choices that are the same with every standard library.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace shardwright::testing {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t seed() { return engine_(); }
  // From `low` to `high`, both included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }

  template <typename T>
  T pick(const std::vector<T>& items) {
    return items[between(0, std::ssize(items) - 1)];
  }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (int64_t i = std::ssize(items) - 1; i > 0; --i) std::swap(items[i], items[between(0, i)]);
  }

  int64_t divisor(int64_t number) {
    while (true) {
      const int64_t candidate = between(1, number);
      if (number % candidate == 0) return candidate;
    }
  }

  // `count` sizes whose product is `number`.
  std::vector<int64_t> factors(int64_t number, int64_t count) {
    std::vector<int64_t> sizes;
    while (std::ssize(sizes) + 1 < count) {
      sizes.push_back(divisor(number));
      number /= sizes.back();
    }
    sizes.push_back(number);
    shuffle(sizes);
    return sizes;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace shardwright::testing
