"""Reductions, running sums and the largest elements."""

import functools
import math
from typing import Any

from shardwright import onnx, ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, translates


def _axes(x: Tensor, dims: Any) -> Any:
    """PyTorch takes an empty list for all, and lets a scalar have a dimension 0."""
    return None if x.ndim == 0 or dims == [] else dims


def _reduce(
    function: Any, converts: bool, n: Use, x: Tensor, dims: Any = None, keep: bool = False, *_: Any
) -> Any:
    return function(n.typed(x) if converts else x, _axes(x, dims), keep)


def _reduce_all(function: Any, n: Use, x: Tensor, *_: Any) -> Any:
    return function(n.typed(x))


for _names, _function, _converts in (
    ("sum.dim_IntList", ops.sum, True),
    ("mean.dim", ops.mean, True),
    ("prod.dim_int", ops.prod, True),
    ("logsumexp", ops.logsumexp, True),
    ("amax", ops.amax, False),
    ("amin", ops.amin, False),
    ("any any.dim any.dims", ops.any, False),
    ("all all.dim all.dims", ops.all, False),
    ("argmax", ops.argmax, False),
    ("argmin", ops.argmin, False),
):
    translates(_names)(functools.partial(_reduce, _function, _converts))
for _names in ("sum", "mean", "prod", "max", "min"):
    translates(_names)(functools.partial(_reduce_all, getattr(ops, _names)))


def _extreme(find: Any, n: Use, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """Only the element whose index is given gets the gradient."""
    indices = find(x, dim, True)
    both = [ops.gather_elements(x, dim, indices), indices]
    return both if keep else [ops.squeeze(one, dim) for one in both]


translates("max.dim")(functools.partial(_extreme, ops.argmax))
translates("min.dim")(functools.partial(_extreme, ops.argmin))


@translates("var.correction")
def variance(n: Use, x: Tensor, dims: Any, correction: Any, keep: bool) -> Tensor:
    return ops.var(x, _axes(x, dims), keep, 1 if correction is None else correction)


@translates("var_mean.correction")
def variance_and_mean(n: Use, x: Tensor, dims: Any, correction: Any, keep: bool) -> list[Tensor]:
    return [variance(n, x, dims, correction, keep), ops.mean(x, _axes(x, dims), keep)]


@translates("std.correction")
def deviation(n: Use, x: Tensor, dims: Any, correction: Any, keep: bool) -> Tensor:
    """Where all the elements are equal its gradient is 0, and not that of a square root."""
    var = variance(n, x, dims, correction, keep)
    return ops.where(var == 0, 0, ops.sqrt(ops.where(var == 0, 1, var)))


@translates("std_mean.correction")
def deviation_and_mean(n: Use, x: Tensor, dims: Any, correction: Any, keep: bool) -> list[Tensor]:
    return [deviation(n, x, dims, correction, keep), ops.mean(x, _axes(x, dims), keep)]


@translates("linalg_vector_norm")
def norm(n: Use, x: Tensor, p: float, dims: Any, keep: bool, *_: Any) -> Tensor:
    if p == 0:
        return ops.sum(x != 0, _axes(x, dims), keep)
    if p == -math.inf:
        return ops.amin(ops.abs(x), _axes(x, dims), keep)
    return ops.norm(n.typed(x), p, _axes(x, dims), keep)


@translates("cumsum")
def running_sum(n: Use, x: Tensor, dim: int, *_: Any) -> Tensor:
    return ops.cumsum(n.typed(x), dim)


@translates("cumprod")
def running_product(n: Use, x: Tensor, dim: int, *_: Any) -> Any:
    return onnx.apply("CumProd", n.typed(x), n.graph.constant(dim))


@translates("topk")
def top(n: Use, x: Tensor, k: int, dim: int, largest: bool, *_: Any) -> Any:
    if largest:
        return ops.topk(x, k, dim)
    return onnx.apply("TopK", x, n.graph.constant([k]), outputs=2, axis=dim, largest=0)


@translates("sort")
def sort(n: Use, x: Tensor, dim: int, descending: bool) -> Any:
    return top(n, x, x.shape[dim], dim, descending)
