// A file's inputs, parameters and outputs.
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "core/io/files.h"
#include "models/onnx/gradients.h"
#include "models/onnx/walk.h"
#include "models/onnx/weights.h"

namespace shardwright {
namespace internal::onnx {
namespace {

using shardwright::onnx::LoadOptions;

std::string shape_text(const Declared& input) {
  std::vector<std::string> parts;
  for (const auto& [size, name] : *input.shape)
    parts.push_back(size >= 0 ? std::to_string(size) : name.empty() ? "?" : name);
  return fmt::format("[{}]", fmt::join(parts, ", "));
}

// It can be fed, but a constant stands for it.
Tensor empty_input(const Graph& graph, const Declared& input, const Shape& shape, Location at) {
  const Attrs attrs = {
      {"name", input.name},
      {"shape", shape},
      {"dtype", input.dtype},
      {"batch_dim", int64_t{-1}},
      {"fixed", is_float(input.dtype) ? Attr(std::vector<double>()) : Attr(Shape())}};
  return apply(GraphAccess::ir(graph), {.op = &builtin_op("Input"), .attrs = attrs}, at)[0];
}

class Inputs {
 public:
  Inputs(const Subgraph& graph, const LoadOptions& options)
      : options_(options), sizes_(options.dims) {
    std::set<std::string> stored;
    std::set<std::string> dims;
    for (const auto& [name, value] : graph.initializers) stored.insert(name);
    for (const Declared& input : graph.inputs) {
      if (stored.contains(input.name)) continue;
      require(input.problem.empty(),
              fmt::format("the input \"{}\": {}", input.name, input.problem));
      declared_.push_back(&input);
      names_.insert(input.name);
      for (size_t d = 0; input.shape && d < input.shape->size(); ++d)
        dims.insert((*input.shape)[d].name);
    }
    dims.erase("");
    for (const auto& [name, value] : options.example_inputs)
      check_name("example_inputs", name, "inputs", names_);
    for (const auto& [name, value] : options.batch_dims)
      check_name("batch_dims", name, "inputs", names_);
    for (const auto& [name, value] : options.dims)
      check_name("dims", name, "open dimensions", dims);
    for (const Declared* input : declared_) learn_sizes(*input);
  }

  Tensors add_to(const Graph& graph, Location at) {
    Tensors all;
    for (const Declared* input : declared_) {
      const Shape shape = shape_of(*input);
      const bool is_empty = std::ranges::count(shape, 0) > 0;
      all.push_back(
          is_empty ? empty_input(graph, *input, shape, at)
                   : graph.input(input->name, shape, input->dtype, batch_dim(*input, shape), at));
    }
    return all;
  }

 private:
  static void check_name(const char* option, const std::string& name, const char* kind,
                         const std::set<std::string>& known) {
    require(known.contains(name), fmt::format(R"({} names "{}", but the model's {} are: {})",
                                              option, name, kind, fmt::join(known, ", ")));
  }

  // Exporters give one name to sizes that differ, so examples need not agree.
  void learn_sizes(const Declared& input) {
    const auto example = options_.example_inputs.find(input.name);
    if (example == options_.example_inputs.end() || !input.shape) return;
    const Shape& shape = example->second.shape();
    const auto fits = [&](int64_t size, const Declared::Dimension& dim) {
      if (dim.size < 0 && !dim.name.empty()) sizes_.try_emplace(dim.name, size);
      return dim.size < 0 ? !options_.dims.contains(dim.name) || options_.dims.at(dim.name) == size
                          : dim.size == size;
    };
    require(std::ranges::equal(shape, *input.shape, fits),
            fmt::format("the example for the input \"{}\" has shape {}, but must have {}",
                        input.name, to_string(shape), shape_text(input)));
  }

  Shape shape_of(const Declared& input) const {
    if (options_.example_inputs.contains(input.name))
      return options_.example_inputs.at(input.name).shape();
    const std::string remedy =
        fmt::format(R"(Fix it with example_inputs={{"{}": array}})", input.name);
    require(input.shape.has_value(),
            fmt::format("the input \"{}\" has an open shape. {}", input.name, remedy));
    Shape shape;
    for (const auto& [size, name] : *input.shape) {
      if (size < 0 && !sizes_.contains(name)) {
        throw ValueError(fmt::format(
            "the input \"{}\" has shape {}, whose dimension {} is open. {}{}", input.name,
            shape_text(input), name.empty() ? std::to_string(shape.size()) : '"' + name + '"',
            remedy, name.empty() ? "" : fmt::format(R"(, or dims={{"{}": size}})", name)));
      }
      shape.push_back(size < 0 ? sizes_.at(name) : size);
    }
    return shape;
  }

