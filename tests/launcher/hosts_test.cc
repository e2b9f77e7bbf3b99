// Hostfiles, and what follows from a worker's place.
#include <gmock/gmock.h>

#include "launcher/rpc/diagnosis.h"
#include "launcher/run/run_status.h"
#include "launcher/start/hostfile.h"
#include "launcher/worker/gpus.h"
#include "tests/files.h"

namespace shardwright::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::vector<Host> hosts_in(std::string_view text) {
  const ScratchFolder folder;
  return read_hostfile(folder.write("hosts", text));
}

TEST(Hostfile, ReadsAsPeopleWriteIt) {
  const auto both = ElementsAre(Host{"a1", 8}, Host{"me@b.example", 2});
  for (const char* text : {"a1 slots=8\nme@b.example slots=2\n", "a1:8\nme@b.example:2",
                           "\xEF\xBB\xBF# two hosts\r\n\r\n  a1\tSLOTS = 8  # big\r\nme@b.example "
                           "slots=2 max_slots=4\r\n",
                           "a1 slots=7\nme@b.example\nA1\nme@b.example\n"}) {
    EXPECT_THAT(hosts_in(text), both) << text;
  }
}

TEST(Hostfile, ABadLineIsNamed) {
  for (const char* line : {"b slots=0", "b slots=-1", "b slots=two", "b slots=", "b slot=2", "b c",
                           "b:2 slots=2", "b:", "-oProxyCommand=x", "b;reboot", "$(b)", "node[1-4]",
                           "=", "::1", "b slots=99999999999"}) {
    EXPECT_THAT([&] { hosts_in(std::string("a\r\n# b\r\n") + line + "\r\n"); },
                ThrowsMessage<ValueError>(HasSubstr("hosts:3: ")))
        << line;
  }
  EXPECT_THAT([] { hosts_in("# none\n"); }, ThrowsMessage<ValueError>(HasSubstr("names no host")));
  EXPECT_THAT([] { hosts_in({"\xFF\xFEh\0", 4}); }, ThrowsMessage<ValueError>(HasSubstr("UTF-16")));
}

TEST(Hostfile, RanksFillTheSlotsAndOtherHostsShareTheRest) {
  EXPECT_THAT(place_ranks({{"a", 4}, {"b", 4}, {"c", 4}}, 6),
              ElementsAre(Host{"a", 4}, Host{"b", 2}));
  EXPECT_THAT(place_ranks({{"a"}, {"b"}, {"c"}}, 7),
              ElementsAre(Host{"a", 3}, Host{"b", 2}, Host{"c", 2}));
  EXPECT_THAT(place_ranks({{"a"}, {"b", 2}}, 3), ElementsAre(Host{"a", 1}, Host{"b", 2}));
  EXPECT_THAT(
      [] {
        place_ranks({{"a", 2}}, 3);
      },
      ThrowsMessage<ValueError>(HasSubstr("only 2 slots")));
}

TEST(Gpus, AWorkerTakesItsOwnAmongThoseThatItSees) {
  EXPECT_EQ(gpu_of(3, 1), 0);
  EXPECT_EQ(gpu_of(3, 8), 3);
  EXPECT_EQ(gpu_of(5, 4), 1);
}

TEST(Diagnosis, RanksInOnePlaceShareALine) {
  const ActivitySnapshot waiting{ActivityKind::kCommunicating, "all_reduce \"loss\"", 7};
  EXPECT_EQ(
      whereabouts({{{0}, waiting}, {{1}, waiting}, {{2}, {.step = 6}}, {{4}, waiting}}),
      "\n  ranks 0-1, 4: waiting in all_reduce \"loss\", in step 7\n  rank 2: idle, after step 6");
}

TEST(Diagnosis, AStragglerIsWellBehindTheMedian) {
  EXPECT_EQ(find_straggler({10, 11, 20, 9}), 2);
  EXPECT_EQ(find_straggler({20, 10}), 0);
  EXPECT_EQ(find_straggler({10, 11, 12, 2}), std::nullopt);
  EXPECT_EQ(find_straggler({10}), std::nullopt);
}

}  // namespace

}  // namespace shardwright::internal
