// Tensors that are given, or that are defined element by element.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/expr/te/expr.h"

namespace shardwright::internal::te {
struct Operation;
}  // namespace shardwright::internal::te

namespace shardwright::te {

// What a read outside a tensor does.
enum class Boundary : uint8_t {
  kRefuse,  // Whatever could make one is a ValueError, when it is lowered or applied.
  kZero,
  kClamp,  // Gives the nearest element.
};

class Tensor {
 public:
  const std::string& name() const;
  const Shape& shape() const;
  DType dtype() const;
  // The indices of a computed tensor, and those that it reduces.
  const Axes& axes() const;
  const Axes& reduce_axes() const;

  // The same elements, with another rule for reads outside the tensor.
  Tensor with_boundary(Boundary boundary) const;

  Expr operator()(const Exprs& subscripts) const;
  Expr operator()(const Axes& at) const { return (*this)(Exprs(at.begin(), at.end())); }
  template <typename... Subscripts>
  requires(std::is_convertible_v<Subscripts, Expr>&&...) Expr operator()(
      const Subscripts&... subscripts) const {
    return (*this)(Exprs{subscripts...});
  }

 private:
  friend struct internal::te::Access;
  Tensor(std::shared_ptr<const internal::te::Operation> op, size_t output)
      : op_(std::move(op)), output_(output) {}

  std::shared_ptr<const internal::te::Operation> op_;
  size_t output_;
  Boundary boundary_ = Boundary::kRefuse;
};

using Tensors = std::vector<Tensor>;

Tensor placeholder(const Shape& shape, DType dtype = DType::kFloat32,
                   std::string name = "placeholder");

// A reduction that is not the whole of `element` becomes a tensor of its own.
Tensor compute(const Shape& shape, const std::function<Expr(const Axes&)>& element,
               const std::string& name = "compute");
// Several tensors from one loop nest. `axis_names` are for the printed nest.
Tensors compute_all(const Shape& shape, const std::function<Exprs(const Axes&)>& elements,
                    const std::string& name = "compute",
                    const std::vector<std::string>& axis_names = {});

}  // namespace shardwright::te