  // A dimension that is named for the batch, or else the first if it is as long as the batch.
  std::optional<int> batch_dim(const Declared& input, const Shape& shape) {
    if (options_.batch_dims.contains(input.name)) return options_.batch_dims.at(input.name);
    if (shape.empty()) return std::nullopt;
    int dim = 0;
    for (int d = 0; input.shape && d < std::ssize(shape); ++d) {
      if (fnmatch("batch*", (*input.shape)[d].name.c_str(), FNM_CASEFOLD) == 0) dim = d;
    }
    if (batch_ == 0) batch_ = shape[dim];
    return shape[dim] == batch_ ? std::optional(dim) : std::nullopt;
  }

  const LoadOptions& options_;
  std::vector<const Declared*> declared_;
  std::set<std::string> names_;
  std::map<std::string, int64_t> sizes_;
  int64_t batch_ = 0;
};

void add_variables(const File& file, const Weights& weights, const Graph& graph,
                   std::map<std::string, Tensor>& sources, Location at) {
  for (const auto& [name, stored] : file.graph.initializers) {
    if (!stored.array || !is_float(stored.array->dtype()) || stored.array->size() == 0 ||
        file.ties.contains(name))
      continue;
    const Array& value = *stored.array;
    if (weights.statistics.contains(name)) {
      sources[name] = graph.buffer(name, value, at);
      continue;
    }
    const bool trains = weights.trainable.contains(name);
    sources[name] = graph.parameter(name, value.shape(), value.dtype(), init::zeros(), trains, at);
    GraphAccess::ir(graph)->arrays[name] = stored.array;
    // Checkpoints hold every initialiser, so a literal is a parameter too, but passes may rely on
    // its value.
    if (weights.literals.contains(name)) {
      Ir& ir = *GraphAccess::ir(graph);
      ir.nodes[ir.values[TensorAccess::value(sources[name])].node].attrs["literal"] = true;
    }
  }
  for (const auto& [name, tie] : file.ties) {
    const Tensor& source = sources.at(tie.source);
    sources[name] = tie.is_transposed ? source.transpose({1, 0}, at) : source;
  }
}

Tensor named(const Tensor& result, const std::string& name, Location at) {
  require(static_cast<bool>(result), fmt::format("nothing gives the output \"{}\"", name));
  Ir& ir = *TensorAccess::ir(result);
  const Node& maker = ir.producer(TensorAccess::value(result));
  if (maker.origin.name == name && maker.outputs.size() == 1 + maker.op->saved) return result;
  Tensor output = ops::identity(Operand(result, at));
  ir.nodes.back().origin.name = name;
  return output;
}

}  // namespace
}  // namespace internal::onnx

namespace onnx {

Model load(const std::filesystem::path& path, const LoadOptions& options, Location at) {
  namespace own = internal::onnx;
  Model model;
  const auto held = std::make_shared<own::File>(own::read_file(path));
  model.file_ = held;
  own::File& file = *held;
  try {
    own::check_operators(file);
    const Graph graph(options.seed);
    model.inputs = own::Inputs(file.graph, options).add_to(graph, at);
    std::map<std::string, Tensor> sources;
    for (const Tensor& input : model.inputs)
      sources[input.name()] = element_count(input.shape()) > 0
                                  ? input
                                  : own::filled(graph, input.shape(), 0, input.dtype());
    own::Weights weights = own::find_weights(file, options);
    const std::vector<own::Suspect> suspects = own::restore_gradients(file, options);
    own::add_variables(file, weights, graph, sources, at);
    own::Constants constants(internal::GraphAccess::ir(graph), &options.example_inputs);
    model.outputs = own::expand_file(file, graph, sources, constants, at);
    std::ranges::move(own::standing_doubts(suspects, *internal::GraphAccess::ir(graph), sources),
                      std::back_inserter(weights.doubts));
    for (size_t k = 0; k < model.outputs.size(); ++k)
      model.outputs[k] = own::named(model.outputs[k], file.graph.outputs[k], at);
    model.graph = own::pruned(graph, model.inputs, model.outputs);
    own::refuse_doubtful_training(*internal::GraphAccess::ir(model.graph),
                                  internal::values_of(model.outputs), std::move(weights.doubts));
  } catch (const Error& error) {
    internal::refuse_file(path, fmt::format("cannot be imported: {}", error.what()));
  }
  return model;
}

void Model::save(const std::filesystem::path& path, const Arrays& values) const {
  internal::onnx::require(file_ != nullptr, "this model was not loaded from a file");
  std::set<std::string> names;
  for (const auto& [name, stored] : file_->graph.initializers) names.insert(name);
  for (const auto& [name, value] : values) {
    if (const auto tie = file_->ties.find(name); tie != file_->ties.end()) {
      throw ValueError(
          fmt::format(R"("{}" is tied to "{}", and takes its value)", name, tie->second.source));
    }
    internal::onnx::require(
        names.contains(name) || internal::GraphAccess::ir(graph)->sources.contains(name),
        fmt::format("the model has no initialiser or parameter \"{}\"", name));
  }
  write_file(*file_, path, values);
}

}  // namespace onnx
}  // namespace shardwright
