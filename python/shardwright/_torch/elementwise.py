"""Arithmetic, comparisons, activations and casts."""

import functools
from typing import Any

import torch

from shardwright import onnx, ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, converted, name_of, same_as, translates


def _promoted(*operands: Any) -> list[Any]:
    """Two tensors or numbers, with each tensor in the type in which PyTorch combines them.

    Unlike ours, its rules let a tensor with no dimensions widen another only to a higher category,
    and compare an integer with a float as floats.
    """
    stand_ins = [
        torch.empty((0,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype))
        if isinstance(x, Tensor)
        else x
        for x in operands
    ]
    dtype = name_of(torch.result_type(*stand_ins))
    return [converted(x, dtype) if isinstance(x, Tensor) else x for x in operands]


def _binary(names: str, function: Any) -> None:
    translates(names)(lambda _, x, other: function(*_promoted(x, other)))


def _scaling(n: Use, x: Any, other: Any) -> list[Any]:
    """Promotes the operands of `*` or `/`. With 16-bit floats, a wider scalar is not rounded."""
    return [x, other] if n.dtype in ("float16", "bfloat16") else _promoted(x, other)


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
    _binary(f"{_name}.Tensor {_name}.Scalar", getattr(ops, _name))
for _name in ("logical_and", "logical_or", "logical_xor"):
    same_as(_name, getattr(ops, _name), 2)
for _name in ("maximum", "minimum", "atan2", "floor_divide"):
    _binary(_name, getattr(ops, _name))

_binary("remainder.Tensor remainder.Scalar", ops.remainder)
_binary("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", ops.pow)
translates("mul.Tensor mul.Scalar")(lambda n, x, other: ops.mul(*_scaling(n, x, other)))
translates("div.Tensor div.Scalar")(lambda n, x, other: ops.div(*_scaling(n, x, other)))
translates("where.self")(lambda _, condition, a, b: ops.where(condition, *_promoted(a, b)))
same_as("hardsigmoid", ops.hardsigmoid, 1, is_layer=True)
same_as("hardswish", ops.hardswish, 1, is_layer=True)
same_as("gelu", ops.gelu, 2, is_layer=True)
same_as("leaky_relu", ops.leaky_relu, 2, is_layer=True)
same_as("softplus", ops.softplus, 3, is_layer=True)
same_as("exp2", lambda x: ops.pow(2.0, x), 1)
# The walk converts each result to PyTorch's type.
same_as("_to_copy clone alias lift_fresh_copy", lambda x: x, 1)


def _by_onnx(op: str, n: Use, x: Tensor) -> Any:
    return onnx.apply(op, n.typed(x))


for _name in ("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    translates(_name)(functools.partial(_by_onnx, _name.capitalize()))


@translates("add.Tensor add.Scalar")
def add(n: Use, x: Any, other: Any, alpha: float) -> Any:
    x, other = _promoted(x, other)
    return ops.add(x, other if alpha == 1 else other * alpha)


@translates("sub.Tensor sub.Scalar")
def subtract(n: Use, x: Any, other: Any, alpha: float) -> Any:
    x, other = _promoted(x, other)
    return ops.sub(x, other if alpha == 1 else other * alpha)


@translates("fmod.Tensor fmod.Scalar")
def fmod(n: Use, x: Any, other: Any) -> Any:
    return onnx.apply("Mod", n.typed(x), n.typed(other), fmod=1)


@translates("div.Tensor_mode div.Scalar_mode")
def divide(n: Use, x: Any, other: Any, rounding: str | None) -> Any:
    x, other = _promoted(x, other)
    if rounding == "floor":
        return ops.floor_divide(x, other)
    if rounding == "trunc" and not n.result.is_floating_point():
        return onnx.apply("Div", n.typed(x), n.typed(other))
    return ops.detach(ops.trunc(x / other)) if rounding else x / other


@translates("clamp")
def clamp(n: Use, x: Tensor, low: float | None, high: float | None) -> Tensor:
    return ops.clip(n.typed(x), low, high)


@translates("clamp.Tensor")
def clamp_by_tensors(n: Use, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """An element on a bound shares the gradient with it, unless the bounds meet."""
    x = n.typed(x)
    if low is None or high is None:
        return ops.minimum(x, n.typed(high)) if low is None else ops.maximum(x, n.typed(low))
    low, high = n.typed(low), n.typed(high)
    unshared = ops.where((x > high) | (low > high), high, ops.where(x < low, low, x))
    shared = ops.minimum(ops.maximum(x, low), high)
    return ops.where((low >= high) & ~ops.isnan(x), unshared, shared)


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
