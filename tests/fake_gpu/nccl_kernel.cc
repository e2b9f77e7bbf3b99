#include "tests/fake_gpu/nccl_kernel.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "tests/fake_gpu/fake.h"
#include "tests/fake_gpu/numbers.h"

namespace fake_gpu {
namespace {

using Kind = NcclCall::Kind;

bool is_collective(const NcclCall& call) { return call.kind < Kind::kSend; }

std::string label_of(const NcclCall& call) {
  constexpr std::array kNames = {"an all-reduce", "a reduce-scatter", "an all-gather", "a message",
                                 "a message"};
  return fmt::format("{} of {} elements of type {}, by op {}", kNames[static_cast<int>(call.kind)],
                     call.count, int{call.type}, int{call.op});
}

template <typename T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclMax || op == ncclMin) return op == ncclMax ? std::max(a, b) : std::min(a, b);
  // Integers wrap.
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return static_cast<T>(op == ncclSum ? Wide(a) + Wide(b) : Wide(a) * Wide(b));
}

template <typename T>
void reduce_as(const NcclCall& call, std::byte* total, const std::byte* more) {
  auto* to = reinterpret_cast<T*>(total);
  for (size_t i = 0; i < call.count; ++i)
    to[i] = combine(call.op, to[i], reinterpret_cast<const T*>(more)[i]);
}

// As in a ring, each partial result is rounded to 16 bits.
template <FloatType kType>
void reduce_narrow(const NcclCall& call, std::byte* total, const std::byte* more) {
  for (int64_t i = 0; i < call.count; ++i)
    store(kType, total, i, combine(call.op, load(kType, total, i), load(kType, more, i)));
}

struct Type {
  size_t bytes;
  void (*reduce)(const NcclCall&, std::byte* total, const std::byte* more);
};

const std::map<ncclDataType_t, Type> kTypes = {
    {ncclInt8, {1, reduce_as<int8_t>}},
    {ncclUint8, {1, reduce_as<uint8_t>}},
    {ncclInt32, {4, reduce_as<int32_t>}},
    {ncclUint32, {4, reduce_as<uint32_t>}},
    {ncclInt64, {8, reduce_as<int64_t>}},
    {ncclUint64, {8, reduce_as<uint64_t>}},
    {ncclFloat16, {2, reduce_narrow<FloatType::kFloat16>}},
    {ncclBfloat16, {2, reduce_narrow<FloatType::kBFloat16>}},
    {ncclFloat32, {4, reduce_as<float>}},
    {ncclFloat64, {8, reduce_as<double>}}};

}  // namespace

size_t size_of(ncclDataType_t type) { return kTypes.contains(type) ? kTypes.at(type).bytes : 0; }

// Ranks may order a group's messages and its collectives differently, so each kind goes together.
NcclKernel::NcclKernel(const std::vector<NcclCall>& calls, int rank, const std::vector<Link>& links)
    : rank_(rank), size_(static_cast<int>(links.size())), transfers_(links) {
  for (const NcclCall& call : calls) {
    if (is_collective(call) && call.count > 0) add_collective(call);
  }
  for (const NcclCall& call : calls) {
    if (!is_collective(call)) add_point_to_point(call);
  }
}

// Each rank gets a share from every rank, and then joins or reduces them in the order of the ranks.
void NcclKernel::add_collective(const NcclCall& call) {
  const size_t share = call.count * size_of(call.type);
  const bool scatters = call.kind == Kind::kReduceScatter;
  const bool gathers = call.kind == Kind::kAllGather;
  const size_t from_bytes = scatters ? share * size_ : share;
  const size_t to_bytes = gathers ? share * size_ : share;
  const std::byte* from = device_bytes(call.from, from_bytes, "NCCL's input");
  std::byte* to = device_bytes(call.to, to_bytes, "NCCL's output");
  const auto share_for = [&](int rank) { return from + (scatters ? rank * share : 0); };
  const bool is_in_place = share_for(rank_) == to + (gathers ? rank_ * share : 0);
  if (!is_in_place && from < to + to_bytes && to < from + from_bytes)
    undefined_behaviour("NCCL's input and output overlap, and not as an in-place call's do");
  std::byte* shares = received_.emplace_back(share * size_).data();
  std::memcpy(shares + rank_ * share, share_for(rank_), share);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    transfers_.send(peer, label_of(call), share_for(peer), share);
    transfers_.receive(peer, label_of(call), shares + peer * share, share);
  }
  endings_.emplace_back([=, this] {
    std::memcpy(to, shares, to_bytes);
    for (int peer = 1; peer < size_ && !gathers; ++peer)
      kTypes.at(call.type).reduce(call, to, shares + peer * share);
  });
}

void NcclKernel::add_point_to_point(const NcclCall& call) {
  if (call.peer == rank_) undefined_behaviour("NCCL's message to oneself is not imitated");
  const size_t bytes = call.count * size_of(call.type);
  if (call.kind == Kind::kSend) {
    transfers_.send(call.peer, label_of(call), device_bytes(call.from, bytes, "ncclSend"), bytes);
  } else {
    transfers_.receive(call.peer, label_of(call), device_bytes(call.to, bytes, "ncclRecv"), bytes);
  }
}

Transfers::State NcclKernel::advance() {
  const Transfers::State state = transfers_.advance();
  if (state == Transfers::State::kDone) {
    for (const std::function<void()>& ending : endings_) ending();
  }
  return state;
}

}  // namespace fake_gpu
