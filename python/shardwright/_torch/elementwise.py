"""Arithmetic, comparisons, activations and casts."""

import functools
from typing import Any

from shardwright import onnx, ops
from shardwright._tensor import Tensor
from shardwright._torch.table import Use, same_as, translates

for _name in [
    "neg",
    "abs",
    "square",
    "sign",
    "floor",
    "ceil",
    "round",
    "trunc",
    "isnan",
    "isinf",
    "isfinite",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "atan",
    "erf",
    "logical_not",
    "bitwise_not",
]:
    same_as(_name, getattr(ops, _name), 1)
for _name in ("relu", "relu6", "sigmoid", "tanh", "log_sigmoid", "silu", "mish"):
    same_as(_name, getattr(ops, _name), 1, is_layer=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"):
    same_as(f"{_name}.Tensor {_name}.Scalar", getattr(ops, _name), 2)
for _name in ("logical_and", "logical_or", "logical_xor", "maximum", "minimum", "atan2"):
    same_as(_name, getattr(ops, _name), 2)

same_as("mul.Tensor mul.Scalar", ops.mul, 2)
same_as("div.Tensor div.Scalar", ops.div, 2)
same_as("floor_divide", ops.floor_divide, 2)
same_as("remainder.Tensor remainder.Scalar", ops.remainder, 2)
same_as("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", ops.pow, 2)
same_as("where.self", ops.where, 3)
same_as("hardsigmoid", ops.hardsigmoid, 1, is_layer=True)
same_as("hardswish", ops.hardswish, 1, is_layer=True)
same_as("gelu", ops.gelu, 2, is_layer=True)
same_as("leaky_relu", ops.leaky_relu, 2, is_layer=True)
same_as("softplus", ops.softplus, 3, is_layer=True)
same_as("erfc", lambda x: 1 - ops.erf(x), 1)
same_as("exp2", lambda x: ops.pow(2.0, x), 1)
# The walk converts each result to PyTorch's type.
same_as("_to_copy clone alias lift_fresh_copy", lambda x: x, 1)


def _by_onnx(op: str, n: Use, x: Tensor) -> Any:
    return onnx.apply(op, n.typed(x))


for _name in ("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    translates(_name)(functools.partial(_by_onnx, _name.capitalize()))


@translates("add.Tensor add.Scalar")
def add(n: Use, x: Any, other: Any, alpha: float) -> Any:
    return ops.add(x, other if alpha == 1 else other * alpha)


@translates("sub.Tensor sub.Scalar")
def subtract(n: Use, x: Any, other: Any, alpha: float) -> Any:
    return ops.sub(x, other if alpha == 1 else other * alpha)


@translates("fmod.Tensor fmod.Scalar")
def fmod(n: Use, x: Any, other: Any) -> Any:
    return onnx.apply("Mod", n.typed(x), n.typed(other), fmod=1)


@translates("div.Tensor_mode div.Scalar_mode")
def divide(n: Use, x: Any, other: Any, rounding: str | None) -> Any:
    if rounding == "floor":
        return ops.floor_divide(x, other)
    if rounding == "trunc" and not n.result.is_floating_point():
        return onnx.apply("Div", n.typed(x), n.typed(other))
    return ops.trunc(x / other) if rounding else x / other


@translates("clamp")
def clamp(n: Use, x: Tensor, low: float | None, high: float | None) -> Tensor:
    return ops.clip(n.typed(x), low, high)


@translates("clamp.Tensor")
def clamp_by_tensors(n: Use, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else ops.where(x < low, low, x)
    return x if high is None else ops.where(x > high, high, x)


@translates("hardtanh", is_layer=True)
def hardtanh(n: Use, x: Tensor, low: float, high: float) -> Tensor:
    """Unlike clamp, it has no gradient at its bounds."""
    if (low, high) == (0, 6):
        return ops.relu6(x)
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@translates("elu", is_layer=True)
def elu(n: Use, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if (scale, input_scale) == (1, 1):
        return ops.elu(x, alpha)
    return ops.where(x > 0, x, ops.expm1(ops.minimum(x, 1) * input_scale) * alpha) * scale


@translates("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(n: Use, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return ops.where(mask, n.typed(value), x)


@translates("full_like")
def full_like(n: Use, x: Tensor, value: float, *_: Any) -> Tensor:
    return ops.full_like(x, value, n.dtype)


@translates("copy")
def copy(n: Use, x: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source if source.shape == n.shape else ops.broadcast_to(source, n.shape)
