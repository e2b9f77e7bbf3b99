// Subscripts as strides, and strides as other shapes.
#pragma once

#include <optional>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal::fuse {

// `constant` plus, for each index, the index times its factor.
struct Affine {
  int64_t constant = 0;
  Shape factors;

  // Nothing in it is negative, so it can become an offset and strides.
  bool rises() const;
};

// For each term, its value as an affine function of the indices, where it is one.
std::vector<std::optional<Affine>> affine_forms(const Compute& body);

// A generated call's loads and stores as views over its indices: the shape is the body's extents,
// and an index that an access ignores has stride 0. There is none for a looked-up subscript.
class Accesses {
 public:
  explicit Accesses(const Call& call) : call_(call), forms_(affine_forms(call.body)) {}

  std::optional<View> load(const Term& term) const;
  std::optional<View> store(int output) const;

 private:
  std::optional<View> spread(const View& view, const TermList& subscripts) const;

  const Call& call_;
  std::vector<std::optional<Affine>> forms_;
};

// The index that a subscript is, or -1 if it is anything else.
int plain_index(const Compute& body, int subscript);

// The bits of the indices that are among `subscripts` as they are.
uint64_t plain_indices(const Compute& body, const TermList& subscripts);

// The numbers of the bits that are set.
std::vector<int> set_bits(uint64_t bits);

// The term under any casts.
const Term& uncast(const Compute& body, int term);

// The dimensions `dims` of a view, in that order.
View pick(const View& view, const std::vector<int>& dims);

// `dims` from the outermost in memory to the innermost; repeated ones, of stride 0, come first.
std::vector<int> by_stride(const View& view, std::vector<int> dims);

// The same elements in the same order, in as few dimensions as can be.
View coalesced(const View& view);

// The same elements in the same order in another shape, if strides can say so.
std::optional<View> reshaped(const View& view, const Shape& shape);

// Row-major with no gaps, from any offset.
bool is_contiguous(const View& view);

}  // namespace shardwright::internal::fuse
