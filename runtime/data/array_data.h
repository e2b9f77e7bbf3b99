// Training data: a .npy file for each input, and the batch of each step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/npy.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

// The integers that an input's type, or an op that reads it as ids, allows.
struct IntegerLimit {
  std::string reader;  // Who reads the integers, as the start of an error message.
  int64_t lowest = 0;
  uint64_t highest = 0;
  std::optional<int64_t> ignored;  // One more allowed value, outside the range.
};

struct ArrayInput {
  std::string name;
  std::filesystem::path path;
  Shape shape;                   // The shape of the graph's input.
  int64_t batch_dim = -1;        // It is -1 if the input has none.
  std::optional<DataFile> file;  // What was found at `path`, once it has been checked.
  std::vector<IntegerLimit> limits;
};

struct ArrayOptions {
  std::vector<ArrayInput> inputs;
  uint64_t seed = 0;
  bool shuffle = true;
};

// The file of one input.
class InputFile {
 public:
  // A file that is malformed, or whose shape does not suit the input, is a ValueError.
  explicit InputFile(ArrayInput input);

  const NpyFile& file() const { return file_; }
  bool has_samples() const { return input_.batch_dim >= 0; }
  int64_t samples() const { return file_.type().shape[0]; }
  int64_t batch() const { return input_.shape[input_.batch_dim]; }

  // Returns the file's row for a place in the batch of step `step`, counted from 1.
  int64_t row_of(int64_t step, int64_t place, uint64_t seed, bool shuffle) const;
  // Reads a box of the input for that step, in the file's type. An integer outside the input's
  // limits is a ValueError that names its place, and so is a file that has changed.
  Array read(int64_t step, const Box& box, uint64_t seed, bool shuffle) const;

 private:
  // `rows` has the file's row for each of the box's samples.
  void check_limits(const Array& values, const Box& box, const std::vector<int64_t>& rows) const;

  ArrayInput input_;
  NpyFile file_;
};

// A run takes the rows one after another, epoch after epoch, so a batch may span two epochs.
class ArrayData {
 public:
  explicit ArrayData(const ArrayOptions& options);

  // Returns the reader of a step's feeds. This object must outlive it.
  Reader reader(int64_t step) const;
  // Names the files and rows of a step's first samples, for an error message.
  std::string describe_samples(int64_t step) const;

 private:
  std::map<std::string, InputFile> files_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace shardwright::internal
