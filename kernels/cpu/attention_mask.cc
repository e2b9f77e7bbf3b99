#include "kernels/cpu/attention_mask.h"

#include <algorithm>
#include <unordered_map>

#include "kernels/cpu/vector_code.h"
#include "kernels/library/attention.h"

namespace shardwright::internal {
namespace {

using simd::QuerySet;

void narrow_to(Range& range, Range bounds) {
  range = {std::max(range.begin, bounds.begin), std::min(range.end, bounds.end)};
}

SHARDWRIGHT_FOR_EACH_CPU void hide_where_false(const uint8_t* __restrict flags, Range keys,
                                               QuerySet queries, QuerySet* __restrict seen_by) {
  for (int64_t key = keys.begin; key < keys.end; ++key)
    seen_by[key] &= ~(flags[key] == 0 ? queries : 0);
}

}  // namespace

AttentionMask::AttentionMask(const Call& call, const AttentionSpec& spec, const Operands& operands)
    : queries_(call.inputs[0].shape[1]), keys_(call.inputs[1].shape[1]) {
  const auto slot = [&](AttentionInput input) {
    return spec.slot(input, required_attention_inputs(call));
  };
  const auto data = [&](AttentionInput input) {
    return spec.has(input) ? operands.inputs[slot(input)] : nullptr;
  };
  const auto* starts = reinterpret_cast<const int64_t*>(data(AttentionInput::kStarts));
  query_documents_ = reinterpret_cast<const int64_t*>(data(AttentionInput::kQueryDocuments));
  key_documents_ = reinterpret_cast<const int64_t*>(data(AttentionInput::kKeyDocuments));
  key_mask_ = reinterpret_cast<const uint8_t*>(data(AttentionInput::kKeyMask));
  if (spec.has(AttentionInput::kMask))
    mask_ = {data(AttentionInput::kMask), call.inputs[slot(AttentionInput::kMask)].shape};

  const int64_t samples = call.inputs[0].shape[0];
  ranges_.reserve(samples * queries_);
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int64_t query = 0; query < queries_; ++query) {
      const int64_t start = starts == nullptr ? 0 : starts[sample * queries_ + query];
      ranges_.push_back(
          {std::max(start, spec.first_key(query, keys_)), spec.end_key(query, keys_)});
    }
    if (key_mask_ != nullptr) keep_to_real_keys(sample);
    if (query_documents_ != nullptr) keep_to_documents(sample);
  }
}

void AttentionMask::keep_to_real_keys(int64_t sample) {
  Range real{0, keys_};
  while (real.begin < real.end && !is_real(sample, real.begin)) ++real.begin;
  while (real.begin < real.end && !is_real(sample, real.end - 1)) --real.end;
  for (int64_t query = 0; query < queries_; ++query)
    narrow_to(ranges_[sample * queries_ + query], real);
}

// Neighbours mostly share a document, so the table is searched only where the document changes.
void AttentionMask::keep_to_documents(int64_t sample) {
  std::unordered_map<int64_t, Range> extents;
  const int64_t* of_key = key_documents_ + sample * keys_;
  Range* extent = nullptr;
  for (int64_t key = 0; key < keys_; ++key) {
    if (key == 0 || of_key[key] != of_key[key - 1])
      extent = &extents.try_emplace(of_key[key], Range{key, key}).first->second;
    extent->end = key + 1;
  }
  const int64_t* of_query = query_documents_ + sample * queries_;
  for (int64_t query = 0; query < queries_; ++query) {
    // A document that has no key gets an empty range.
    if (query == 0 || of_query[query] != of_query[query - 1]) extent = &extents[of_query[query]];
    narrow_to(ranges_[sample * queries_ + query], *extent);
  }
}

Range AttentionMask::keys_of(int64_t sample, Range queries) const {
  Range all{keys_, 0};
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const Range& own = ranges_[sample * queries_ + query];
    if (own.begin < own.end) all = {std::min(all.begin, own.begin), std::max(all.end, own.end)};
  }
  return all.begin < all.end ? all : Range{0, 0};
}

void AttentionMask::find_seen(int64_t sample, int64_t head, Range queries,
                              QuerySet* seen_by) const {
  const Range keys = keys_of(sample, queries);
  // A query's bit is set at both ends of its range, and a running exclusive-or fills in the rest.
  std::fill(seen_by + keys.begin, seen_by + keys.end + 1, 0);
  for (int64_t i = 0; i < queries.size(); ++i) {
    const Range& own = ranges_[sample * queries_ + queries.begin + i];
    if (own.begin >= own.end) continue;
    seen_by[own.begin] |= QuerySet{1} << i;
    seen_by[own.end] |= QuerySet{1} << i;
  }
  QuerySet inside = 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) seen_by[key] = inside ^= seen_by[key];

  if (key_mask_ != nullptr)
    hide_where_false(key_mask_ + sample * keys_, keys, ~QuerySet{0}, seen_by);
  if (query_documents_ != nullptr) hide_other_documents(sample, queries, keys, seen_by);
  for (int64_t i = 0; mask_.data != nullptr && i < queries.size(); ++i) {
    hide_where_false(mask_.of(sample, head).row(queries.begin + i), keys, QuerySet{1} << i,
                     seen_by);
  }
}

void AttentionMask::hide_other_documents(int64_t sample, Range queries, Range keys,
                                         QuerySet* seen_by) const {
  const int64_t* of_key = key_documents_ + sample * keys_;
  const int64_t* of_query = query_documents_ + sample * queries_ + queries.begin;
  QuerySet members = 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    if (key == keys.begin || of_key[key] != of_key[key - 1]) {
      members = 0;
      for (int64_t i = 0; i < queries.size(); ++i)
        members |= static_cast<QuerySet>(of_query[i] == of_key[key]) << i;
    }
    seen_by[key] &= members;
  }
}

}  // namespace shardwright::internal
