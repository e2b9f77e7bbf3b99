#include <gmock/gmock.h>

#include <thread>

#include "core/base/error.h"
#include "kernels/devices.h"
#include "tests/comm/suite.h"

namespace shardwright::internal {
namespace {

using Kind = Collective::Kind;
using ::testing::AllOf;
using testing::Each;
using ::testing::HasSubstr;

// Each rank's error, or "". The communicators all live until every rank has returned.
std::vector<std::string> on_threads(int ranks, bool lazy,
                                    const std::function<void(Communicator&)>& work) {
  const auto communicators = make_local_communicators(ranks, lazy);
  std::vector<std::string> errors(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (const auto& communicator : communicators) {
    threads.emplace_back([&] {
      try {
        connect_for_suite(*communicator);
        work(*communicator);
      } catch (const Error& error) {
        errors[communicator->rank()] = error.what();
        communicator->abort();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

std::byte* bytes_of(void* values) { return static_cast<std::byte*>(values); }

// The parameter is `lazy`.
class Local : public testing::TestWithParam<bool> {
 protected:
  // Each rank runs the collective that it is given, on memory of its own.
  static std::vector<std::string> run_one(int ranks, const std::function<Collective(int)>& make) {
    std::vector<std::array<double, 16>> memory(ranks);
    return on_threads(ranks, GetParam(), [&](Communicator& comm) {
      Collective c = make(comm.rank());
      c.send = bytes_of(memory[comm.rank()].data());
      c.receive = bytes_of(&memory[comm.rank()][8]);
      for (Message& message : c.sends) message.data = c.send;
      for (Message& message : c.receives) message.data = c.receive;
      comm.wait(comm.start(c));
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, Local, testing::Bool(),
                         [](const auto& info) { return info.param ? "Lazy" : "Eager"; });

TEST_P(Local, PassesTheSuite) {
  for (const int ranks : {1, 2, 3, 8}) {
    for (const CommCase& test : comm_cases()) {
      const auto work = [&](Communicator& comm) { test.run(comm, *make_reference_device()); };
      EXPECT_THAT(on_threads(ranks, GetParam(), work), Each("")) << test.name;
    }
  }
}

TEST_P(Local, RanksThatDisagreeAreTold) {
  const Collective usual{.count = 2};
  const std::vector<std::pair<Collective, std::string>> changes = {
      {{.count = 3}, "all-reduce (sum) of 3 float32"},
      {{.dtype = DType::kInt32, .count = 2}, "all-reduce (sum) of 2 int32"},
      {{.combiner = Combiner::kMax, .count = 2}, "all-reduce (max) of 2 float32"},
      {{.kind = Kind::kAllGather, .count = 2}, "all-gather of 2 float32"},
  };
  for (const auto& change : changes) {
    EXPECT_THAT(run_one(3, [&](int rank) { return rank == 1 ? change.first : usual; }),
                Each(AllOf(HasSubstr("disagree"), HasSubstr("rank 1 is in " + change.second))));
  }
}

TEST_P(Local, AMessageOfAnotherSizeIsRefused) {
  const std::vector<Collective> sides = {{.kind = Kind::kExchange, .sends = {{1, nullptr, 8}}},
                                         {.kind = Kind::kExchange, .receives = {{0, nullptr, 4}}}};
  EXPECT_THAT(run_one(2, [&](int rank) { return sides[rank]; }),
              Each(AllOf(HasSubstr("8 bytes to rank 1"), HasSubstr("4 bytes from rank 0"))));
}

TEST_P(Local, AllSendingFirstIsADeadlock) {
  const auto send = [](int rank) {
    return Collective{.kind = Kind::kExchange, .sends = {{(rank + 1) % 3, nullptr, 1}}};
  };
  EXPECT_THAT(run_one(3, send),
              Each(AllOf(HasSubstr("deadlock"), HasSubstr("rank 2 is in exchange"))));
}

TEST_P(Local, GroupsInAnotherOrderAreADeadlock) {
  EXPECT_THAT(run_one(2, [](int rank) { return Collective{.group = 2 * rank, .count = 1}; }),
              Each(HasSubstr("deadlock")));
}

TEST_P(Local, AnAbortReachesTheRanksThatWait) {
  const auto work = [](Communicator& comm) {
    if (comm.rank() == 2) throw Error("rank 2 aborted");
    comm.wait(comm.start({}));
  };
  EXPECT_THAT(on_threads(4, GetParam(), work), Each(HasSubstr("rank 2 aborted")));
}

TEST_P(Local, ARankThatHasLeftIsNamed) {
  auto ranks = make_local_communicators(2, GetParam());
  connect_for_suite(*ranks[0]);
  const int64_t ticket = ranks[0]->start({});
  ranks[1].reset();
  EXPECT_THAT([&] { ranks[0]->wait(ticket); },
              testing::ThrowsMessage<Error>(HasSubstr("rank 1 has left")));
}

TEST(LazyLocal, BytesMoveOnlyAtTheWait) {
  const auto ranks = make_local_communicators(1, /*lazy=*/true);
  connect_for_suite(*ranks[0]);
  float from = 1;
  float to = 2;
  const int64_t ticket =
      ranks[0]->start({.send = bytes_of(&from), .receive = bytes_of(&to), .count = 1});
  EXPECT_TRUE(std::isnan(to));
  from = 3;
  ranks[0]->wait(ticket);
  EXPECT_EQ(to, 3);
}

TEST(Groups, MustBeAscendingAndIncludeTheRank) {
  const auto ranks = make_local_communicators(3);
  for (const std::vector<int>& group : {std::vector{1, 0}, {1, 2}, {0, 0}, {0, 3}, {-1, 0}, {}}) {
    EXPECT_THROW(ranks[0]->connect({group}), ValueError);
  }
}

}  // namespace
}  // namespace shardwright::internal
