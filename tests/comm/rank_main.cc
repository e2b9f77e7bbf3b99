// One rank of a test of a transport between processes. It prints "passed" or its error.
//
//   comm_rank SCENARIO CHUNK_BYTES               under mpirun
//   comm_rank SCENARIO ID_FILE RANK SIZE         with NCCL
#include <fmt/format.h>

#include <filesystem>
#include <thread>

#include "comm/transports.h"
#include "kernels/devices.h"
#include "tests/comm/suite.h"
#include "tests/files.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;
using Kind = Collective::Kind;

// Runs a collective that cannot end, and aborts it from another thread.
void expect_stuck(Communicator& comm, Device& device, const Collective& collective) {
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(500ms);
    comm.abort();
  });
  comm.wait(comm.start(collective));
  device.synchronize();
}

// More bytes than an int can count. Only the marks are written, so the sender's pages stay shared.
void send_over_two_gibibytes(Communicator& comm, Device& device) {
  const int64_t bytes = (int64_t{1} << 31) + 12345;
  const std::unique_ptr<Buffer> buffer = device.allocate(bytes);
  const std::vector<Message> message = {{1 - comm.rank(), buffer->data(), bytes}};
  const std::array<int64_t, 4> marks = {0, (int64_t{1} << 31) - 1, int64_t{1} << 31, bytes - 1};
  const auto mark = [](size_t i) { return static_cast<std::byte>(i + 1); };
  Collective c{.kind = Kind::kExchange};
  (comm.rank() == 0 ? c.sends : c.receives) = message;
  for (size_t i = 0; comm.rank() == 0 && i < marks.size(); ++i) buffer->data()[marks[i]] = mark(i);
  comm.wait(comm.start(c));
  for (size_t i = 0; i < marks.size(); ++i) {
    if (buffer->data()[marks[i]] != mark(i)) throw Error(fmt::format("byte {} is lost", marks[i]));
  }
}

void play(const std::string& scenario, Communicator& comm, Device& device) {
  connect_for_suite(comm);
  const std::unique_ptr<Buffer> buffer = device.allocate(4);
  const std::vector<Message> message = {{1 - comm.rank(), buffer->data(), 4}};
  if (scenario == "suite") {
    for (const CommCase& test : comm_cases()) test.run(comm, device);
  } else if (scenario == "both-send") {
    expect_stuck(comm, device, {.kind = Kind::kExchange, .sends = message});
  } else if (scenario == "both-receive") {
    expect_stuck(comm, device, {.kind = Kind::kExchange, .receives = message});
  } else if (scenario == "one-throws") {
    if (comm.rank() == 1) throw Error("rank 1 gives up");
    comm.wait(comm.start({.send = buffer->data(), .receive = buffer->data(), .count = 1}));
  } else if (scenario == "huge") {
    send_over_two_gibibytes(comm, device);
  } else {
    throw Error("no scenario is named " + scenario);
  }
}

std::string share_nccl_id(const std::string& file, int rank) {
  if (rank == 0) {
    std::ofstream(file + ".new", std::ios::binary) << make_nccl_id();
    std::filesystem::rename(file + ".new", file);
  }
  while (!std::filesystem::exists(file)) std::this_thread::sleep_for(10ms);
  return file_contents(file);
}

void run(const std::vector<std::string>& args) {
  if (args.size() == 2) {
    return play(args[0], *make_mpi_communicator(std::stoll(args[1])), *make_reference_device());
  }
  const int rank = std::stoi(args.at(2));
  const std::unique_ptr<Device> device = make_cuda_device(rank % std::max(cuda_device_count(), 1));
  const std::string id = share_nccl_id(args[1], rank);
  play(args[0], *make_nccl_communicator(id, rank, std::stoi(args.at(3)), *device), *device);
}

}  // namespace
}  // namespace shardwright::internal

int main(int argc, char** argv) {
  try {
    shardwright::internal::run({argv + 1, argv + argc});
    std::puts("passed");
    return 0;
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
}
