#include "comm/collective.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <set>

#include "core/base/element.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

void check_messages(const std::vector<Message>& messages, int rank, int size) {
  std::set<int> peers;
  for (const Message& message : messages) {
    const bool other = message.peer >= 0 && message.peer < size && message.peer != rank;
    if (!other || message.bytes <= 0 || !peers.insert(message.peer).second) {
      throw ValueError(fmt::format(
          "rank {} of {} cannot exchange {} bytes with rank {}: an exchange has at most one "
          "message each way for each other rank, and none is empty",
          rank, size, message.bytes, message.peer));
    }
  }
}

std::string describe_messages(const std::vector<Message>& messages, std::string_view direction) {
  std::string text;
  for (const Message& message : messages) {
    text += fmt::format(", {} bytes {} rank {}", message.bytes, direction, message.peer);
  }
  return text;
}

// The same bits for (a, b) as for (b, a), since ranks may meet the two in either order.
template <Combiner kCombiner, typename T>
T combine(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
    if (kCombiner == Combiner::kSum) return a + b;
    if (a == b) return std::signbit(a) == (kCombiner == Combiner::kMin) ? a : b;
  } else if (kCombiner == Combiner::kSum) {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  }
  return kCombiner == Combiner::kMax ? std::max(a, b) : std::min(a, b);
}

template <Combiner kCombiner>
uint16_t combine_float16(uint16_t a, uint16_t b) {
  return to_float16(combine<kCombiner>(from_float16(a), from_float16(b)));
}

template <Combiner kCombiner>
uint16_t combine_bfloat16(uint16_t a, uint16_t b) {
  return to_bfloat16(combine<kCombiner>(from_bfloat16(a), from_bfloat16(b)));
}

template <Combiner kCombiner, typename T, T (*kCombine)(T, T) = combine<kCombiner, T>>
void fold_as(const std::byte* from, std::byte* into, int64_t count) {
  const T* source = reinterpret_cast<const T*>(from);
  T* target = reinterpret_cast<T*>(into);
  for (int64_t i = 0; i < count; ++i) target[i] = kCombine(source[i], target[i]);
}

template <Combiner kCombiner>
void fold_by(DType dtype, const std::byte* from, std::byte* into, int64_t count) {
  switch (dtype) {
    case DType::kBool:
      return fold_as<kCombiner, bool>(from, into, count);
    case DType::kFloat16:
      return fold_as<kCombiner, uint16_t, combine_float16<kCombiner>>(from, into, count);
    case DType::kBFloat16:
      return fold_as<kCombiner, uint16_t, combine_bfloat16<kCombiner>>(from, into, count);
    default:
      return with_native_type(
          dtype, [&](auto zero) { fold_as<kCombiner, decltype(zero)>(from, into, count); });
  }
}

}  // namespace

void check_groups(const Groups& groups, int rank, int size) {
  for (const std::vector<int>& group : groups) {
    const bool ascending =
        std::adjacent_find(group.begin(), group.end(), std::greater_equal<>()) == group.end();
    if (!ascending || !std::binary_search(group.begin(), group.end(), rank) || group.front() < 0 ||
        group.back() >= size) {
      throw ValueError(fmt::format(
          "rank {} of {} cannot join the group [{}]: it must be ascending, within the job, and "
          "include this rank",
          rank, size, fmt::join(group, ", ")));
    }
  }
}

void check_collective(const Collective& collective, const Groups& groups, int rank, int size) {
  if (collective.kind == Collective::Kind::kExchange) {
    check_messages(collective.sends, rank, size);
    check_messages(collective.receives, rank, size);
  } else if (collective.group < 0 || collective.group >= groups.size() || collective.count < 0) {
    throw ValueError(fmt::format("rank {}, which has {} groups, cannot start: {}", rank,
                                 groups.size(), describe(collective)));
  }
}

void check_ticket(int64_t ticket, int64_t started) {
  if (ticket < 1 || ticket > started) {
    throw ValueError(fmt::format("no collective was started with the ticket {}", ticket));
  }
}

int position_in(const std::vector<int>& group, int rank) {
  return static_cast<int>(std::lower_bound(group.begin(), group.end(), rank) - group.begin());
}

std::string describe(const Collective& collective) {
  const std::string operands = fmt::format("of {} {} in group {}", collective.count,
                                           to_string(collective.dtype), collective.group);
  switch (collective.kind) {
    case Collective::Kind::kAllReduce:
      return fmt::format("all-reduce ({}) {}", describe(collective.combiner), operands);
    case Collective::Kind::kReduceScatter:
      return fmt::format("reduce-scatter ({}) {}", describe(collective.combiner), operands);
    case Collective::Kind::kAllGather:
      return "all-gather " + operands;
    case Collective::Kind::kExchange:
      break;
  }
  return "exchange" + describe_messages(collective.sends, "to") +
         describe_messages(collective.receives, "from");
}

void fold(DType dtype, Combiner combiner, const std::byte* from, std::byte* into, int64_t count) {
  switch (combiner) {
    case Combiner::kSum:
      return fold_by<Combiner::kSum>(dtype, from, into, count);
    case Combiner::kMax:
      return fold_by<Combiner::kMax>(dtype, from, into, count);
    case Combiner::kMin:
      return fold_by<Combiner::kMin>(dtype, from, into, count);
    case Combiner::kCustom:
      throw Error("a collective has no combining function of a user's");
  }
}

}  // namespace shardwright::internal
