// What the library "acme_math" offers to others.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>

namespace acme {

// Stands for a vendor's handle. Each rank has its own.
class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { std::printf("acme: the engine ran %ld time(s)\n", runs_); }

  void softplus(const float* x, float* y, int64_t count) {
    ++runs_;
    for (int64_t i = 0; i < count; ++i)
      y[i] = std::fmax(x[i], 0.0F) + std::log1p(std::exp(-std::fabs(x[i])));
  }

 private:
  int64_t runs_ = 0;
};

}  // namespace acme
