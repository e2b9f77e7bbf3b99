// A user's dataset, matched with a plan's inputs.
#pragma once

#include <functional>
#include <variant>

#include "runtime/array_data.h"
#include "runtime/data.h"
#include "runtime/dataset.h"

namespace shardwright::internal {

struct Ir;
struct Planned;

// All that a worker needs to read its feeds.
using DataSource = std::variant<DataOptions, ArrayOptions>;

struct CheckedData {
  DataSource source;  // With absolute paths.
  int64_t batch = 0;  // Samples in a step.
  uint64_t hash = 0;  // Of the contents, but for an array of floats only of its type and shape.
};

// Throws a ValueError or a TypeError unless every step can be fed from these files. That takes
// reading every integer, and `poll` is called often meanwhile.
CheckedData check_dataset(const Planned& planned, const data::Dataset& dataset,
                          const std::function<void()>& poll = {});

// Of an input; -1 if it has none.
int64_t batch_dim_of(const Ir& graph, const std::string& name);
// The samples in a step of the graph, and the tokens in each. Each is 1 where it has none.
std::pair<int64_t, int64_t> batch_and_seq(const Ir& graph);

// A hash of the arrays of floats, which it reads whole. 0 if there are none.
uint64_t hash_floats(const DataSource& source);

// Gives the reader of a step. It keeps the files open, and outlives its readers.
using StepReaders = std::function<Reader(int64_t step)>;
StepReaders open_data(const DataSource& source);

// The whole feeds of one step.
Arrays read_feeds(const Planned& planned, const DataSource& source, int64_t step);

}  // namespace shardwright::internal
