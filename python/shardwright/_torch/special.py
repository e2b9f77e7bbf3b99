"""Functions whose usual formula loses their value or their gradient at some points.

Where a branch of a `where` could be infinite, its input is replaced too. Otherwise the gradient of
the branch that is not taken would be 0 times infinity.
"""

import math
from collections.abc import Callable
from typing import Any

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, converted, translates

# From here on 1 - erf(x) keeps under 13 digits, and this many terms of the fraction keep more.
ERFC_TAIL, ERFC_TERMS = 2.5, 14


@translates("erfc")
def erfc(n: Use, x: Tensor) -> Tensor:
    """The tail is the even part of Laplace's continued fraction."""
    x = converted(x, "float64")
    is_tail = x > ERFC_TAIL
    # Past 30 the result is 0, and the square must stay finite.
    far = ops.where(is_tail, ops.clip(x, None, 30), ERFC_TAIL)
    square = ops.square(far)
    fraction = square + (2 * ERFC_TERMS + 0.5)
    for k in range(ERFC_TERMS, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    tail = ops.exp(-square) * far / (fraction * math.sqrt(math.pi))
    return ops.where(is_tail, tail, 1 - ops.erf(x))


def _times_log(log: Callable[[Tensor], Tensor], pole: float, x: Tensor, y: Tensor) -> Tensor:
    """It is 0 where x is 0, but keeps its slope in x there if the logarithm exists."""
    return x * log(ops.where((x == 0) & (y <= pole), pole + 1, y))


@translates("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(n: Use, x: Any, y: Any) -> Tensor:
    return _times_log(ops.log, 0, n.typed(x), n.typed(y))


@translates("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar")
def xlog1py(n: Use, x: Any, y: Any) -> Tensor:
    return _times_log(ops.log1p, -1, n.typed(x), n.typed(y))


@translates("sinc")
def sinc(n: Use, x: Tensor) -> Tensor:
    angle = ops.where(x == 0, 1, n.typed(x)) * math.pi
    return ops.where(x == 0, 1, ops.sin(angle) / angle)


@translates("logit")
def logit(n: Use, x: Tensor, eps: float | None) -> Tensor:
    """Unlike clamp, it has a gradient on its bounds."""
    x = n.typed(x)
    if eps is not None and eps >= 0:
        x = ops.where(x < eps, eps, ops.where(x > 1 - eps, 1 - eps, x))
    return ops.log(x / (1 - x))
