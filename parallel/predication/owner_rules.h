// How the owners of a node's results follow from those of its inputs. See
// parallel/predication/predication.h.
#pragma once

#include <optional>
#include <vector>

#include "parallel/predication/row_owners.h"

namespace shardwright::internal {

// A look-up along the batch, whose ids say which micro-batch owns each row that it returns.
struct OwnedLookup {
  int ids = 0;  // The first of the graph's values that equal them.
  // The owners of the table's rows, as `Owners::rows` and `Owners::lookup` have them.
  std::vector<int> rows;
  int earlier = -1;

  bool operator==(const OwnedLookup&) const = default;
};

struct OwnedResults {
  // For each output. There are none if the node reduces over rows of several owners.
  std::vector<Owners> outputs;
  IndexOwners reduced = {};  // Those rows.
};

class OwnerRules {
 public:
  explicit OwnerRules(const Ir& ir) : ir_(ir) {}

  // It gives nothing if an element of a result needs elements of several micro-batches, other than
  // as the terms of a reduction.
  std::optional<OwnedResults> follow(const Node& node, const Rule& rule,
                                     std::vector<Owners> inputs);

  const OwnedLookup& lookup(int number) const { return lookups_[number]; }

 private:
  std::optional<OwnedResults> follow_exactly(const Node& node, const Rule& rule,
                                             const std::vector<Owners>& inputs);
  std::optional<Owners> follow_move(const Node& node, const std::vector<Owners>& inputs) const;
  std::optional<Owners> follow_gather(const Node& node, const Owners& table);
  std::optional<Owners> follow_scatter(const Node& node, const Owners& rows);
  int first_equal(int value);

  const Ir& ir_;
  std::vector<int> first_equals_;  // Found when a look-up first needs them.
  std::vector<OwnedLookup> lookups_;
};

}  // namespace shardwright::internal
