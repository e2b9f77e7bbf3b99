#include "parallel/search/units.h"

#include <algorithm>
#include <numeric>

#include "core/op/op.h"
#include "parallel/pipeline/stages.h"

namespace shardwright::internal {
namespace {

// For each value, the last node with a part that reads it, or -1.
std::vector<int> last_readers(const SearchGraph& search_graph) {
  std::vector<int> last(search_graph.ir->values.size(), -1);
  for (int n = 0; n < std::ssize(search_graph.ir->nodes); ++n) {
    if (search_graph.part_of[n] < 0) continue;
    for (int input : search_graph.ir->nodes[n].inputs) last[input] = n;
  }
  return last;
}

struct UnitBoundary {
  int node = 0;       // The first node after it.
  int64_t bytes = 0;  // Of the values that cross it.
};

// Between each two heavy nodes, the last place that the fewest bytes cross.
std::vector<UnitBoundary> narrow_places(const SearchGraph& search_graph) {
  const Ir& ir = *search_graph.ir;
  const std::vector<int> last = last_readers(search_graph);
  std::vector<int64_t> ending(ir.nodes.size());
  std::vector<UnitBoundary> found;
  std::optional<UnitBoundary> best;
  int64_t crossing = 0;
  bool begun = false;
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    if (!search_graph.staged[n]) continue;
    if (begun && (!best || crossing <= best->bytes)) best = {n, crossing};
    if (search_graph.parts[search_graph.part_of[n]].is_heavy()) {
      if (best) found.push_back(*best);
      best.reset();
      begun = true;
    }
    crossing -= ending[n];
    for (int output : ir.nodes[n].outputs) {
      if (last[output] < 0) continue;
      crossing += ir.type(output).bytes();
      ending[last[output]] += ir.type(output).bytes();
    }
  }
  return found;
}

// Of the places in a repeated block, it leaves only the narrowest in each copy.
std::vector<UnitBoundary> between_blocks(const SearchGraph& search_graph,
                                         std::vector<UnitBoundary> places,
                                         const std::vector<Repeat>& repeats) {
  for (const Repeat& repeat : repeats) {
    const auto is_inside = [&](const UnitBoundary& place) {
      return place.node >= repeat.range.begin && place.node < repeat.range.end;
    };
    // What crosses may grow a little from copy to copy.
    constexpr double kClearly = 0.9;
    std::optional<UnitBoundary> best;
    for (const UnitBoundary& place : places) {
      if (is_inside(place) &&
          (!best || static_cast<double>(place.bytes) < kClearly * static_cast<double>(best->bytes)))
        best = place;
    }
    std::erase_if(places, [&](const UnitBoundary& place) {
      return is_inside(place) &&
             search_graph.part_of[place.node] != search_graph.part_of[best->node];
    });
  }
  return places;
}

std::vector<int> units_of_nodes(const SearchGraph& search_graph,
                                const std::vector<UnitBoundary>& places) {
  std::vector<int> units(search_graph.ir->nodes.size());
  for (const UnitBoundary& place : places) units[place.node] = 1;
  std::partial_sum(units.begin(), units.end(), units.begin());
  return units;
}

// For each node, whether it is flagged for recomputation and the backward pass needs its result.
std::vector<bool> needed_again(const SearchGraph& search_graph, const std::vector<bool>& flagged) {
  const Ir& ir = *search_graph.ir;
  std::vector<bool> needed(ir.nodes.size());
  for (size_t n = ir.nodes.size(); n-- > 0;) {
    if (search_graph.part_of[n] < 0) continue;
    const OpProfile& profile = *search_graph.parts[search_graph.part_of[n]].profile_op;
    needed[n] = flagged[n] && (needed[n] || profile.saved_bytes > 0 ||
                               std::ranges::count(profile.saves_output, true) > 0);
    for (size_t slot = 0; slot < ir.nodes[n].inputs.size(); ++slot) {
      if (needed[n] || profile.saves_input[slot])
        needed[ir.values[ir.nodes[n].inputs[slot]].node] = true;
    }
  }
  return needed;
}

Division division_of(const SearchGraph& search_graph, std::vector<int> unit_of) {
  const Ir& ir = *search_graph.ir;
  Division division{.unit_of = std::move(unit_of)};
  std::vector<Unit> units(*std::ranges::max_element(division.unit_of) + 1);
  const std::vector<bool> flagged = flags_of_full_recompute(search_graph, division);
  const std::vector<bool> again = needed_again(search_graph, flagged);
  const std::vector<int> last = last_readers(search_graph);
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    const int part = search_graph.part_of[n];
    if (part < 0) continue;
    Unit& unit = units[division.unit_of[n]];
    unit.recomputable |= flagged[n];
    if (again[n]) unit.parts_again.push_back(static_cast<int>(unit.parts.size()));
    unit.parts.push_back(part);
    for (int edge : search_graph.edges_into[n]) {
      if (again[ir.values[ir.nodes[n].inputs[search_graph.edges[edge].slot]].node] || again[n])
        unit.edges_again.push_back(static_cast<int>(unit.edges.size()));
      unit.edges.push_back(edge);
    }
    for (size_t k = 0; k < search_graph.parts[part].outputs.size() && search_graph.staged[n]; ++k) {
      const int reader = last[ir.nodes[n].outputs[k]];
      if (reader >= 0 && division.unit_of[reader] > division.unit_of[n])
        units[division.unit_of[reader]].entering.emplace_back(part, k);
    }
  }
  std::map<Unit, int> kinds;
  for (const Unit& unit : units) {
    const auto [entry, is_new] = kinds.try_emplace(unit, kinds.size());
    if (is_new) division.kinds.push_back(unit);
    division.units.push_back(entry->second);
  }
  return division;
}

}  // namespace

