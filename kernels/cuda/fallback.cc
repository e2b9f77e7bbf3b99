#include "kernels/cuda/fallback.h"

#include "core/expr/body.h"

namespace shardwright::internal {
namespace {

std::shared_ptr<Kernel> compile(Gpu& gpu, Call call) {
  call.name = "a library call's fallback";
  return prepare_compiled(gpu, std::array<const Call*, 1>{&call})[0];
}

// (bias) -> c, which sets each row of c to the bias. If the matmul accumulates it is (bias, c) ->
// c, and adds the bias.
Call bias_of(const Call& matmul) {
  const View& c = matmul.outputs[0];
  Call call{.inputs = {matmul.inputs[2]}, .outputs = {c}};
  const std::vector<TensorType> types = {{c.dtype, {c.shape[2]}}, {c.dtype, c.shape}};
  Body body(types, call.attrs, 0);
  const Exprs at = body.indices(c.shape);
  Expr value = body.load(0, {at[2]});
  if (has_flag(matmul, "accumulate")) {
    call.inputs.push_back(c);
    value = value + body.load(1, at);
  }
  body.store(at, value, c.dtype);
  call.body = body.compute();
  return call;
}

Call accumulating_without_bias(Call matmul) {
  matmul.inputs.pop_back();
  matmul.attrs["accumulate"] = true;
  return matmul;
}

// The bias goes in first, so that the matmul's result is not rounded to c's type before it is
// added.
class BiasThenMatMul final : public Kernel {
 public:
  BiasThenMatMul(Gpu& gpu, VendorLibrary& library, const Call& call)
      : matmul_(library.prepare(accumulating_without_bias(call))),
        bias_(compile(gpu, bias_of(call))),
        of_matmul_{.inputs{nullptr, nullptr}, .outputs{nullptr}},
        of_bias_{.inputs = std::vector<std::byte*>(has_flag(call, "accumulate") ? 2 : 1),
                 .outputs{nullptr}} {}

  void launch(const Operands& operands) override {
    locate(operands);
    bias_->launch(of_bias_);
    matmul_->launch(of_matmul_);
  }

  void tune(const Operands& operands) override {
    locate(operands);
    bias_->tune(of_bias_);
    matmul_->tune(of_matmul_);
  }

 private:
  void locate(const Operands& operands) {
    std::byte* const c = operands.outputs[0];
    of_matmul_.inputs = {operands.inputs[0], operands.inputs[1]};
    of_bias_.inputs[0] = operands.inputs[2];
    if (of_bias_.inputs.size() == 2) of_bias_.inputs[1] = c;
    of_matmul_.outputs[0] = of_bias_.outputs[0] = c;
  }

  std::shared_ptr<Kernel> matmul_;
  std::shared_ptr<Kernel> bias_;
  Operands of_matmul_;
  Operands of_bias_;
};

}  // namespace

Fallback fall_back(Gpu& gpu, VendorLibrary& library, const Call& call) {
  if (call.kind == CallKind::kMatMul && call.inputs.size() == 3) {
    try {
      return {std::make_shared<BiasThenMatMul>(gpu, library, call),
              "with its bias added by a separate kernel"};
    } catch (const Unsupported&) {
      // So the epilogue was not the reason.
    }
  }
  return {compile(gpu, call), "as a slower kernel of Shardwright's own"};
}

}  // namespace shardwright::internal
