// Elementwise arithmetic, comparisons and casts.
#include <numbers>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

std::function<void(Body&)> unary_body(Gives gives, Code code) {
  return elementwise(gives, [code](const Exprs& x) { return unary(code, x[0]); });
}

std::function<void(Body&)> binary_body(Gives gives, Code code, bool swap = false) {
  return elementwise(gives, [code, swap](const Exprs& x) {
    return swap ? binary(code, x[1], x[0]) : binary(code, x[0], x[1]);
  });
}

// The gradients of a broadcasting op, from their values at the result's shape.
Tensors both(const Backward& b, const Tensor& da, const Tensor& db) {
  return {unbroadcast(da, b.inputs[0]), unbroadcast(db, b.inputs[1])};
}

// The winner takes the gradient, and a tie shares it.
Tensors extremum_gradient(const Backward& b, const Tensor& first_wins) {
  const Tensor tie = ops::equal(b.inputs[0], b.inputs[1]);
  const Tensor half = b.dy() * 0.5;
  return both(b, ops::where(tie, half, ops::where(first_wins, b.dy(), 0)),
              ops::where(tie, half, ops::where(first_wins, 0, b.dy())));
}

void declare_unary(OpList& op) {
  const auto function = [&](const char* name, std::function<void(Body&)> body,
                            Tensor (*gradient)(const Backward&)) -> Op& {
    return op(name).inputs({"x"}).body(std::move(body)).gradient([gradient](const Backward& b) {
      return Tensors{gradient(b)};
    });
  };
  using B = const Backward&;

  function("Neg", unary_body(Gives::kNumber, Code::kNeg), [](B b) { return -b.dy(); }).linear_in();
  function("Abs", unary_body(Gives::kNumber, Code::kAbs),
           [](B b) { return ops::where(b.x() > 0, b.dy(), ops::where(b.x() < 0, -b.dy(), 0)); });
  function("Square", elementwise(Gives::kNumber, [](const Exprs& x) { return x[0] * x[0]; }),
           [](B b) { return b.dy() * (b.x() * 2); });
  function("Sqrt", unary_body(Gives::kFloat, Code::kSqrt),
           [](B b) { return b.dy() / (b.y() * 2); });
  function("Rsqrt",
           elementwise(Gives::kFloat, [](const Exprs& x) { return 1 / unary(Code::kSqrt, x[0]); }),
           [](B b) { return b.dy() * (b.y() * ops::square(b.y()) * -0.5); });
  function("Exp", unary_body(Gives::kFloat, Code::kExp), [](B b) { return b.dy() * b.y(); });
  function("Log", unary_body(Gives::kFloat, Code::kLog), [](B b) { return b.dy() / b.x(); });
  function("Sin", unary_body(Gives::kFloat, Code::kSin),
           [](B b) { return b.dy() * ops::cos(b.x()); });
  function("Cos", unary_body(Gives::kFloat, Code::kCos),
           [](B b) { return b.dy() * -ops::sin(b.x()); });
  function("Erf", unary_body(Gives::kFloat, Code::kErf), [](B b) {
    return b.dy() * (ops::exp(-ops::square(b.x())) * (2 * std::numbers::inv_sqrtpi));
  });
  function("Tanh", unary_body(Gives::kFloat, Code::kTanh),
           [](B b) { return b.dy() * (1 - ops::square(b.y())); });

  function(
      "Cast",
      [](Body& body) {
        const Exprs at = body.indices(body.shape(0));
        body.store(at, body.load(0, at), body.get<DType>("dtype"));
      },
      [](B b) { return b.dy(); });
}

void declare_binary(OpList& op) {
  const auto function = [&](const char* name, Gives gives, Code code, bool swap = false) -> Op& {
    return op(name).inputs({"a", "b"}).body(binary_body(gives, code, swap));
  };
  using B = const Backward&;

  function("Add", Gives::kNumber, Code::kAdd).linear_in().gradient([](B b) {
    return both(b, b.dy(), b.dy());
  });
  function("Sub", Gives::kNumber, Code::kSub).linear_in().gradient([](B b) {
    return both(b, b.dy(), -b.dy());
  });
  function("Mul", Gives::kNumber, Code::kMul).linear_in({0}).linear_in({1}).gradient([](B b) {
    return both(b, b.dy() * b.inputs[1], b.dy() * b.inputs[0]);
  });
  function("Div", Gives::kFloat, Code::kDiv).linear_in({0}).gradient([](B b) {
    const Tensor& divisor = b.inputs[1];
    return both(b, b.dy() / divisor, -b.dy() * (b.x() / divisor / divisor));
  });
  function("Pow", Gives::kFloat, Code::kPow).gradient([](B b) {
    const Tensor& power = b.inputs[1];
    const Tensor by_base = ops::where(ops::equal(power, 0), 0, power * ops::pow(b.x(), power - 1));
    const Tensor by_power = ops::where(ops::equal(b.x(), 0), 0, b.y() * ops::log(b.x()));
    return both(b, b.dy() * by_base, b.dy() * by_power);
  });
  function("Maximum", Gives::kNumber, Code::kMax).gradient([](B b) {
    return extremum_gradient(b, b.inputs[0] > b.inputs[1]);
  });
  function("Minimum", Gives::kNumber, Code::kMin).gradient([](B b) {
    return extremum_gradient(b, b.inputs[0] < b.inputs[1]);
  });

  function("Equal", Gives::kBool, Code::kEqual);
  function("Less", Gives::kBool, Code::kLess);
  function("LessEqual", Gives::kBool, Code::kLessEqual);
  function("Greater", Gives::kBool, Code::kLess, true);
  function("GreaterEqual", Gives::kBool, Code::kLessEqual, true);
  op("NotEqual").inputs({"a", "b"}).body(elementwise(Gives::kBool, [](const Exprs& x) {
    return unary(Code::kNot, binary(Code::kEqual, x[0], x[1]));
  }));
}

}  // namespace

void declare_arithmetic(OpList& op) {
  declare_unary(op);
  declare_binary(op);

  op("Select")
      .inputs({"condition", "a", "b"})
      .body([](Body& body) {
        const Exprs at =
            body.indices(broadcast_shape({body.shape(0), body.shape(1), body.shape(2)}));
        const Exprs x = {body.load_broadcast(0, at), body.load_broadcast(1, at),
                         body.load_broadcast(2, at)};
        body.store(at, select(x[0], x[1], x[2]), promote(body.dtype(1), body.dtype(2)));
      })
      .gradient([](const Backward& b) {
        return Tensors{Tensor(), unbroadcast(ops::where(b.x(), b.dy(), 0), b.inputs[1]),
                       unbroadcast(ops::where(b.x(), 0, b.dy()), b.inputs[2])};
      });
}

}  // namespace shardwright::internal
