"""Validates arguments, and converts them for the core. `what` names the argument in the error."""

import math
import numbers
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

PathLike: TypeAlias = str | os.PathLike[str]
ShapeLike: TypeAlias = int | Sequence[int]

T = TypeVar("T")


def refuse(value: object, what: str, wanted: str) -> NoReturn:
    given = "None" if value is None else type(value).__name__
    raise TypeError(f"{what} must be {wanted}, not {given}")


def is_numpy(value: object, kind: str) -> bool:
    """Whether it is a `numpy.<kind>`, without importing NumPy."""
    return isinstance(value, getattr(sys.modules.get("numpy"), kind, ()))


def instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        refuse(value, what, f"a {kind.__name__}")
    return value


def integer(value: Any, what: str, bits: int = 64, *, signed: bool = True) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(value, what, "an int")
    whole = operator.index(value)
    low, power = (-(1 << bits - 1), bits - 1) if signed else (0, bits)
    if not low <= whole < 1 << power:
        raise ValueError(f"{what} must be from {f'-2**{power}' if low else 0} to 2**{power} - 1")
    return whole


def real(value: Any, what: str, *, finite: bool = True) -> float:
    if not isinstance(value, numbers.Real):
        refuse(value, what, "a number")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{what} is too large for a float") from None
    if finite and not math.isfinite(number):
        raise ValueError(f"{what} must be finite, not {number}")
    return number


def flag(value: object, what: str) -> bool:
    if not (isinstance(value, bool) or is_numpy(value, "bool_")):
        refuse(value, what, "True or False")
    return bool(value)


def text(value: object, what: str) -> str:
    string = instance(value, str, what)
    if "\0" in string or string.encode(errors="ignore").decode() != str.__str__(string):
        raise ValueError(f"{what} must be text with no NUL and no lone surrogate")
    return string


def path(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        refuse(value, what, "a path")
    return text(os.fsdecode(value), what)


def items(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        refuse(value, what, "a tuple or a list")
    return list(value)


def mapping(value: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(value, what, "a dict")
    return value


def shape(value: Any, what: str = "shape") -> list[int]:
    if is_numpy(value, "ndarray") and value.ndim == 1:
        value = list(value)
    sizes = [value] if isinstance(value, numbers.Integral) else items(value, what)
    return [integer(size, f"each size in {what}") for size in sizes]
