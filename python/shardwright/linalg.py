"""Linear algebra on the last two dimensions, of a graph's tensors or of arrays.

A matrix that is singular or indefinite raises `sw.Error` when it is met.
"""

from collections.abc import Sequence
from typing import Any

from shardwright import _checks, _eager, ops
from shardwright._graph import Tensor
from shardwright._location import located


def cholesky(a: Any) -> Any:
    """The lower triangular L with L @ L.T = a."""
    return _eager.apply(ops.cholesky, (a,))


def solve(a: Any, b: Any) -> Any:
    """The x with a @ x = b."""
    return _eager.apply(ops.solve, (a, b))


def inv(a: Any) -> Any:
    return _eager.apply(ops.inv, (a,))


@located
def tensordot(a: Any, b: Any, axes: int | Sequence[int | Sequence[int]] = 2) -> Any:
    """Sums over a's last and b's first `axes` dimensions, or over a pair of lists of axes."""

    def contract(x: Tensor, y: Tensor) -> Tensor:
        if not isinstance(axes, list | tuple):
            count = _checks.integer(axes, "axes")
            if not 0 <= count <= min(x.ndim, y.ndim):
                raise ValueError(f"axes must be from 0 to {min(x.ndim, y.ndim)}, not {count}")
            return ops.TensorDot(list(range(-count, 0)), list(range(count)))(x, y)
        if len(axes) != 2:
            raise ValueError("axes must be a count, or a pair: the axes of a, and those of b")
        return ops.TensorDot(_checks.shape(axes[0], "axes"), _checks.shape(axes[1], "axes"))(x, y)

    return _eager.apply(contract, (a, b))
