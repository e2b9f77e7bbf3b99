#include "core/passes/batch/value_numbering.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "core/graph/marks.h"
#include "core/passes/batch/sample_views.h"

namespace shardwright::internal {

std::vector<int> first_equals(const Ir& ir) {
  std::vector<int> firsts(ir.values.size());
  std::map<std::tuple<const Op*, std::vector<int>, Attrs, Shape, int>, int> known;
  for (const Node& node : ir.nodes) {
    std::vector<int> operands;
    for (const int input : node.inputs) operands.push_back(firsts[input]);
    int first = node.outputs[0];
    // A NaN has no place in the order of a map's keys.
    const bool has_nan = std::ranges::any_of(node.attrs, [](const auto& entry) {
      const double* number = std::get_if<double>(&entry.second);
      return number != nullptr && std::isnan(*number);
    });
    if (!node.op->is(kRandom) && node.op->assigned.empty() && !has_strategy(node) && !has_nan) {
      const auto key = std::tuple(node.op, operands, node.attrs, ir.type(first).shape,
                                  node.marks ? node.marks->stage : -1);
      first = known.try_emplace(key, first).first->second;
    }
    for (const int output : node.outputs) firsts[output] = first + output - node.outputs[0];
  }
  return firsts;
}

}  // namespace shardwright::internal
