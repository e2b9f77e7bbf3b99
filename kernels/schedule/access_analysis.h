// What the templates need to know about a body.
#pragma once

#include <optional>
#include <vector>

#include "kernels/schedule/flat_body.h"

namespace shardwright::internal::codegen {

class AccessAnalysis {
 public:
  // The body is in normal form, and outlives the analysis.
  explicit AccessAnalysis(const FlatBody& body);

  const FlatBody& body() const { return body_; }
  Bits free(int term) const { return free_[term]; }
  // The indices that a store ranges over, and those that a reduction folds.
  Bits stored(int store) const;
  Bits folded(int term) const { return static_cast<Bits>(body_.terms[term].integer); }
  const std::vector<int>& reductions() const { return reductions_; }
  // Every index in use.
  Bits domain() const { return domain_; }

  // These indices in the order of the largest operand's memory, slowest first.
  std::vector<int> ordered(Bits indices) const;
  // The indices in that memory order, grouped into runs that every offset steps through as if they
  // were one index.
  std::vector<std::vector<int>> runs(Bits indices) const;
  // The bytes in the smallest element of which `index` steps to the very next; else nothing.
  std::optional<int64_t> narrowest_element(int index) const;

  // Whether every access that steps along `run` element by element starts each pass over it on a
  // multiple of kWidestAccess bytes, as it does if rows are padded.
  bool starts_aligned(const std::vector<int>& run) const;

  // The places at which comparisons with constants change along `index`, in ascending order.
  std::vector<int64_t> breakpoints(int index) const;
  // The largest distance, in elements, that one step of `index` moves a store.
  int64_t store_stride(int index) const;

 private:
  struct Access {
    int offset = 0;
    DType dtype = DType::kFloat32;
  };

  void find_strides();
  void find_order();
  bool are_adjacent(int outer, int inner) const;

  const FlatBody& body_;
  std::vector<Bits> free_;
  std::vector<int> reductions_;
  Bits domain_ = 0;
  std::vector<Access> accesses_;  // Stores first.
  std::vector<Shape> strides_;    // For each term, the factor of each index in its linear part.
  std::vector<int> whole_sums_;   // The terms that are used other than as part of a larger sum.
  std::vector<int> order_;
};

}  // namespace shardwright::internal::codegen
