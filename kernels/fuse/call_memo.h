// Work on a generated call that does not depend on its name, or on which buffers it has.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/base/memo.h"
#include "core/device/call.h"

namespace shardwright::internal::fuse {

template <typename Visit>
void for_each_view(Call& call, const Visit& visit) {
  for (View& view : call.inputs) visit(view);
  for (View& view : call.outputs) visit(view);
}

// Numbers the call's buffers from 0, and gives the numbers that they had.
inline std::vector<int> renumber_buffers(Call& call) {
  std::vector<int> before;
  before.reserve(call.inputs.size() + call.outputs.size());
  for_each_view(call, [&](View& view) {
    const auto place = std::find(before.begin(), before.end(), view.buffer) - before.begin();
    if (place == std::ssize(before)) before.push_back(view.buffer);
    view.buffer = static_cast<int>(place);
  });
  return before;
}

inline void restore_buffers(Call& call, const std::vector<int>& before) {
  for_each_view(call, [&](View& view) { view.buffer = before[view.buffer]; });
}

// Of a call whose buffers have been renumbered.
inline Hash hash_of(const Call& call) {
  Hash hash;
  for (const auto* views : {&call.inputs, &call.outputs}) {
    for (const View& view : *views) {
      hash.add(view.offset * 256 + view.buffer * 16 + static_cast<int>(view.dtype));
      hash.add(std::span(view.strides));
    }
  }
  hash.add(std::span(call.body.extents));
  for (const Term& term : call.body.terms) {
    hash.add(static_cast<uint64_t>(term.code) ^ std::bit_cast<uint64_t>(term.real));
    hash.add(term.integer);
    hash.add(std::span<const int>(term.args.data(), term.args.size()));
  }
  return hash;
}

// `work(call)`, for a call with no name whose buffers have been renumbered.
template <typename Result, typename Work>
const Result& remembered(Memo<Call, Result>& memo, const Call& call, const Work& work) {
  const Hash hash = hash_of(call);
  const Result* known = memo.find(hash, call);
  return known != nullptr ? *known : memo.keep(hash, call, work(call));
}

}  // namespace shardwright::internal::fuse
