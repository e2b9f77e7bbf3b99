"""LAPACK's routines, of a graph's tensors or of arrays. Pivots count from 0, as SciPy's do."""

from typing import Any

from shardwright import _eager, ops


def getrf(a: Any) -> Any:
    """(lu, pivots), as `scipy.linalg.lu_factor` gives them."""
    return _eager.apply(ops.getrf, (a,))


def getrs(lu: Any, pivots: Any, b: Any) -> Any:
    return _eager.apply(ops.getrs, (lu, pivots, b))


def getri(lu: Any, pivots: Any) -> Any:
    return _eager.apply(ops.getri, (lu, pivots))


def potrf(a: Any) -> Any:
    """Its lower half is Cholesky's factor, and its upper half is a's."""
    return _eager.apply(ops.potrf, (a,))
