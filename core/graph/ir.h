// The graph as passes see it: a list of nodes in topological order, and the values that they give.
// Nodes and values are named by their indices, which change whenever a pass rebuilds the graph.
//
// One type serves from the user's graph to a rank's task, so some fields are filled in on the way:
//
//   After                Valid fields
//   apply                A node's op, attrs, inputs, outputs and body, and its origin's name, op,
//                        user_op, location and key. In a user's graph, `layer` and Ir::layers.
//   snapshot             The origin's recompute, no_recompute, segment and io_names. The node's
//                        `stand_in`, which `simplify` consumes. The user no longer shares `marks`.
//   assign_stages        The origin's stage.
//   constrain_marks      The node's `constraint`.
//   choose_expansions    The origin's `pure`.
//   differentiate        The origin's family and role, and the node's `like`.
//   add_optimizer        The origin's from_optimizer.
//   fold_stages          The origin's virtual_stage. Its stage is then the pipeline rank.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "core/base/error.h"
#include "core/base/types.h"
#include "core/expr/compute.h"
#include "core/io/file_value.h"

namespace shardwright::internal {

struct Op;
struct Marks;
struct LayerMarks;

// The part of a training step that a node belongs to.
enum class Role : uint8_t {
  kInit,  // It runs once, before the first step.
  kForward,
  kBackward,
  kOptimizer,  // It prepares the updates, as the gradient norm and the learning rate do.
  kUpdate,     // It writes a variable or an optimizer's state.
};

// What a node hands on to the nodes that a pass makes from it.
struct Origin {
  std::string name;
  std::string op;  // The name of the op that the user applied, for messages.
  Location location{"", 0};
  uint64_t key = 0;  // The key of its random numbers.
  Role role = Role::kForward;
  int stage = -1;  // The pipeline stage.
  // In an interleaved pipeline, the place of its stage among those of its pipeline rank, in the
  // order in which its pass, forward or backward, visits them.
  int virtual_stage = 0;
  bool recompute = false;     // Activation checkpointing: the backward pass computes it again.
  bool pure = false;          // Its pure expansion is to run, and no library.
  bool no_recompute = false;  // A mark says that it is not to be recomputed.
  // Shared by a forward node, the nodes that it decomposes into, and the nodes of its gradient.
  int family = -1;
  // The call of a recomputed layer that it is in. Only that call's gradient computes it again.
  int segment = -1;
  std::string io_names;         // "x, w -> y", if the user named the inputs and outputs.
  const Op* user_op = nullptr;  // The op that the user applied. Null for the planner's own nodes.
  bool from_optimizer = false;  // Whether the optimizer added it.
};

struct Node {
  const Op* op = nullptr;
  Attrs attrs;
  std::vector<int> inputs;  // Indices into Ir::values, as are the outputs.
  std::vector<int> outputs;
  std::shared_ptr<const Compute> body;  // Null for an op that has none.
  Origin origin;
  std::shared_ptr<Marks> marks;  // The user's, shared with their Primitive.
  int layer = -1;                // In a user's graph: the innermost of Ir::layers around it.
  int constraint = -1;           // The index of its sharding constraint, if a mark gives it one.
  int like = -1;                 // A value whose layout this node's first output must take.
  // A subclass's answer to check_elim: the value that stands for the first output, or -1 for none.
  std::optional<int> stand_in;
};

struct Value {
  TensorType type;
  int node = 0;  // The node that gives it.
  // In a rank's task: its dimensions from the outermost in memory to the innermost, as {0, 2, 3, 1}
  // is channels-last. Empty for row-major.
  std::vector<int> order = {};
};

// One entry into a Layer. A layer that is applied twice has two, which share their marks.
struct LayerCall {
  std::shared_ptr<LayerMarks> marks;
  int outer = -1;
};

struct Ir {
  uint64_t seed = 0;
  std::vector<Node> nodes;
  std::vector<Value> values;
  // The given first values of parameters, buffers and constants.
  std::map<std::string, std::shared_ptr<const Array>, std::less<>> arrays;
  // The first values of the parameters that stay in files until a rank reads them.
  std::map<std::string, FileValue, std::less<>> files;
  // The types in which parameters' first values are stored, even where only their shapes are known.
  std::map<std::string, DType, std::less<>> stored_types;
  // For a model that can be exported, a JSON record of what that needs. Checkpoints store it.
  std::string provenance;
  // The `parallel=` text that its model was built with, if any, and the device count that goes
  // with it. They are the defaults of its plans.
  std::string parallel;
  int devices = 0;
  // Inputs, parameters, buffers and constants, by name.
  std::map<std::string, int, std::less<>> sources;

  std::vector<LayerCall> layers;
  // The values that a loaded graph was saved with.
  std::vector<int> saved_outputs;

  // While a user builds the graph: the prefix of new nodes' names, and the layer that they join.
  std::string scope;
  int layer = -1;
  // While a pass builds the graph: the origin of new nodes.
  std::optional<Origin> origin;

  const Node& producer(int value) const { return nodes[values[value].node]; }
  const TensorType& type(int value) const { return values[value].type; }
  std::vector<TensorType> types(const std::vector<int>& ids) const;

  // Appends `node` as it is, with new outputs of these types, and returns them.
  std::vector<int> append(Node node, std::vector<TensorType> types);
};

// For each value, the nodes that read it, in order and once for each read.
std::vector<std::vector<int>> readers(const Ir& ir);

// For each parameter or buffer that a node writes: the input that it is, and its new value.
std::vector<std::pair<int, int>> assignments_of(const Node& node);
// Whether the node is a parameter or a buffer.
bool is_variable(const Node& node);

// Whether it is the name of an optimizer's state, as in "w:exp_avg".
bool is_state_name(std::string_view name);
// Whether a user's tensor may have this name. The planner's own names hold '$' or are a state's.
bool is_free_name(std::string_view name);

// `train.cc:41: `, or nothing for an unknown place.
std::string describe(const Location& location);
// `train.cc:41: MatMul "blocks.3.mlp.down"`, which begins an error.
std::string describe(const Origin& origin);
std::string describe(const Ir& ir);

}  // namespace shardwright::internal
