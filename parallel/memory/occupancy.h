// Which bytes of an arena are taken, and when.
#pragma once

#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// A tree over time, so that a query meets few ranges however many buffers there are.
class Occupancy {
 public:
  // Times are from 0 up to `times`.
  explicit Occupancy(int64_t times);

  // Takes `size` bytes for all of `life`, at the lowest offset where they are free, and gives that.
  int64_t take(Range life, int64_t size);

 private:
  using Ranges = std::vector<Range>;  // Ascending, and apart.
  struct Period {
    Ranges throughout;
    Ranges at_some_time;
  };

  // Calls `visit` with each period that `life` meets, and whether it covers that.
  template <typename Visit>
  void for_each_period(Range life, size_t number, Range span, const Visit& visit);

  int64_t times_;
  std::vector<Period> periods_;  // Period n is halved into 2n and 2n + 1.
};

}  // namespace shardwright::internal
