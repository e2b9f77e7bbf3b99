// The 64-bit XXH3 hash of bytes that come a part at a time.
#pragma once

#include <xxhash.h>

#include <cstdint>
#include <memory>
#include <string_view>

namespace shardwright::internal {

class RunningHash {
 public:
  explicit RunningHash(uint64_t seed = 0) { XXH3_64bits_reset_withSeed(state_.get(), seed); }

  void add(std::string_view bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
  void add(uint64_t number) { XXH3_64bits_update(state_.get(), &number, sizeof number); }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

}  // namespace shardwright::internal
