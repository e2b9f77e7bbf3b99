"""Matmuls, convolutions, pools, norms, attention and dropout."""

import functools
import math
from typing import Any

import torch

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, require, same_as, translates

same_as("matmul mm bmm mv dot", ops.matmul, 2, is_layer=True)
same_as("einsum", ops.einsum, 2)
same_as("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding", ops.conv, 7, True)
same_as(
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input", ops.conv_transpose, 8, True
)


@translates("linear", is_layer=True)
def linear(n: Use, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matmul = n.named(ops.MatMul(transpose_b=weight.ndim > 1)(x, weight))
    return matmul if bias is None else n.named(matmul + bias, ".add")


@translates("addmm baddbmm", is_layer=True)
def add_matmul(n: Use, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    matmul = n.named(a @ b)
    matmul = matmul if alpha == 1 else matmul * alpha
    return matmul if beta == 0 else n.named(matmul + (bias if beta == 1 else bias * beta), ".add")


@translates("convolution", is_layer=True)
def convolution(n: Use, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, more, groups = settings
    if transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, more, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


def _pool(function: Any, n: Use, x: Tensor, size: Any, stride: Any, *rest: Any) -> Any:
    return function(x, size, stride or None, *rest)


for _dims in ("1d", "2d", "3d"):
    _max, _avg = getattr(ops, f"max_pool{_dims}"), getattr(ops, f"avg_pool{_dims}")
    for _name, _function in (
        (f"max_pool{_dims}", _max),
        (f"max_pool{_dims}_with_indices", functools.partial(_max, return_indices=True)),
        (f"avg_pool{_dims}", _avg),
    ):
        translates(_name, is_layer=True)(functools.partial(_pool, _function))
    for _name in (f"adaptive_avg_pool{_dims}", f"adaptive_max_pool{_dims}"):
        same_as(f"{_name} _{_name}", getattr(ops, _name), 2, is_layer=True)


@translates("softmax.int _softmax", is_layer=True)
def softmax(n: Use, x: Tensor, dim: int, _: Any) -> Tensor:
    return ops.softmax(n.typed(x), dim)


@translates("log_softmax.int _log_softmax", is_layer=True)
def log_softmax(n: Use, x: Tensor, dim: int, _: Any) -> Tensor:
    return ops.log_softmax(n.typed(x), dim)


def _affine(weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Our norms take no bias without a weight."""
    return ops.ones_like(bias) if weight is None and bias is not None else weight, bias


@translates("layer_norm native_layer_norm", is_layer=True)
def layer_norm(n: Use, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    return ops.layer_norm(x, shape, *_affine(weight, bias), eps)


@translates("rms_norm", is_layer=True)
def rms_norm(n: Use, x: Tensor, shape: Any, weight: Any, eps: float | None) -> Tensor:
    wide = torch.promote_types(n.result.dtype, torch.float32)
    return ops.rms_norm(x, shape, weight, torch.finfo(wide).eps if eps is None else eps)


@translates("group_norm", is_layer=True)
def group_norm(n: Use, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    return ops.group_norm(x, groups, *_affine(weight, bias), eps)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return ops.reshape(values, (-1,) + (1,) * (x.ndim - 2))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel."""
    axes = [0, *range(2, x.ndim)]
    mean = ops.mean(x, axes)
    return mean, ops.mean(ops.square(x - _by_channel(mean, x)), axes)


def _normalised(x: Tensor, mean: Tensor, var: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    x = (x - _by_channel(mean, x)) * _by_channel(ops.rsqrt(var + eps), x)
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


@translates("_native_batch_norm_legit_functional", is_layer=True)
def batch_norm(n: Use, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """Our op writes its statistics, so it needs buffers. An instance norm gives it copies."""
    if mean._handle.is_source and var._handle.is_source:
        y = ops.batch_norm(x, mean, var, *_affine(weight, bias), *rest)
        return [y, None, None, mean, var]
    training, momentum, eps = rest
    if not training:
        return [_normalised(x, mean, var, weight, bias, eps), None, None, mean, var]
    found_mean, found_var = _moments(x)
    count = x.size // x.shape[1]
    return [
        _normalised(x, found_mean, found_var, weight, bias, eps),
        None,
        None,
        mean + (ops.detach(found_mean) - mean) * momentum,
        var + (ops.detach(found_var) * (count / max(count - 1, 1)) - var) * momentum,
    ]


@translates("_native_batch_norm_legit_no_training", is_layer=True)
def fixed_norm(n: Use, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    return batch_norm(n, x, weight, bias, mean, var, False, *rest)[0]


@translates("_native_batch_norm_legit.no_stats", is_layer=True)
def untracked_norm(n: Use, x: Tensor, weight: Any, bias: Any, *settings: Any) -> Tensor:
    return _normalised(x, *_moments(x), weight, bias, settings[-1])


@translates("dropout native_dropout", is_layer=True)
def dropout(n: Use, x: Tensor, p: float, training: bool | None) -> Tensor:
    return x if p == 0 or training is False else ops.dropout(x, p)


@translates("bernoulli.p")
def bernoulli(n: Use, x: Tensor, p: float, *_: Any) -> Tensor:
    """The mask of Dropout2d and of stochastic depth. Evaluation gives its mean."""
    require(n.result.is_floating_point(), "of integers")
    return ops.dropout(ops.ones_like(x), 1 - p) * p


@translates("scaled_dot_product_attention", is_layer=True, sees_constants=True)
def attention(n: Use, q: Any, k: Any, v: Any, mask: Any, p: float, causal: bool, *rest: Any) -> Any:
    """A constant mask that is causal or hides nothing is dropped, so flash attention applies."""
    scale = rest[0]
    require(scale != 0, "a scale of 0")
    if isinstance(mask, torch.Tensor):
        seen = mask if mask.dtype == torch.bool else mask == 0
        hidden = ~mask if mask.dtype == torch.bool else mask == -math.inf
        later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        if seen.all():
            mask = None
        elif torch.where(later, hidden, seen).all():
            mask, causal = None, True
    q, k, v, mask = map(n.tensor, (q, k, v, mask))
    return ops.scaled_dot_product_attention(q, k, v, mask, p, causal, scale)
