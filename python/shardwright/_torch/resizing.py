"""Interpolation, as PyTorch's CPU kernels do it.

Some of them disregard a scale factor that keeps or doubles the size, and the forward and backward
kernels do not agree on when. A module must train as it does there, so each is followed.
"""

import functools
from typing import Any

import torch

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, translates


def _with_gradient_of(carrier: Tensor, value: Tensor) -> Tensor:
    return ops.detach(value) + ops.where(ops.isfinite(carrier), carrier - ops.detach(carrier), 0)


def _filtered(mode: str, antialias: bool, n: Use, x: Tensor, size: Any, *rest: Any) -> Tensor:
    corners, scales = rest
    y = ops.interpolate(x, size, scales, mode, corners, antialias)
    is_copy_backward = mode == "cubic" and not antialias and y.shape == x.shape
    return _with_gradient_of(x, y) if is_copy_backward else y


@torch.inference_mode(False)
@torch.enable_grad()
def _picks(picture: tuple[int, ...], dim: int, dtype: Any, *how: Any) -> list[list[int]]:
    """The positions along `dim` that PyTorch reads, and those to which it sends gradients.

    Its kernels round in ways of their own, so this resizes a picture of positions to find out.
    """

    def lines(x: Any) -> Any:
        return x.detach().movedim(dim, 0).flatten(1)

    column = [-1 if one == dim else 1 for one in range(len(picture))]
    positions = torch.arange(picture[dim], dtype=dtype).view(column).expand(picture)
    positions = positions.contiguous().requires_grad_()
    resized = torch.nn.functional.interpolate(positions, *how)
    (reads,) = torch.autograd.grad(resized.sum(), positions)
    counts = lines(reads).long().sum(1) // lines(resized).shape[1]
    return [lines(resized)[:, 0].long().tolist(), torch.repeat_interleave(counts).tolist()]


def _nearest(mode: str, n: Use, x: Tensor, size: Any, scales: Any) -> Tensor:
    picture = (1, 1, *x.shape[2:])
    dtype = torch.promote_types(n.result.dtype, torch.float32)
    for dim in range(x.ndim - 1, 1, -1):
        forward, backward = _picks(picture, dim, dtype, size, scales, mode)
        y = _selected(n, x, dim, forward)
        is_consistent = forward == backward or not n.result.is_floating_point()
        x = y if is_consistent else _with_gradient_of(_selected(n, x, dim, backward), y)
    return x


def _selected(n: Use, x: Tensor, dim: int, positions: list[int]) -> Tensor:
    if positions == list(range(x.shape[dim])):
        return x
    return ops.index_select(x, dim, n.graph.constant(positions))


def _declare(name: str, function: Any, *settings: Any) -> None:
    translates(f"{name}.vec", is_layer=True)(functools.partial(function, *settings))


for _dims in ("1d", "2d", "3d"):
    _declare(f"upsample_nearest{_dims}", _nearest, "nearest")
    _declare(f"_upsample_nearest_exact{_dims}", _nearest, "nearest-exact")
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    _declare(_name, _filtered, "linear", False)
_declare("upsample_bicubic2d", _filtered, "cubic", False)
_declare("_upsample_bilinear2d_aa", _filtered, "linear", True)
_declare("_upsample_bicubic2d_aa", _filtered, "cubic", True)
