#include "tests/comm/suite.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "core/base/array.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

using Kind = Collective::Kind;
using Values = std::function<double(int64_t)>;

constexpr int kGroups = 4;
constexpr std::array kFloats = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                DType::kFloat64};

std::vector<int> group_of(const Communicator& comm, int group) {
  const auto colour = [&](int rank) { return std::array{0, rank % 2, rank / 3, rank}[group]; };
  std::vector<int> members;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (colour(rank) == colour(comm.rank())) members.push_back(rank);
  }
  return members;
}

// A vector in device memory.
class Operand {
 public:
  Operand(Device& device, DType dtype, int64_t count, const Values& values = {})
      : device_(device), host_(dtype, {count}), buffer_(device.allocate(bytes())) {
    for (int64_t i = 0; i < count; ++i) host_.set(i, values ? values(i) : 77);
    device.upload(data(), host_.bytes());
  }

  std::byte* data() { return buffer_->data(); }
  int64_t bytes() const { return std::ssize(host_.bytes()); }

  const Array& read() {
    device_.download(host_.bytes(), data());
    return host_;
  }

  void expect(const Values& values) {
    read();
    for (int64_t i = 0; i < host_.size(); ++i) {
      const double got = host_.get(i);
      if (std::isnan(values(i)) ? std::isnan(got) : got == values(i)) continue;
      throw Error(fmt::format("element {} of {} {} is {}, not {}", i, host_.size(),
                              to_string(host_.dtype()), got, values(i)));
    }
  }

 private:
  Device& device_;
  Array host_;
  std::unique_ptr<Buffer> buffer_;
};

void run(Communicator& comm, const Collective& collective) { comm.wait(comm.start(collective)); }

// Small enough that every partial sum is exact in bfloat16.
double sample(DType dtype, int rank, int64_t i) {
  if (dtype == DType::kBool) return (i >> (rank % 5)) % 2 != 0 ? 1 : 0;
  const auto small = static_cast<double>((int64_t{5} * rank + 3 * i + i / 7) % 23);
  if (!is_unsigned(dtype)) return small - 11;
  // One rank sets the top bit, which a signed comparison would take for a sign.
  const double unit = std::ldexp(1.0, static_cast<int>(8 * size_of(dtype) - 8));
  return (std::floor(small / 2) + (rank == i % 8 ? 128 : 0)) * unit;
}

double reduced(DType dtype, Combiner combiner, const std::vector<int>& members, int64_t i) {
  std::vector<double> parts;
  parts.reserve(members.size());
  for (const int rank : members) parts.push_back(sample(dtype, rank, i));
  if (combiner == Combiner::kMax) return *std::max_element(parts.begin(), parts.end());
  if (combiner == Combiner::kMin) return *std::min_element(parts.begin(), parts.end());
  const double sum = std::accumulate(parts.begin(), parts.end(), 0.0);
  return dtype == DType::kBool ? std::min(sum, 1.0) : sum;
}

void check_collective(Communicator& comm, Device& device, Collective c, bool in_place = false) {
  const std::vector<int> members = group_of(comm, c.group);
  const int64_t all = c.count * std::ssize(members);
  const int64_t place = std::find(members.begin(), members.end(), comm.rank()) - members.begin();
  const bool scatter = c.kind == Kind::kReduceScatter;
  const bool gather = c.kind == Kind::kAllGather;
  const auto mine = [&](int64_t i) { return sample(c.dtype, comm.rank(), i); };
  Operand in(device, c.dtype, scatter ? all : c.count, mine);
  Operand separate(device, c.dtype, gather ? all : c.count);
  Operand& out = in_place ? in : separate;
  c.send = in.data();
  c.receive = out.data();
  run(comm, c);
  out.expect([&](int64_t i) {
    if (gather) return sample(c.dtype, members[i / c.count], i % c.count);
    return reduced(c.dtype, c.combiner, members, scatter ? place * c.count + i : i);
  });
  if (!in_place) in.expect(mine);
}

void every_type_and_combiner(Communicator& comm, Device& device) {
  for (int number = 0; number <= static_cast<int>(DType::kFloat64); ++number) {
    const auto dtype = static_cast<DType>(number);
    check_collective(comm, device, {.kind = Kind::kAllGather, .dtype = dtype, .count = 37});
    if (device.kind() == DeviceKind::kCuda && is_integer(dtype) && size_of(dtype) == 2) continue;
    for (const Combiner combiner : {Combiner::kSum, Combiner::kMax, Combiner::kMin}) {
      Collective c{.dtype = dtype, .combiner = combiner, .count = 37};
      check_collective(comm, device, c);
      check_collective(comm, device, c, /*in_place=*/true);
      c.kind = Kind::kReduceScatter;
      check_collective(comm, device, c);
    }
  }
}

void every_group_and_count(Communicator& comm, Device& device) {
  for (int group = 0; group < kGroups; ++group) {
    for (const Kind kind : {Kind::kAllReduce, Kind::kAllGather, Kind::kReduceScatter}) {
      for (const int64_t count : {0, 1, 250, 251, 1003}) {
        check_collective(comm, device, {.kind = kind, .group = group, .count = count});
      }
    }
  }
}

