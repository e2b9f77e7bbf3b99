#include "parallel/memory/occupancy.h"

#include <algorithm>
#include <bit>

namespace shardwright::internal {
namespace {

auto first_ending_after(const std::vector<Range>& ranges, int64_t offset) {
  return std::partition_point(ranges.begin(), ranges.end(),
                              [offset](Range range) { return range.end <= offset; });
}

void add(std::vector<Range>& ranges, Range added) {
  const auto first =
      ranges.begin() + (first_ending_after(ranges, added.begin - 1) - ranges.cbegin());
  auto last = first;
  for (; last != ranges.end() && last->begin <= added.end; ++last) {
    added = {std::min(added.begin, last->begin), std::max(added.end, last->end)};
  }
  if (first == last) {
    ranges.insert(first, added);
  } else {
    *first = added;
    ranges.erase(first + 1, last);
  }
}

}  // namespace

Occupancy::Occupancy(int64_t times)
    : times_(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(times)))),
      periods_(2 * times_) {}

template <typename Visit>
void Occupancy::for_each_period(Range life, size_t number, Range span, const Visit& visit) {
  if (life.end <= span.begin || span.end <= life.begin) return;
  const bool covered = life.begin <= span.begin && span.end <= life.end;
  visit(periods_[number], covered);
  if (covered) return;
  const int64_t middle = span.begin + span.size() / 2;
  for_each_period(life, 2 * number, {span.begin, middle}, visit);
  for_each_period(life, 2 * number + 1, {middle, span.end}, visit);
}

int64_t Occupancy::take(Range life, int64_t size) {
  std::vector<const Ranges*> obstacles;
  for_each_period(life, 1, {0, times_}, [&](const Period& period, bool covered) {
    const Ranges& taken = covered ? period.at_some_time : period.throughout;
    if (!taken.empty()) obstacles.push_back(&taken);
  });
  int64_t offset = 0;
  for (size_t clear = 0, i = 0; clear < obstacles.size(); ++clear, i = (i + 1) % obstacles.size()) {
    for (auto next = first_ending_after(*obstacles[i], offset);
         next != obstacles[i]->end() && next->begin < offset + size; ++next) {
      offset = next->end;
      clear = 0;
    }
  }
  for_each_period(life, 1, {0, times_}, [&](Period& period, bool covered) {
    add(period.at_some_time, {offset, offset + size});
    if (covered) add(period.throughout, {offset, offset + size});
  });
  return offset;
}

}  // namespace shardwright::internal
