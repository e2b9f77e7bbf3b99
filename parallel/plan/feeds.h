// What a plan asks of the arrays that it is given, and the types of those that it gives.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "core/graph/ir.h"

namespace shardwright::internal {

struct Planned;

// An input or a constant whose elements go, through views alone, to a table or a loss as ids.
struct IdRange {
  std::string input;
  std::string reader;  // The node that reads it, as an error's first words name it.
  int64_t lowest = 0;
  int64_t count = 0;
  std::optional<int64_t> ignored;
};

std::vector<IdRange> find_id_ranges(const Planned& planned);

// `train.py:12: Input "x"`
std::string describe_source(const Ir& graph, std::string_view name);

// Throws a ValueError, which lists the inputs, unless the graph has one of that name.
void check_input_name(const Ir& graph, const std::string& name);
bool is_input(const Ir& graph, std::string_view name);

// Throws a TypeError for floats where the source is not a float, and a ValueError for an integer
// that its type cannot hold. `values` are the elements from `first` on of `what`, as in "its feed".
void check_elements(const Ir& graph, const std::string& name, const Array& values,
                    std::string_view what, int64_t first = 0);
// Throws a ValueError if an element is an id that names no row or class.
void check_ids(const Planned& planned, const std::string& name, const Array& values,
               std::string_view what, int64_t first = 0);

// Throws a ValueError or a TypeError unless each input that the plan needs has a feed that passes
// those checks and has its shape.
void check_needed_feeds(const Planned& planned, const Arrays& feeds);
// As `check_needed_feeds`, and every feed must be for an input of the plan's graph.
void check_feeds(const Planned& planned, const Arrays& feeds);

// An output in the type that its tensor has in the graph, unless the plan is for float64.
Array as_declared(const Planned& planned, size_t output, Array value);

}  // namespace shardwright::internal
