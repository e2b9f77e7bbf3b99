// An ONNX file as plain values. Only file.cc sees its protobuf messages.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "core/base/array.h"

namespace shardwright::internal::onnx {

struct Subgraph;

// A tensor of the file, or why there is no array for it.
struct Stored {
  std::shared_ptr<const Array> array;
  std::string problem;
};

// In a function: the caller's attribute of this name.
struct Reference {
  std::string name;
};

// The first is of a kind that no supported operator takes.
using Attribute =
    std::variant<std::monostate, int64_t, double, std::string, Shape, std::vector<double>,
                 std::vector<std::string>, Stored, std::shared_ptr<const Subgraph>, Reference>;
using Attributes = std::map<std::string, Attribute>;

struct Operation {
  std::string op;  // With its domain and a dot before it, unless that is the default one.
  std::string name;
  std::vector<std::string> inputs;  // An empty name is one that is left out.
  std::vector<std::string> outputs;
  Attributes attributes;
  std::string aten_call;    // The text of the call that it came from, if PyTorch recorded that.
  std::string stack_trace;  // The stack trace of that call.
  int module_depth = 0;     // How many modules that call was in.
  bool is_from_pytorch = false;
  // Where gradients stop: at its results, at some of its inputs, or at one row of a Gather's table.
  bool is_detached = false;
  std::set<size_t> detached_inputs;
  std::optional<int64_t> padding_row;
};

struct Declared {
  struct Dimension {
    int64_t size = -1;  // -1 for a dynamic size.
    std::string name;
  };

  std::string name;
  DType dtype = DType::kFloat32;
  std::optional<std::vector<Dimension>> shape;
  std::string problem;
};

struct Subgraph {
  std::vector<Declared> inputs;
  std::vector<std::string> outputs;
  std::vector<std::pair<std::string, Stored>> initializers;
  std::vector<Operation> operations;
};

struct Function {
  Subgraph body;
  Attributes defaults;
  int64_t opset = 0;
};

using Metadata = std::map<std::string, std::string>;

// The initialiser of which another is a second copy.
struct Tie {
  std::string source;
  bool is_transposed = false;
};

struct File {
  Subgraph graph;
  int64_t opset = 0;
  std::map<std::string, Function> functions;
  // The file's message without the data of `graph.initializers`.
  std::string skeleton;
  bool has_external_data = false;
  bool is_from_pytorch = false;
  Metadata metadata;  // Of the graph.
  std::map<std::string, Metadata> value_metadata;
  // Initialisers that take their values from others, when they are read and when they are written.
  std::map<std::string, Tie> ties;
  std::set<size_t> detached_outputs;  // The places of the graph's outputs that pass no gradient.
};

// One input of one node of the outermost graph.
struct Read {
  size_t operation = 0;
  size_t slot = 0;
};

// A new initialiser with the value of `source`. The `reads` are of it from then on. With none, it
// replaces the Identity node that gives a value of its name.
struct Copy {
  std::string name;
  std::string source;
  std::vector<Read> reads = {};
};

// The element type of that number in ONNX, or a ValueError.
DType dtype_numbered(int64_t number);

File read_file(const std::filesystem::path& path);
void add_copies(File& file, const std::vector<Copy>& copies);
// `values` take the place of initialisers. If the file had external data, or is too large without,
// that goes beside it.
void write_file(const File& file, const std::filesystem::path& path, const Arrays& values);

}  // namespace shardwright::internal::onnx
