// Choosing between elements, converting them, and replacing them.
#include <fmt/format.h>

#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

void select_body(Body& body) {
  const Exprs at = body.indices(broadcast_shape({body.shape(0), body.shape(1), body.shape(2)}));
  const Exprs x = {body.load_broadcast(0, at), body.load_broadcast(1, at),
                   body.load_broadcast(2, at)};
  body.store(at, select(x[0], x[1], x[2]), promote(body.dtype(1), body.dtype(2)));
}

Tensors select_gradient(const Backward& b) {
  return {zero_gradient(b), unbroadcast(ops::where(b.x(), b.dy(), 0), b.inputs[1]),
          unbroadcast(ops::where(b.x(), 0, b.dy()), b.inputs[2])};
}

Tensor clip_by_numbers(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = inputs[0];
  if (!attrs.contains("min") && !attrs.contains("max")) {
    throw ValueError("it needs a min, a max, or both");
  }
  for (const std::string name : {"min", "max"}) {
    if (!attrs.contains(name)) continue;
    const Attr& bound = number_in(attrs, name);
    // As in PyTorch, an element that is on a bound gets no gradient.
    const Operand limit = operand_of(bound);
    x = converted(ops::where(name == "min" ? x <= limit : x >= limit, limit, x),
                  number_type(bound, x.dtype()));
  }
  return x;
}

void filled_body(Body& body) {
  const DType dtype = body.attrs().contains("dtype") ? body.get<DType>("dtype") : body.dtype(0);
  const Exprs at = body.indices(body.shape(0));
  body.load(0, at);  // This makes the result's sharding follow the input's.
  body.store(at, body.number(number_in(body.attrs(), "fill_value"), dtype), dtype);
}

void declare_casts(OpList& op) {
  Op& cast = op("Cast")
                 .inputs({"x"})
                 .traits(kCasts | kSameElements | kTakesHalves)
                 .batches(Batching::kElementwise)
                 .doc("x in another element type.")
                 .settings("dtype dtype")
                 .function("cast astype .astype .to")
                 .eliminates(its_input)
                 .body([](Body& body) {
                   const Exprs at = body.indices(body.shape(0));
                   body.store(at, body.load(0, at), body.get<DType>("dtype"));
                 })
                 .gradient([](const Backward& b) { return b.dy(); });
  for (const auto& [method, dtype] :
       std::initializer_list<std::pair<const char*, const char*>>{{".bool", "bool"},
                                                                  {".int", "int32"},
                                                                  {".long", "int64"},
                                                                  {".half", "float16"},
                                                                  {".bfloat16", "bfloat16"},
                                                                  {".float", "float32"},
                                                                  {".double", "float64"}}) {
    cast.function(method, fmt::format("Tensor x, dtype dtype='{}'", dtype));
  }
  declare_unary(
      op, "StopGradient", "stop_gradient detach", Gives::kSame, [](Expr x) { return x; },
      "x, through which no gradient flows.")
      .traits(kDetached | kSameElements | kTakesHalves);
  // `value`, whose gradient goes to `carrier` instead. The two have one shape, and the caller
  // detaches `value`. Nothing reads the carrier, so it is never computed.
  op("StraightThrough")
      .inputs({"value", "carrier"})
      .batches(Batching::kElementwise)
      .composite([](const Tensors& x, const Attrs&) {
        if (x[0].shape() != x[1].shape()) throw ValueError("its inputs differ in shape");
        return ops::identity(x[0]);
      })
      // No part reads the carrier, so the parts do not show that it has the value's dimensions.
      .rule([](const Types& inputs, const Types& /*outputs*/) {
        Rule rule;
        Rule::Dims dims;
        for (const int64_t extent : inputs[0].shape) dims.push_back({rule.add(extent)});
        rule.inputs = {dims, dims};
        rule.outputs = {dims};
        return rule;
      })
      .gradient([](const Backward& b) {
        return Tensors{Tensor(), b.dy()};
      });
  const auto filled = [&](const char* name, const char* function, const char* settings,
                          const std::string& what) -> Op& {
    return op(name)
        .inputs({"x"})
        .doc("A tensor of " + what + " with the shape of x, and by default its type.")
        .settings(settings)
        .function(function)
        .traits(kDetached | kTakesHalves)
        .batches(Batching::kElementwise)
        .body(filled_body);
  };
  filled("ZerosLike", "zeros_like", "dtype dtype=None", "zeros").attr("fill_value", false);
  filled("OnesLike", "ones_like", "dtype dtype=None", "ones").attr("fill_value", true);
  filled("FullLike", "full_like", "number fill_value, dtype dtype=None", "one number");
}

}  // namespace

void declare_choices(OpList& op) {
  op("Select")
      .inputs({"condition", "a", "b"})
      .computes(Arithmetic::kSelect)
      .batches(Batching::kElementwise)
      .doc("a where the condition is not 0, and b elsewhere.")
      .function("where", "Tensor condition, Operand a, Operand b")
      .body(select_body)
      .gradient(select_gradient);
  op("MaskedFill")
      .inputs({"x", "mask", "value"})
      .batches(Batching::kElementwise)
      .doc("x, with `value` where the mask is true.")
      .function("masked_fill .masked_fill", "Tensor x, Tensor mask, Operand value")
      .composite([](const Tensors& x, const Attrs&) {
        return converted(ops::where(x[1], x[2], x[0]), x[0].dtype());
      });
  op("ClipScalar")
      .inputs({"x"})
      .computes(Arithmetic::kClip)
      .batches(Batching::kElementwise)
      .doc("x, moved into the range from min to max. Either may be left out.")
      .settings("number min=None, number max=None")
      .function(with_methods("clip clamp"))
      .composite(clip_by_numbers);
  op("Clip")
      .inputs({"x", "min", "max"})
      .computes(Arithmetic::kClip)
      .batches(Batching::kElementwise)
      .doc("ClipScalar with tensors for bounds.")
      .function(with_methods("clip clamp"), "Tensor x, Operand min, Operand max")
      .composite([](const Tensors& x, const Attrs&) {
        return ops::minimum(ops::maximum(x[0], x[1]), x[2]);
      });
  declare_casts(op);
}

}  // namespace shardwright::internal