void nan_wins(Communicator& comm, Device& device) {
  // NCCL's own maximum and minimum ignore NaN.
  std::vector<Combiner> combiners = {Combiner::kSum};
  if (device.kind() == DeviceKind::kCpu)
    combiners = {Combiner::kSum, Combiner::kMax, Combiner::kMin};
  for (const DType dtype : kFloats) {
    for (const Combiner combiner : combiners) {
      Operand x(device, dtype, comm.size(), [&](int64_t i) { return i == comm.rank() ? NAN : 1; });
      run(comm, {Kind::kAllReduce, 0, dtype, combiner, x.data(), x.data(), comm.size()});
      x.expect([](int64_t /*i*/) { return NAN; });
    }
  }
}

// MPI picks its algorithm by the size, and by whether the reduction is in place.
void ranks_get_the_same_bits(Communicator& comm, Device& device) {
  std::mt19937 random(comm.rank());
  std::normal_distribution<double> normal;
  for (const DType dtype : kFloats) {
    for (const int64_t count : {50, 20000}) {
      for (const bool in_place : {false, true}) {
        Operand x(device, dtype, count, [&](int64_t /*i*/) { return normal(random); });
        Operand y(device, dtype, count);
        Operand& sum = in_place ? x : y;
        Operand all(device, dtype, count * comm.size());
        comm.start({Kind::kAllReduce, 0, dtype, Combiner::kSum, x.data(), sum.data(), count});
        run(comm, {Kind::kAllGather, 0, dtype, Combiner::kSum, sum.data(), all.data(), count});
        const Array& mine = sum.read();
        all.expect([&](int64_t i) { return mine.get(i % count); });
      }
    }
  }
}

// All send and receive at once, in sizes that differ for each pair. Some pairs send nothing.
void all_to_all(Communicator& comm, Device& device) {
  const auto count = [](int from, int to) { return (from + 2 * to) % 4 * 3001; };
  const auto values = [](int from, int to) -> Values {
    return [=](int64_t i) { return static_cast<double>(i * 100) + from * 10 + to; };
  };
  const int me = comm.rank();
  Collective c{.kind = Kind::kExchange};
  std::vector<Operand> out;
  std::vector<Operand> in;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer == me) continue;
    if (count(me, peer) > 0) {
      Operand& x = out.emplace_back(device, DType::kInt32, count(me, peer), values(me, peer));
      c.sends.push_back({peer, x.data(), x.bytes()});
    }
    if (count(peer, me) > 0) {
      Operand& x = in.emplace_back(device, DType::kInt32, count(peer, me));
      c.receives.push_back({peer, x.data(), x.bytes()});
    }
  }
  run(comm, c);
  for (size_t i = 0; i < in.size(); ++i) in[i].expect(values(c.receives[i].peer, me));
}

// Each rank forwards what it receives without a wait between, and the last shares it with all.
void collectives_run_in_order(Communicator& comm, Device& device) {
  const int me = comm.rank();
  const Values ramp = [](int64_t i) { return static_cast<double>(i); };
  Operand x(device, DType::kFloat64, 500, me == 0 ? ramp : Values());
  Operand sum(device, DType::kFloat64, 500);
  const int64_t first = comm.start({.kind = Kind::kExchange});
  if (me > 0) comm.start({.kind = Kind::kExchange, .receives = {{me - 1, x.data(), x.bytes()}}});
  if (me + 1 < comm.size()) {
    comm.start({.kind = Kind::kExchange, .sends = {{me + 1, x.data(), x.bytes()}}});
  }
  run(comm, {Kind::kAllReduce, 0, DType::kFloat64, Combiner::kSum, x.data(), sum.data(), 500});
  comm.wait(first);
  sum.expect([&](int64_t i) { return static_cast<double>(i * comm.size()); });
}

void misuse_is_refused(Communicator& comm, Device& device) {
  std::byte byte{};
  const std::vector<std::function<void()>> mistakes = {
      [&] { comm.start({.group = kGroups}); },
      [&] { comm.start({.count = -1}); },
      [&] {
        comm.start({.kind = Kind::kExchange, .sends = {{comm.rank(), &byte, 1}}});
      },
      [&] {
        comm.start({.kind = Kind::kExchange, .receives = {{comm.size(), &byte, 1}}});
      },
      [&] { comm.wait(int64_t{1} << 40); },
  };
  for (size_t i = 0; i < mistakes.size(); ++i) {
    try {
      mistakes[i]();
    } catch (const ValueError&) {
      continue;
    }
    throw Error(fmt::format("mistake {} was accepted", i));
  }
  check_collective(comm, device, {.count = 3});
}

}  // namespace

void connect_for_suite(Communicator& communicator) {
  std::vector<std::vector<int>> groups(kGroups);
  for (int group = 0; group < kGroups; ++group) groups[group] = group_of(communicator, group);
  communicator.connect(groups);
}

const std::vector<CommCase>& comm_cases() {
  static const std::vector<CommCase> cases = {
      {"EveryTypeAndCombiner", every_type_and_combiner},
      {"EveryGroupAndCount", every_group_and_count},
      {"NanWins", nan_wins},
      {"RanksGetTheSameBits", ranks_get_the_same_bits},
      {"AllToAll", all_to_all},
      {"CollectivesRunInOrder", collectives_run_in_order},
      {"MisuseIsRefused", misuse_is_refused},
  };
  return cases;
}

}  // namespace shardwright::internal
