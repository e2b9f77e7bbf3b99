// A user's dataset, matched with a plan's inputs.
#pragma once

#include <functional>
#include <variant>

#include "runtime/data/array_data.h"
#include "runtime/data/data.h"
#include "runtime/data/dataset.h"

namespace shardwright::internal {

struct Ir;
struct Planned;
struct RunState;

// All that a worker needs to read its feeds.
using DataSource = std::variant<DataOptions, ArrayOptions>;

struct CheckedData {
  DataSource source;  // With absolute paths.
  int64_t batch = 0;  // Samples in a step.
  // Of the contents, but for an array of floats only of its type and shape. 0 for large data.
  uint64_t hash = 0;
  int64_t samples_per_epoch = 0;  // 0 if no input has a batch dimension.
  uint64_t float_hash = 0;        // Of the arrays of floats in small data. 0 if there are none.
  bool is_small = false;          // Whether it was checked and hashed whole.
  std::string omissions = {};     // What is not trained on, for the user. Empty if all is.
};

// Throws a ValueError or a TypeError unless these files can feed the plan. Data under 100 MiB is
// checked whole. Of larger data only the headers and some samples are read, and readers check the
// rest as they come to it. `poll` is called often meanwhile.
CheckedData check_dataset(const Planned& planned, const data::Dataset& dataset,
                          const std::function<void()>& poll = {});

// The part of that for token files which needs no plan.
CheckedData check_tokens(DataOptions options, const std::function<void()>& poll = {});

// Notes in `state` what tells this data, and its order, from any other.
void record_data(const CheckedData& data, RunState& state);

struct DataDifference {
  enum class Kind {
    kNone,
    kChanged,  // The same files, with other contents.
    kOther,    // Other files, or another batch or order.
  };
  Kind kind = Kind::kNone;
  std::string why;  // It names the files.
};

// How `data` differs from what `stored` was trained on; kNone if that is not recorded. For a state
// of format version 1, this reads all the data.
DataDifference compare_data(const RunState& stored, const CheckedData& data,
                            const std::function<void()>& poll = {});

// Where a user finds the samples of a step, as in `rows 3, 17 of "x.npy"`.
std::string describe_samples(const DataSource& source, int64_t step);

// Of an input; -1 if it has none.
int64_t batch_dim_of(const Ir& graph, const std::string& name);
// The samples in a step of the graph, and the tokens in each. Each is 1 where it has none.
std::pair<int64_t, int64_t> batch_and_seq(const Ir& graph);

// Reads all the data, whatever its size, for a `CheckedData::hash` and its `float_hash`.
std::pair<uint64_t, uint64_t> hash_values(const DataSource& source,
                                          const std::function<void()>& poll = {});

// Gives the reader of a step. It outlives its readers. A reader throws a ValueError that names
// the file if that has changed since `check_dataset`, or holds what the plan cannot take.
using StepReaders = std::function<Reader(int64_t step)>;
StepReaders open_data(const DataSource& source);

// The whole feeds of one step.
Arrays read_feeds(const Planned& planned, const DataSource& source, int64_t step);

}  // namespace shardwright::internal
