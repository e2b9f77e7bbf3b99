// Training data that workers read themselves.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace shardwright::data {

// Prepared data, token files or text, for a graph with the inputs "tokens" and "targets". To keep
// prepared documents apart it also needs "positions", as a packed language model has.
struct Tokens {
  std::vector<std::filesystem::path> paths;
  uint64_t seed = 0;
  // What to do with a conversation that exceeds the sequence length: "drop" or "truncate". By
  // default it is dropped, and the data is refused if most are.
  std::string too_long = {};
  // The token type of .bin files with no header or index, as in "uint32". By default it is
  // "uint16", and a file that leaves this in doubt is refused.
  std::string dtype = {};
};

// A .npy file for each input. Row i of every file is one sample, and is a slice of its input along
// the batch dimension. The file of an input with no batch dimension is that input, whole.
struct ArrayFiles {
  std::map<std::string, std::filesystem::path> files;
  uint64_t seed = 0;
  bool shuffle = true;
};

// A step's samples depend only on the seed and the step's number. Data repeats by epoch.
using Dataset = std::variant<Tokens, ArrayFiles>;

}  // namespace shardwright::data
