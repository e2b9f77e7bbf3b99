"""Initializers, which give parameters their first values.

A value depends on the graph's seed, the parameter's name and the element's place, and on nothing
else.
"""

from shardwright import _checks, _core
from shardwright._handle import Handle as _Handle

__all__ = ["Initializer", "constant", "normal", "ones", "uniform", "zeros"]


class Initializer(_Handle[_core.Initializer]):
    """What the functions of this module give, and `Graph.parameter` takes as `init`."""

    _text: str

    def __init__(self) -> None:
        raise TypeError("an Initializer comes from a function of sw.init, such as normal(0.02)")

    def __repr__(self) -> str:
        return self._text


def _make(handle: _core.Initializer, text: str) -> Initializer:
    made = object.__new__(Initializer)
    made._handle, made._text = handle, text
    return made


def constant(value: float) -> Initializer:
    """Every element is `value`."""
    return _make(_core.init_constant(_checks.real(value, "value")), f"constant({value})")


def zeros() -> Initializer:
    """Every element is 0."""
    return constant(0)


def ones() -> Initializer:
    """Every element is 1."""
    return constant(1)


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    """Uniform from `low` up to `high`."""
    low, high = _checks.real(low, "low"), _checks.real(high, "high")
    if low > high:
        raise ValueError(f"low, {low}, must not be above high, {high}")
    return _make(_core.init_uniform(low, high), f"uniform({low}, {high})")


def normal(stddev: float = 1.0, mean: float = 0.0) -> Initializer:
    """Normal, with that standard deviation and mean."""
    stddev, mean = _checks.real(stddev, "stddev"), _checks.real(mean, "mean")
    if stddev < 0:
        raise ValueError(f"stddev must be at least 0, not {stddev}")
    return _make(_core.init_normal(stddev, mean), f"normal({stddev}, mean={mean})")
