// Makes one generated call out of others. Splitting, merging and reordering indices, inlining and
// fusion are all this one substitution.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal::fuse {

// A term that ranges from 0 up to `extent`, times `stride`.
struct AddressAxis {
  int term = 0;
  int64_t extent = 0;
  int64_t stride = 0;
};

// `offset` plus the axes: the place of an element, or the value of an index.
struct Address {
  int64_t offset = 0;
  std::vector<AddressAxis> axes;
};

// The calls that it makes are in a normal form: equal terms are one, unused ones are gone, nothing
// is empty, and each subscript is an index, in order, or else is no rising affine function.
class CallBuilder {
 public:
  // Gives the term that stands for a load from `view`'s buffer, or nothing to keep the load.
  using Supplier = std::function<std::optional<int>(const View& view, const Address& address)>;

  struct Imported {
    std::vector<int> terms;        // For each of the source's.
    std::vector<Address> targets;  // For each of its stores.
  };

  // Term i is index i.
  explicit CallBuilder(Shape extents);

  // This call's own indices; one of extent 1 or 0 is just 0.
  std::vector<Address> indices() const;
  // The indices of a coarser nest in the same order: each spans the next few of this call's.
  std::vector<Address> spanning(const Shape& extents) const;

  int add(const Term& term);
  int integer(int64_t value);
  int arithmetic(Code code, int a, int b);

  // Adds the terms of `source`, with `indices` in place of its own.
  Imported import(const Call& source, const std::vector<Address>& indices,
                  const Supplier& supplier = {});
  void store(const View& view, const Address& address, int value);
  // Does what `import` does, and also adds all of the source's stores.
  void append(const Call& source, const std::vector<Address>& indices,
              const Supplier& supplier = {});

  Call finish(std::string name) const;

 private:
  int value_of(const Address& address);
  int load(const View& view, const Address& address);
  int zero(DType type);
  int cast(const Term& term);
  int reduction(Term term, const Shape& extents, const std::vector<Address>& indices);

  Call call_;
};

}  // namespace shardwright::internal::fuse
