#include "kernels/tuning.h"

#include <fmt/format.h>

#include <fstream>
#include <limits>

#include "core/io/files.h"
#include "kernels/cache.h"

namespace shardwright::internal {

size_t fastest_variant(std::string_view key, size_t count,
                       const std::function<std::optional<double>(size_t)>& time) {
  constexpr double kClearly = 0.98;
  if (count <= 1) return 0;
  const auto choose = [&](const std::filesystem::path& temporary) {
    size_t best = 0;
    double least = std::numeric_limits<double>::infinity();
    for (size_t variant = 0; variant < count; ++variant) {
      const std::optional<double> taken = time(variant);
      if (!taken || *taken >= kClearly * least) continue;
      best = variant;
      least = *taken;
    }
    write_atomically(temporary, std::to_string(best));
  };
  size_t chosen = 0;
  std::ifstream(cached_file(fmt::format("{} ways for {}", count, key), ".way", choose)) >> chosen;
  return chosen;
}

}  // namespace shardwright::internal
