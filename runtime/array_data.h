// Training data: a .npy file for each input, and the batch of each step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/executor.h"
#include "runtime/npy.h"

namespace shardwright::internal {

struct ArrayInput {
  std::string name;
  std::filesystem::path path;
  Shape shape;             // The input's.
  int64_t batch_dim = -1;  // If it has one.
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

  // A box of the input, in the file's type, in step `step`, counted from 1.
  Array read(int64_t step, const Box& box, uint64_t seed, bool shuffle) const;

 private:
  ArrayInput input_;
  NpyFile file_;
};

// A run takes the rows one after another, epoch after epoch, so a batch may span two epochs.
class ArrayData {
 public:
  explicit ArrayData(const ArrayOptions& options);

  // This object outlives the reader.
  Reader reader(int64_t step) const;

 private:
  std::map<std::string, InputFile> files_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace shardwright::internal
