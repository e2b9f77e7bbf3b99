#include "runtime/exec/communicator.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "comm/transports.h"
#include "core/base/error.h"
#include "kernels/devices.h"

namespace shardwright::comm {
namespace {

using internal::Collective;
using Kind = Collective::Kind;

constexpr std::array kCalls = {"all_reduce",     "reduce",     "broadcast", "all_gather",
                               "reduce_scatter", "all_to_all", "send"};
enum Function : uint8_t {
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kSend
};

// What a rank is about to do: the function, its root and op, and the array's type and shape.
constexpr int64_t kShapeAt = 5;
constexpr int64_t kHeaderSize = kShapeAt + internal::kMaxDimensions;

Array header_of(Function function, const Array& x, int root, ReduceOp op) {
  Shape words = {function, root, static_cast<int64_t>(op), static_cast<int64_t>(x.dtype()),
                 std::ssize(x.shape())};
  words.insert(words.end(), x.shape().begin(), x.shape().end());
  words.resize(kHeaderSize);
  return Array::of({kHeaderSize}, words);
}

internal::TensorType type_in(const int64_t* header) {
  return {static_cast<DType>(header[3]), Shape(header + kShapeAt, header + kShapeAt + header[4])};
}

std::string describe(const int64_t* header) {
  return fmt::format("{}({}, root {}, {})", kCalls.at(header[0]),
                     internal::describe(type_in(header)), header[1],
                     internal::describe(static_cast<internal::Combiner>(header[2])));
}

}  // namespace

class Communicator::State {
 public:
  State(std::unique_ptr<internal::Device> device, std::unique_ptr<internal::Communicator> transport)
      : device_(std::move(device)), transport_(std::move(transport)) {}

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }

  void check_rank(int peer, bool may_be_own) const {
    if (peer >= 0 && peer < size() && (may_be_own || peer != rank())) return;
    throw ValueError(fmt::format("rank {} is not one of the {}{}", peer, size(),
                                 may_be_own ? "" : ", other than this one"));
  }

  // Checks that all ranks make the same call. A mismatch would hang, or write past a buffer.
  void agree(Function function, const Array& x, int root = 0, ReduceOp op = ReduceOp::kSum) {
    const auto all = gather(header_of(function, x, root, op)).values_as<int64_t>();
    for (int other = 1; other < size(); ++other) {
      const int64_t* theirs = &all[other * kHeaderSize];
      if (std::equal(theirs, theirs + kHeaderSize, all.data())) continue;
      throw ValueError(fmt::format("rank 0 calls {}, but rank {} calls {}", describe(all.data()),
                                   other, describe(theirs)));
    }
    check_rank(root, true);
    if ((function == kReduceScatter || function == kAllToAll) &&
        (x.shape().empty() || x.shape()[0] % size() != 0)) {
      throw ValueError(fmt::format("{} needs a first dimension that the {} ranks divide, not {}",
                                   kCalls.at(function), size(), to_string(x.shape())));
    }
  }

  Array gather(const Array& x) {
    Shape shape = x.shape();
    shape.insert(shape.begin(), size());
    return run(x, Array(x.dtype(), shape), [&](Collective& c) {
      c.kind = Kind::kAllGather;
      c.count = x.size();
    });
  }

  Array reduce(Kind kind, const Array& x, const Shape& shape, ReduceOp op) {
    // NCCL reduces no 16-bit integers.
    if (is_integer(x.dtype()) && size_of(x.dtype()) == 2)
      return reduce(kind, x.cast(DType::kInt32), shape, op).cast(x.dtype());
    return run(x, Array(x.dtype(), shape), [&](Collective& c) {
      c.kind = kind;
      c.combiner = static_cast<internal::Combiner>(op);
      c.count = element_count(shape);
    });
  }

  // With `blocks`, each peer has its own part of both arrays.
  Array exchange(const Array& x, Array result, const std::vector<int>& to,
                 const std::vector<int>& from, bool blocks = false) {
    const int64_t bytes =
        std::ssize(to.empty() ? result.bytes() : x.bytes()) / (blocks ? size() : 1);
    if (bytes == 0) return result;
    return run(x, std::move(result), [&](Collective& c) {
      c.kind = Kind::kExchange;
      for (const int peer : to)
        c.sends.push_back({peer, c.send + (blocks ? peer * bytes : 0), bytes});
      for (const int peer : from)
        c.receives.push_back({peer, c.receive + (blocks ? peer * bytes : 0), bytes});
    });
  }

