// Writing by ids, and bags of embeddings.
#pragma once

#include <string>

#include "core/graph/primitive.h"

namespace shardwright::ops {

// Both take (x, index, source). `reduce` is "none", "sum", "mean", "max" or "min".
struct Scatter : Primitive {
  explicit Scatter(int64_t axis, const std::string& reduce = "none", bool include_self = true)
      : Primitive("Scatter", {{"axis", axis}, {"reduce", reduce}, {"include_self", include_self}}) {
  }
};

struct ScatterSlices : Primitive {
  explicit ScatterSlices(int64_t axis, const std::string& reduce = "none", bool include_self = true)
      : Primitive("ScatterSlices",
                  {{"axis", axis}, {"reduce", reduce}, {"include_self", include_self}}) {}
};

// (table, ids[..., bag]), and perhaps a weight for each id. `mode` is "mean", "sum" or "max".
struct EmbeddingBag : Primitive {
  explicit EmbeddingBag(const std::string& mode = "mean")
      : Primitive("EmbeddingBag", {{"mode", mode}}) {}
};

// (table, ids[n], offsets[bags]), and perhaps the weights.
struct RaggedEmbeddingBag : Primitive {
  explicit RaggedEmbeddingBag(const std::string& mode = "mean", bool include_last_offset = false)
      : Primitive("RaggedEmbeddingBag",
                  {{"mode", mode}, {"include_last_offset", include_last_offset}}) {}
};

}  // namespace shardwright::ops