// The last unit's backward pass follows its forward pass at once, so it would gain nothing.
std::vector<bool> flags_of_full_recompute(const SearchGraph& search_graph,
                                          const Division& division) {
  const Ir& ir = *search_graph.ir;
  const int last = *std::ranges::max_element(division.unit_of);
  std::vector<bool> flagged(ir.nodes.size());
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    flagged[n] = search_graph.staged[n] && division.unit_of[n] < last &&
                 !node.origin.no_recompute && node.op->assigned.empty();
    for (int input : node.inputs) {
      const int producer = ir.values[input].node;
      if (division.unit_of[producer] != division.unit_of[n]) flagged[producer] = false;
    }
  }
  return flagged;
}

void divide(SearchGraph& search_graph, const std::vector<Repeat>& repeats) {
  const std::vector<UnitBoundary> places = narrow_places(search_graph);
  std::vector<int> coarse =
      units_of_nodes(search_graph, between_blocks(search_graph, places, repeats));
  if (search_graph.marked_stages == 0) {
    search_graph.fine = division_of(search_graph, units_of_nodes(search_graph, places));
    search_graph.coarse = division_of(search_graph, std::move(coarse));
    return;
  }
  // A unit then lies within one of the marked stages, and they come in order.
  const std::vector<int> stages = first_stages(*search_graph.ir);
  std::map<std::pair<int, int>, int> numbers;
  for (size_t n = 0; n < stages.size(); ++n)
    numbers[{stages[n], search_graph.part_of[n] < 0 ? 0 : coarse[n]}];
  int count = 0;
  for (auto& [key, number] : numbers) {
    if (std::ssize(search_graph.marked_starts) <= key.first)
      search_graph.marked_starts.resize(key.first + 1, count);
    number = count++;
  }
  for (size_t n = 0; n < stages.size(); ++n)
    coarse[n] = numbers[{stages[n], search_graph.part_of[n] < 0 ? 0 : coarse[n]}];
  search_graph.coarse = division_of(search_graph, std::move(coarse));
}

}  // namespace shardwright::internal
