// Reading a step's feeds early changes when they are read, and nothing else.
#include "runtime/data/read_ahead.h"

#include <gmock/gmock.h>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

using ::testing::ElementsAre;

TEST(ReadAhead, GivesEachStepItsOwnFeedsAndReadsThemOnce) {
  constexpr int64_t kDamagedStep = 8;
  std::vector<int64_t> reads;
  ReadAhead data([&](int64_t step) -> Reader {
    return [&reads, step](const std::string& /*name*/, const Box& box) {
      if (step == kDamagedStep) throw ValueError("a bad token");
      return Array::of<int64_t>({1}, {reads.emplace_back(10 * step + box[0].begin)});
    };
  });
  const auto feeds_of = [&](int64_t step, int64_t second_row = 1) {
    const Reader reader = data.reader(step);
    std::vector<double> values = {reader("x", {{0, 1}}).get(0),
                                  reader("x", {{second_row, second_row + 1}}).get(0)};
    data.read_next();
    return values;
  };
  EXPECT_THAT(feeds_of(1), ElementsAre(10, 11));
  EXPECT_THAT(feeds_of(2), ElementsAre(20, 21));
  EXPECT_THAT(reads, ElementsAre(10, 11, 20, 21, 30, 31));
  EXPECT_THAT(feeds_of(2), ElementsAre(20, 21));
  EXPECT_THAT(feeds_of(3, 5), ElementsAre(30, 35));
  EXPECT_THAT(feeds_of(7), ElementsAre(70, 71));
  EXPECT_THROW(feeds_of(kDamagedStep), ValueError);
}

}  // namespace
}  // namespace shardwright::internal
