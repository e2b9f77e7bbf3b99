#include "runtime/exec/port_copies.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace shardwright::internal {

PortCursor::PortCursor(Device& device, std::byte* buffer, DType dtype, const Placement& placement)
    : device_(device),
      buffer_(buffer),
      bytes_{placement.offset * size_of(dtype), placement.width * size_of(dtype),
             placement.pitch * size_of(dtype)} {}

// A GPU would take long over a copy for each row. So many rows come to the host at once, with their
// gaps, and `visit` gets each row there and the count of bytes before it.
template <typename Visit>
void PortCursor::for_each_row(int64_t bytes, bool writes, const Visit& visit) {
  constexpr int64_t kWindowBytes = int64_t{1} << 20;
  const int64_t most = std::max<int64_t>(kWindowBytes / bytes_.pitch, 1) * bytes_.width;
  const int64_t begin = std::exchange(done_, done_ + bytes);
  std::vector<std::byte> window;
  for (int64_t at = begin; at < done_;) {
    const int64_t end = std::min(at + most, done_);
    const int64_t start = bytes_.of(at);
    window.resize(bytes_.of(end - 1) + 1 - start);
    device_.download(window, buffer_ + start);
    while (at < end) {
      const int64_t count = std::min(bytes_.width - at % bytes_.width, end - at);
      visit(std::span(window).subspan(bytes_.of(at) - start, count), at - begin);
      at += count;
    }
    if (writes) device_.upload(buffer_ + start, window);
  }
}

void PortCursor::read(std::span<std::byte> to) {
  if (bytes_.is_dense()) {
    device_.download(to, buffer_ + bytes_.of(std::exchange(done_, done_ + std::ssize(to))));
    return;
  }
  for_each_row(std::ssize(to), /*writes=*/false, [&](std::span<std::byte> row, int64_t before) {
    std::ranges::copy(row, to.begin() + before);
  });
}

void PortCursor::write(std::span<const std::byte> from) {
  if (bytes_.is_dense()) {
    device_.upload(buffer_ + bytes_.of(std::exchange(done_, done_ + std::ssize(from))), from);
    return;
  }
  for_each_row(std::ssize(from), /*writes=*/true, [&](std::span<std::byte> row, int64_t before) {
    std::copy_n(from.begin() + before, row.size(), row.begin());
  });
}

}  // namespace shardwright::internal
