// A user's dataset, matched with a plan's inputs.
#pragma once

#include <functional>
#include <variant>

#include "parallel/plan/batch_sizes.h"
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
  DataSource source;  // Its paths are absolute.
  int64_t batch = 0;  // Samples in a step.
  // The hash of the contents, or 0 for large data. An array of floats adds only its type and shape.
  uint64_t hash = 0;
  int64_t samples_per_epoch = 0;  // 0 if no input has a batch dimension.
  uint64_t float_hash = 0;        // The hash of small data's arrays of floats, or 0.
  bool is_small = false;          // Whether it was checked and hashed whole.
  std::string omissions = {};     // Tells the user what is not trained on, if anything.
};

// Throws a ValueError or a TypeError unless these files can feed the plan. Data under 100 MiB is
// checked whole. Of larger data only the headers and some samples are read, and readers check the
// rest as they come to it. `poll` is called often meanwhile.
CheckedData check_dataset(const Planned& planned, const data::Dataset& dataset,
                          const std::function<void()>& poll = {});

// Runs those of `check_dataset`'s checks of token files that need no plan.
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

// Reads all the data, whatever its size, for a `CheckedData::hash` and its `float_hash`.
std::pair<uint64_t, uint64_t> hash_values(const DataSource& source,
                                          const std::function<void()>& poll = {});

// A function that gives the reader of a step, and must outlive its readers. A reader throws a
// ValueError that names the file if that has changed since `check_dataset`, or holds what the plan
// cannot take.
using StepReaders = std::function<Reader(int64_t step)>;
StepReaders open_data(const DataSource& source);

// Reads the unsharded feeds of one step.
Arrays read_feeds(const Planned& planned, const DataSource& source, int64_t step);

}  // namespace shardwright::internal
