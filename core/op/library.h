// Libraries of nodes, and the ways to run each. docs/extending.md is their manual.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/array_view.h"
#include "core/op/user_op.h"

namespace shardwright {

// What the environments of one rank have set up, by their names.
class Handles {
 public:
  template <typename T>
  T& get(const std::string& environment) const {
    return *static_cast<T*>(find(environment));
  }

  std::map<std::string, std::shared_ptr<void>> by_name;

 private:
  void* find(const std::string& environment) const;
};

// What expansions need around them, such as a vendor's handle.
struct Environment {
  std::string name;
  std::vector<std::string> needs = {};  // Other environments, which are set up first.
  // Why it cannot be had on this host, or nothing.
  std::function<std::string()> check = nullptr;
  // Runs once on each rank that needs it. Its result's deleter is the tear-down.
  std::function<std::shared_ptr<void>(const Handles&)> set_up = nullptr;
};

// A node as the planner sees it, before it is sharded.
struct Site {
  struct Input {
    DType dtype = DType::kFloat32;
    Shape shape;
  };

  DeviceKind device = DeviceKind::kCpu;
  std::vector<Input> inputs;
  Attrs settings;
};

// One rank's share of a node. The operands are dense, and no output is empty.
struct NativeCall {
  std::vector<ArrayView> inputs;
  std::vector<ArrayView> outputs;
  Attrs settings;
  const Handles* handles = nullptr;
  void* stream = nullptr;  // On a GPU, the cudaStream_t on which to queue the work.
};

// One way to run a node. It has a `body` or a `run`.
struct Expansion {
  std::string name;
  std::vector<std::string> environments = {};
  // The only kind that it is for. With a `run` and no kind, that is the CPU.
  std::optional<DeviceKind> device = std::nullopt;
  // Why it does not apply, or nothing.
  std::function<std::string(const Site&)> check_op = nullptr;
  OpBody body = nullptr;
  // Native code, which workers have from a plug-in. What it throws fails the step.
  std::function<void(const NativeCall&)> run = nullptr;
};

// As for `register_op`, `body` gives the node's types, sharding rule and gradient. It is also the
// expansion "pure", which comes after the others.
struct LibraryNode {
  std::string name;
  OpBody body = nullptr;
  OpBody grad = nullptr;
  std::vector<Expansion> expansions = {};  // The best first.
};

struct Library {
  std::string name;
  std::vector<std::string> needs = {};  // Libraries whose nodes or environments it uses.
  std::vector<Environment> environments = {};
  std::vector<LibraryNode> nodes = {};
  std::string default_expansion = {};  // For those of its nodes that have one of this name.
};

// It takes the place of an earlier one of its name. A built-in name, a name used twice within it,
// or a library or environment that it needs and that is not registered, is a ValueError.
void register_library(Library library);

// The built-in ones first. Their nodes are ops, and have no bodies here.
std::vector<Library> libraries();

// A new primitive of a registered node, and its body, for the bodies of other nodes.
Primitive library_node(const std::string& library, const std::string& node, Attrs settings = {});
OpBody library_body(const std::string& library, const std::string& node);

// Loads a shared library and calls its `shardwright_plugin`, once. Workers that are started later
// load it too, from the same path.
void load_plugin(const std::filesystem::path& path);

}  // namespace shardwright

// A plug-in defines this, and registers its libraries in it.
extern "C" void shardwright_plugin();
