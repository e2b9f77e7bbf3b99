"""Matmuls of matrices that are sharded in blocks over a grid of ranks, which fill it row by row.

They take a graph's tensors, or arrays, whose ranks are threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from shardwright import _checks, _core, _eager
from shardwright._graph import Tensor
from shardwright._location import here, located


@located
def _matmul(function: Callable[..., _core.Tensor], a: Any, b: Any, grid: Sequence[int]) -> Any:
    sizes = _checks.shape(grid, "grid")
    if len(sizes) != 2:
        raise ValueError(f"a grid is (rows, columns), not {grid}")

    def marked(x: Tensor, y: Tensor) -> Tensor:
        return x.graph._tensor(function(x._handle, y._handle, sizes, here()))

    return _eager.apply(marked, (a, b), math.prod(sizes))


def pgemm(a: Any, b: Any, grid: Sequence[int]) -> Any:
    """a @ b. Each rank gathers its row of a's blocks and its column of b's, and keeps one block."""
    return _matmul(_core.pgemm, a, b, grid)


def pgemv(a: Any, x: Any, grid: Sequence[int]) -> Any:
    """a @ x. Each row of ranks sums its blocks' products, and keeps a part of the result."""
    return _matmul(_core.pgemv, a, x, grid)
