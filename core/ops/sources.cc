// Ops that read no tensor: inputs, parameters, buffers, constants and random numbers.
#include <fmt/format.h>

#include "core/graph/graph.h"
#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// A random number for the element `at`, by its row-major place in the whole tensor.
Expr random_element(Body& body, Code code, Expr step, const Exprs& at, const Shape& shape) {
  const Expr element = body.place(at, shape);
  const DType type = code == Code::kRandomWord ? DType::kUInt32 : DType::kFloat64;
  return body.add({.code = code, .type = type, .args = {body.key().id, step.id, element.id}});
}

void first_value(Body& body) {
  using Kind = init::Initializer::Kind;
  const auto& shape = body.get<Shape>("shape");
  const auto dtype = body.get<DType>("dtype");
  if (!is_float(dtype)) {
    throw TypeError(fmt::format("a parameter is a float, not {}. A buffer may have any type.",
                                to_string(dtype)));
  }
  check_shape(shape, 1);
  const Exprs at = body.indices(shape);
  const auto kind = static_cast<Kind>(body.get<int64_t>("init"));
  Expr value = body.constant(body.get<double>("offset"), DType::kFloat64);
  if (kind != Kind::kConstant) {
    const Code code = kind == Kind::kNormal ? Code::kNormal : Code::kUniform;
    value =
        value + random_element(body, code, body.integer(0), at, shape) * body.get<double>("scale");
  }
  // A 16-bit value is the float32 one, rounded.
  body.store(at, is_half(dtype) ? cast(value, DType::kFloat32) : value, dtype);
}

Rule all_shardable(const Types& /*inputs*/, const Types& outputs) {
  Rule rule;
  rule.outputs.emplace_back();
  for (int64_t size : outputs[0].shape) rule.outputs[0].push_back({rule.add(size)});
  return rule;
}

}  // namespace

void declare_sources(OpList& op) {
  op("Input")
      .traits(kSource)
      .source(SourceKind::kInput)
      .stated(
          [](const Types&, const Attrs& attrs) {
            return Types{{attr<DType>(attrs, "dtype"), attr<Shape>(attrs, "shape")}};
          },
          all_shardable);

  // A tensor that lasts from step to step: a weight, or the optimizer's state for one. The body is
  // its first value.
  for (const auto& [name, kind] : {std::pair("Parameter", SourceKind::kParameter),
                                   std::pair("State", SourceKind::kOptimizerState)}) {
    op(name)
        .traits(kSource)
        .source(kind)
        .attr("dtype", DType::kFloat32)
        .attr("init", int64_t{0})
        .attr("offset", 0.0)
        .body(first_value);
  }

  // Their values are given, and are written over these zeros before the first step.
  for (const auto& [name, kind] :
       {std::pair("Buffer", SourceKind::kBuffer), std::pair("Constant", SourceKind::kConstant)}) {
    op(name).traits(kSource).source(kind).body([](Body& body) {
      const auto& shape = body.get<Shape>("shape");
      const auto dtype = body.get<DType>("dtype");
      check_shape(shape, 1);
      const Exprs at = body.indices(shape);
      body.store(at, body.constant(0, dtype), dtype);
    });
  }

  // A parameter or a state becomes this op in the task that computes first values.
  op("FirstValue").body(first_value);

  op("Full").traits(kFree).source(SourceKind::kFill).body([](Body& body) {
    const auto dtype = body.get<DType>("dtype");
    const auto value = body.attrs().find("value");
    if (value == body.attrs().end()) throw TypeError("attribute \"value\" is missing");
    const Exprs at = body.indices(body.get<Shape>("shape"));
    // Through float64, so that a float16 is rounded once.
    const DType spelled = dtype == DType::kFloat16 ? DType::kFloat64 : dtype;
    body.store(at, body.number(value->second, spelled), dtype);
  });

  op("Iota").traits(kFree).source(SourceKind::kIota).body([](Body& body) {
    const Expr i = body.index(body.get<int64_t>("count"));
    body.store({i}, body.position(i), body.get<DType>("dtype"));
  });

  // 32 random bits for each element; see `random_word` in core/base/random.h.
  op("RandomWords").inputs({"step"}).traits(kRandom).body([](Body& body) {
    const auto& shape = body.get<Shape>("shape");
    const Exprs at = body.indices(shape);
    body.store(at, random_element(body, Code::kRandomWord, body.load(0, {}), at, shape),
               DType::kUInt32);
  });
}

}  // namespace shardwright::internal
