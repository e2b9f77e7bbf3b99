// Which keys each query sees, in one launch of attention or its gradient.
//
// The answer has two levels, so that the work follows what is seen. First, each query has a range
// that holds all its keys. It comes from the band, the query's start, the ends of its document and
// the ends of the key mask. Then, only within the ranges of a block of queries, each key gets the
// exact set of the queries that see it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/device/device.h"
#include "core/ops/attention_spec.h"
#include "kernels/cpu/simd/kernels.h"

namespace shardwright::internal {

// A dense [batch, heads, queries, keys] tensor, of which the first three sizes may be 1.
template <typename T>
struct BroadcastScores {
  BroadcastScores() = default;
  BroadcastScores(std::byte* start, const Shape& shape)
      : data(reinterpret_cast<T*>(start)),
        sample_stride(shape[0] == 1 ? 0 : shape[1] * shape[2] * shape[3]),
        head_stride(shape[1] == 1 ? 0 : shape[2] * shape[3]),
        query_stride(shape[2] == 1 ? 0 : shape[3]) {}

  Matrix<T> of(int64_t sample, int64_t head) const {
    return {data + sample * sample_stride + head * head_stride, query_stride};
  }

  T* data = nullptr;  // Null if the call has no such tensor.
  int64_t sample_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
};

class AttentionMask {
 public:
  AttentionMask(const Call& call, const AttentionSpec& spec, const Operands& operands);

  // A range that holds every key that one of these queries sees.
  Range keys_of(int64_t sample, Range queries) const;

  // False for a key that the key mask hides from every query.
  bool is_real(int64_t sample, int64_t key) const {
    return key_mask_ == nullptr || key_mask_[sample * keys_ + key] != 0;
  }

  bool differs_by_head() const { return mask_.head_stride != 0; }

  // Sets `seen_by[j]` for each key j in `keys_of(sample, queries)`, where the queries are at most a
  // block. `seen_by` has room for one more than all the keys.
  void find_seen(int64_t sample, int64_t head, Range queries, simd::QuerySet* seen_by) const;

 private:
  void keep_to_real_keys(int64_t sample);
  void keep_to_documents(int64_t sample);
  void hide_other_documents(int64_t sample, Range queries, Range keys,
                            simd::QuerySet* seen_by) const;

  int64_t queries_;
  int64_t keys_;
  const int64_t* query_documents_ = nullptr;
  const int64_t* key_documents_ = nullptr;
  const uint8_t* key_mask_ = nullptr;
  BroadcastScores<const uint8_t> mask_;
  std::vector<Range> ranges_;  // For each sample and query. An empty one may end before it begins.
};

}  // namespace shardwright::internal
