// A model for one device: inputs, parameters, and the primitives applied to them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "core/graph/layer.h"
#include "core/graph/primitive.h"
#include "core/graph/tensor.h"

namespace shardwright {

namespace internal {
struct GraphAccess;
}  // namespace internal

namespace init {

// A parameter's first value: `offset` plus `scale` times a random number. It depends on the graph's
// seed, the parameter's name and the element's place, and on nothing else.
struct Initializer {
  enum class Kind : uint8_t { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  double offset = 0;
  double scale = 0;
};

inline Initializer constant(double value) { return {Initializer::Kind::kConstant, value, 0}; }
inline Initializer zeros() { return constant(0); }
inline Initializer ones() { return constant(1); }
inline Initializer uniform(double low, double high) {
  return {Initializer::Kind::kUniform, low, high - low};
}
inline Initializer normal(double stddev, double mean = 0) {
  return {Initializer::Kind::kNormal, mean, stddev};
}

}  // namespace init

// A handle: copies are the same graph.
class Graph {
 public:
  // While a Scope lives, the names of new primitives begin with its name and a dot.
  class Scope {
   public:
    Scope(const Graph& graph, const std::string& name);
    // New primitives also take the marks of `layer`. An empty name adds no prefix.
    Scope(const Graph& graph, const std::string& name, const Layer& layer);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<internal::Ir> ir_;
    std::string outer_;
    int outer_layer_ = -1;
  };

  explicit Graph(uint64_t seed = 0);
  // The graph that a tensor belongs to.
  static Graph of(const Tensor& tensor);

  bool operator==(const Graph&) const = default;
  uint64_t seed() const;

  // Data parallelism and micro-batches (gradient accumulation) split `batch_dim`. A scalar has
  // none.
  Tensor input(const std::string& name, const Shape& shape, DType dtype = DType::kFloat32,
               std::optional<int> batch_dim = 0, Location at = Location()) const;

  // A parameter is float32, unless `dtype` or `value` is another float. One of 16 bits that is
  // trained has a float32 master, which the optimizer updates and which jobs and checkpoints hold.
  Tensor parameter(const std::string& name, const Shape& shape, const init::Initializer& init,
                   bool trainable = true, Location at = Location()) const;
  Tensor parameter(const std::string& name, const Shape& shape, DType dtype,
                   const init::Initializer& init, bool trainable = true,
                   Location at = Location()) const;
  Tensor parameter(const std::string& name, Array value, bool trainable = true,
                   Location at = Location()) const;

  // A tensor of any type that lasts from step to step and has no gradient, such as a running mean
  // or a mask. Only `Assign` and its kin change it. Jobs and checkpoints hold it with the
  // parameters.
  Tensor buffer(const std::string& name, Array value, Location at = Location()) const;
  // A fixed tensor of any type. It is stored with the graph, and is not among a job's parameters.
  Tensor constant(Array value, Location at = Location()) const;

  Tensor full(const Shape& shape, double value, DType dtype = DType::kFloat32,
              Location at = Location()) const;
  // 0, 1, ..., count - 1.
  Tensor arange(int64_t count, DType dtype = DType::kInt64, Location at = Location()) const;

  // The input, parameter or buffer of that name, or else the one result of that name.
  Tensor tensor(std::string_view name) const;
  std::vector<Tensor> inputs() const;
  std::vector<Tensor> parameters() const;
  std::vector<Tensor> buffers() const;
  // For a loaded graph, the outputs that it was saved with. For any other, the results that nothing
  // reads, last first.
  std::vector<Tensor> outputs() const;

  // The primitives, parameters aside, whose names match a shell pattern such as "blocks.*.mlp.up".
  std::vector<Primitive> primitives(const std::string& pattern = "*") const;

  std::string to_string() const;

 private:
  friend struct internal::GraphAccess;
  explicit Graph(std::shared_ptr<internal::Ir> ir) : ir_(std::move(ir)) {}

  Tensor add_source(std::string_view op, const std::string& name, Attrs attrs, Location at) const;

  std::shared_ptr<internal::Ir> ir_;
};

struct internal::GraphAccess {
  static Graph make(std::shared_ptr<Ir> ir) { return Graph(std::move(ir)); }
  static const std::shared_ptr<Ir>& ir(const Graph& graph) { return graph.ir_; }
};

}  // namespace shardwright
