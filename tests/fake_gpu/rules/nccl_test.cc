// The stand-in for NCCL keeps the rules of non-blocking communicators. Its collectives are checked
// against arithmetic by tests/comm, through our own module.
#include <nccl.h>

#include <array>
#include <bit>

#include "tests/fake_gpu/rules/fixture.h"

namespace fake_gpu {
namespace {

// Two ranks in one process.
class FakeNccl : public OnFakeGpu {
 protected:
  static ncclResult_t poll(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    EXPECT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
    return state;
  }

  static void settle(ncclComm_t comm) {
    for (int polls = 0; polls < 100 && poll(comm) == ncclInProgress;) ++polls;
    EXPECT_EQ(poll(comm), ncclSuccess);
  }

  // Gives rank 0's result.
  ncclResult_t connect(int second_gpu = 1) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (const int rank : {1, 0}) {
      cudaSetDevice(rank * second_gpu);
      streams[rank] = make_stream();
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      EXPECT_EQ(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config), ncclInProgress);
    }
    for (int round = 0; round < 3; ++round) std::ranges::for_each(comms, poll);
    return poll(comms[0]);
  }

  // Starts an all-reduce in place of so many bfloat16 numbers, two to a word.
  float* start(int rank, uint32_t word, size_t count = 2) {
    cudaSetDevice(rank);
    float* data = upload({std::bit_cast<float>(word)}, streams[rank]);
    ncclGroupStart();
    EXPECT_EQ(ncclAllReduce(data, data, count, ncclBfloat16, ncclSum, comms[rank], streams[rank]),
              ncclSuccess);
    EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
    return data;
  }

  std::array<ncclComm_t, 2> comms{};
  std::array<cudaStream_t, 2> streams{};
};

// 256 + 1 lies half way between two bfloat16 numbers, and goes to the even one; 1 + 2 is exact.
TEST_F(FakeNccl, SumsInBfloat16) {
  ASSERT_EQ(connect(), ncclSuccess);
  start(1, 0x3f80'4000);
  settle(comms[1]);
  const float* sum = start(0, 0x4380'3f80);
  settle(comms[0]);
  EXPECT_EQ(std::bit_cast<uint32_t>(download(sum, 1, streams[0])[0]), 0x4380'4040);
}

TEST_F(FakeNccl, NothingMayFollowACallThatIsInProgress) {
  ASSERT_EQ(connect(), ncclSuccess);
  float* data = start(0, 0);
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, comms[0], streams[0]),
            ncclInvalidArgument);
  EXPECT_UNDEFINED(cudaMemsetAsync(data, 0, 4, streams[0]), "still in progress");
  EXPECT_EQ(ncclCommAbort(comms[0]), ncclSuccess);
}

TEST_F(FakeNccl, RanksMustAgreeOnTheCount) {
  const auto disagree = [&] {
    connect();
    for (const int rank : {1, 0}) {
      start(rank, 0, rank + 1);
      settle(comms[rank]);
    }
    cudaStreamSynchronize(streams[0]);
  };
  EXPECT_UNDEFINED(disagree(), "ranks disagree");
}

TEST_F(FakeNccl, AnAbortEndsAKernelWhosePeerNeverComes) {
  ASSERT_EQ(connect(), ncclSuccess);
  start(0, 0);
  settle(comms[0]);
  EXPECT_EQ(cudaStreamQuery(streams[0]), cudaErrorNotReady);
  ASSERT_EQ(ncclCommAbort(comms[0]), ncclSuccess);
  EXPECT_EQ(cudaStreamSynchronize(streams[0]), cudaSuccess);
}

TEST_F(FakeNccl, TwoRanksCannotShareAGpu) { EXPECT_EQ(connect(0), ncclInvalidUsage); }

}  // namespace
}  // namespace fake_gpu
