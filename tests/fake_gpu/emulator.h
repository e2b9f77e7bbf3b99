// Runs CUDA text on the host, to check the text itself and not only the nest that it came from.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace fake_gpu {

// A host that runs a bundle may have no C++ compiler.
bool can_emulate();

using Extents = std::array<uint32_t, 3>;

// A translation unit, compiled as C++ when it is first run. A block's threads take turns between
// barriers and shuffles, so a missing barrier gives wrong numbers. Blocks run from the last to the
// first. A misaligned access traps.
class EmulatedCode {
 public:
  explicit EmulatedCode(std::string text) : text_(std::move(text)) {}

  // Optimising takes longer than it saves, unless a launch has very many threads.
  void compile(bool optimise = false);

  // Runs an extern "C" __global__ function. `parameters` points at the value of each of its
  // parameters. `relocate`, if given, first replaces those values that are pointers.
  void launch(const std::string& entry, const Extents& grid, const Extents& block,
              std::span<void* const> parameters, void* (*relocate)(void*) = nullptr);

 private:
  std::string text_;
  void* library_ = nullptr;
  bool is_optimised_ = false;
};

}  // namespace fake_gpu
