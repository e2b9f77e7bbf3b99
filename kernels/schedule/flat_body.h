// A generated call in the form that schedules work on.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal::codegen {

// A set of indices, or of loops, as bits.
using Bits = uint64_t;

constexpr Bits bit(int number) { return Bits{1} << number; }
constexpr bool has(Bits set, int number) { return (set & bit(number)) != 0; }
constexpr bool within(Bits part, Bits whole) { return (part & ~whole) == 0; }
std::vector<int> members(Bits set);

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Space : uint8_t { kInput, kOutput, kWorkspace, kShared, kPrivate };

// An array that a kernel reads or writes.
struct Memory {
  Space space = Space::kPrivate;
  DType dtype = DType::kFloat32;
  int64_t size = 1;       // In elements.
  int64_t place = 0;      // The number of the input or output, or the byte offset in the workspace.
  int64_t alignment = 1;  // Of the first element, in bytes, up to kWidestAccess.
};

constexpr int64_t kWidestAccess = 16;

// A Compute whose loads and stores have one subscript each: an offset into a memory. A load's
// `integer` is its memory's number, and store k writes memory `targets[k]`.
struct FlatBody : Compute {
  std::vector<int> targets;

  // Appends a term as it is.
  int append(Term term);
  // Appends sum + term * factor.
  int append_scaled(int sum, int term, int64_t factor);
  // Appends the row-major offset of the indices in `order`.
  int append_offset(const std::vector<int>& order);
  void add_store(int target, Store store);
  // How many values these indices take together.
  int64_t count(Bits indices) const;
};

// The call's inputs and then its outputs, which is how `flatten` numbers them.
std::vector<Memory> memories_of(const Call& call);

// The call's body, simplified. No index that is still in use has an extent below 2.
FlatBody flatten(const Call& call);

// The same body in normal form, with no unused terms.
FlatBody simplify(const FlatBody& body);

// A body made by `make`, and then simplified. It is given each term's old number and the term with
// its arguments renumbered; it appends what stands for the term, and returns that one's number.
FlatBody transform(const FlatBody& body, const std::function<int(FlatBody&, int, Term)>& make);

// The part of a body where `index` is in `range`. No reduction may fold that index.
FlatBody restrict_index(FlatBody body, int index, Range range);

// The part of a body that makes these stores.
FlatBody select_stores(const FlatBody& body, const std::vector<int>& stores);

}  // namespace shardwright::internal::codegen