  std::vector<int> others() const {
    std::vector<int> ranks = everyone();
    std::erase(ranks, rank());
    return ranks;
  }

  void connect() {
    if (!std::exchange(is_connected_, true)) transport_->connect({everyone()});
  }

 private:
  std::vector<int> everyone() const {
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  Array run(const Array& x, Array result, const std::function<void(Collective&)>& fill) {
    connect();
    const auto in = device_->allocate(std::ssize(x.bytes()));
    const auto out = device_->allocate(std::ssize(result.bytes()));
    device_->upload(in->data(), x.bytes());
    Collective collective{.dtype = x.dtype(), .send = in->data(), .receive = out->data()};
    fill(collective);
    transport_->wait(transport_->start(collective));
    device_->download(result.bytes(), out->data());
    return result;
  }

  std::unique_ptr<internal::Device> device_;
  std::unique_ptr<internal::Communicator> transport_;
  bool is_connected_ = false;
};

Communicator Communicator::mpi() {
  auto state =
      std::make_shared<State>(internal::make_cpu_device(1), internal::make_mpi_communicator());
  state->connect();
  return Communicator(state);
}

std::string Communicator::nccl_id() { return internal::make_nccl_id(); }

Communicator Communicator::nccl(const std::string& id, int rank, int size, int gpu) {
  if (rank < 0 || rank >= size)
    throw ValueError(fmt::format("rank {} is not one of {}", rank, size));
  auto device = internal::make_cuda_device(gpu);
  auto transport = internal::make_nccl_communicator(id, rank, size, *device);
  auto state = std::make_shared<State>(std::move(device), std::move(transport));
  state->connect();
  return Communicator(state);
}

std::vector<Communicator> Communicator::local(int ranks) {
  constexpr int kMostThreads = 1024;
  if (ranks < 1 || ranks > kMostThreads)
    throw ValueError(fmt::format("ranks must be from 1 to {}, not {}", kMostThreads, ranks));
  std::vector<Communicator> all;
  for (auto& transport : internal::make_local_communicators(ranks))
    all.push_back(
        Communicator(std::make_shared<State>(internal::make_cpu_device(1), std::move(transport))));
  return all;
}

int Communicator::rank() const { return state_->rank(); }
int Communicator::size() const { return state_->size(); }

Array Communicator::all_reduce(const Array& x, ReduceOp op) const {
  state_->agree(kAllReduce, x, 0, op);
  return state_->reduce(Kind::kAllReduce, x, x.shape(), op);
}

Array Communicator::reduce(const Array& x, int root, ReduceOp op) const {
  state_->agree(kReduce, x, root, op);
  Array total = state_->reduce(Kind::kAllReduce, x, x.shape(), op);
  return rank() == root ? total : x;
}

Array Communicator::broadcast(const Array& x, int root) const {
  state_->agree(kBroadcast, x, root);
  if (rank() != root) return state_->exchange({}, x, {}, {root});
  state_->exchange(x, {}, state_->others(), {});
  return x;
}

Array Communicator::all_gather(const Array& x) const {
  state_->agree(kAllGather, x);
  return state_->gather(x);
}

Array Communicator::reduce_scatter(const Array& x, ReduceOp op) const {
  state_->agree(kReduceScatter, x, 0, op);
  Shape shape = x.shape();
  shape[0] /= size();
  return state_->reduce(Kind::kReduceScatter, x, shape, op);
}

Array Communicator::all_to_all(const Array& x) const {
  state_->agree(kAllToAll, x);
  Array result = state_->exchange(x, x, state_->others(), state_->others(), true);
  const size_t block = x.bytes().size() / size();
  std::ranges::copy(x.bytes().subspan(rank() * block, block),
                    result.bytes().subspan(rank() * block).begin());
  return result;
}

void Communicator::send(const Array& x, int to) const {
  state_->check_rank(to, false);
  state_->exchange(header_of(kSend, x, 0, ReduceOp::kSum), {}, {to}, {});
  state_->exchange(x, {}, {to}, {});
}

Array Communicator::receive(int from) const {
  state_->check_rank(from, false);
  const auto header =
      state_->exchange({}, Array(DType::kInt64, {kHeaderSize}), {}, {from}).values_as<int64_t>();
  const internal::TensorType type = type_in(header.data());
  return state_->exchange({}, Array(type.dtype, type.shape), {}, {from});
}

}  // namespace shardwright::comm
