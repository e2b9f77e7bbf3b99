// What the planner and the CUDA module must agree on about a GPU's attention call: how cuDNN learns
// which keys each query sees, and where the tables for that lie in the call's workspace.
//
// Masks are data, so no plan knows whether cuDNN can express them. Small kernels therefore decide,
// on the device, which queries to *delegate* to cuDNN. Our own flash attention then computes the
// other queries, and for ordinary data finds nothing to do.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "kernels/library/attention.h"

namespace shardwright::internal {

// The call's attribute "masking" is "ragged" or "bias", and is absent for kBand.
enum class Masking : uint8_t {
  kBand,    // There is at most a diagonal band, and cuDNN computes every query.
  kRagged,  // Each document, or each sample without its padding, is a sequence of a ragged tensor.
  kBias,    // All the masks, and the call's bias, are merged into one dense bias.
  kNone,    // cuDNN has refused the call, and computes no query.
};

Masking masking_of(const Call& call);

// The band in one form: query i sees key j only if lowest <= j - i <= highest.
struct KeyBand {
  KeyBand(const AttentionSpec& spec, int64_t queries, int64_t keys);

  int64_t lowest;
  int64_t highest;
  // Whether each bound hides any key.
  bool has_lowest;
  bool has_highest;
};

// A band in cuDNN's terms. A query sees `left` keys up to and including the one on its diagonal,
// and `right` keys after it. The diagonal passes through one of two corners of the scores.
struct CudnnBand {
  std::optional<int64_t> left = std::nullopt;
  std::optional<int64_t> right = std::nullopt;
  bool from_bottom_right = false;
};

// Empty if cuDNN has no such band, or if it would leave a query with no key.
std::optional<CudnnBand> cudnn_band(const AttentionSpec& spec, int64_t queries, int64_t keys);

// The dense bias of Masking::kBias, for a call or node with these inputs, of which `required` come
// before the optional ones. It is [b or 1, h or 1, s, t].
TensorType dense_bias_type(const AttentionSpec& spec, const std::vector<TensorType>& inputs,
                           int required);

// Whether the strides of [b, s, h, d] suit a ragged tensor in a call of this kind.
bool can_be_ragged(const View& heads, CallKind kind);
// The same for all the call's heads.
bool has_ragged_strides(const Call& call);

struct AttentionLayout {
  // The rows of the table OFFSETS. Each gradient has the offsets of its value.
  enum RaggedTensor : uint8_t { kQuery, kKey, kValue, kResult, kStatistics, kRaggedTensors };

  AttentionLayout(const Call& call, Masking how);

  // cuDNN's batch size. The sequences that the data do not need have length 0.
  int64_t sequences() const { return batch * sequences_per_sample; }

  AttentionSpec spec;
  Masking masking;
  bool is_gradient;
  int64_t batch;
  int64_t queries;
  int64_t keys;
  int64_t heads;
  KeyBand band;
  int64_t sequences_per_sample = 1;
  // Of all samples, rounded up to whole tiles of cuDNN's.
  int64_t total_queries;
  int64_t total_keys;
  // How many queries or keys a block of our own kernel takes.
  int64_t tile;

  // Dense views of the workspace, by their names in the kernels' text. kBand has none.
  std::map<std::string, View> tables;
  int64_t table_bytes = 0;  // cuDNN's own workspace follows these.

 private:
  void add_table(const std::string& name, DType dtype, const Shape& shape);
  void add_own_tables();
  void add_cudnn_tables(const Call& call);
};

}  // namespace shardwright::internal
