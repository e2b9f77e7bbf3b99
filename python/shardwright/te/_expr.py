"""Scalar expressions."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from shardwright import _checks, _core, _dtype
from shardwright._location import located

ExprLike: TypeAlias = "Expr | float"


def _operator(name: str, *, reflected: bool = False) -> Callable[["Expr", ExprLike], "Expr"]:
    return lambda self, other: call(name, other, self) if reflected else call(name, self, other)


class Expr:
    """One element. Types meet as those of graph tensors do, and a number takes the other side's."""

    __array_ufunc__ = None

    def __init__(self, handle: _core.Expr) -> None:
        self._handle = handle

    @property
    def dtype(self) -> _dtype.DType:
        return _dtype.DType(self._handle.dtype.name)

    @located
    def astype(self, dtype: _dtype.DTypeLike) -> "Expr":
        return Expr(self._handle.astype(_dtype.to_core(dtype)))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = (
        _operator("floor_divide"),
        _operator("floor_divide", reflected=True),
    )
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Expr":
        return call("negative", self)

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return call("abs", self)

    def __invert__(self) -> "Expr":
        return call("invert", self)

    @located
    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an expression is neither true nor false until it runs. Use te.if_then_else, te.all, "
            "te.any and te.maximum in place of Python's if, and, or and max"
        )

    def __repr__(self) -> str:
        return f"<te.Expr of {self.dtype}>"


class Bound(int):
    @property
    def val(self) -> int:
        return int(self)


@dataclasses.dataclass(frozen=True)
class Range:
    start: Bound
    end: Bound


class Axis(Expr):
    """An index of a tensor, of a reduction, or of a loop."""

    _handle: _core.Axis

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def range(self) -> Range:
        """Starts at 0. After `lower`, it is as long as the loop that was inferred."""
        return Range(Bound(0), Bound(self._handle.extent))

    def __repr__(self) -> str:
        return f"<te.Axis {self.name!r} of {self._handle.extent}>"


def to_core(value: Any) -> _core.Expr:
    if isinstance(value, Expr):
        return value._handle
    if isinstance(value, bool) or _checks.is_numpy(value, "bool_"):
        return _core.Expr.number(bool(value))
    if not isinstance(value, numbers.Real):
        _checks.refuse(value, "an operand", "an expression or a number, such as A[i]")
    return _core.Expr.number(int(value) if isinstance(value, numbers.Integral) else float(value))


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def axes_of(given: object) -> list[_core.Axis]:
    return [_checks.instance(axis, Axis, "an axis")._handle for axis in as_tuple(given)]


@located
def call(name: str, *args: ExprLike) -> Expr:
    return Expr(_core.Expr.call(name, list(map(to_core, args))))


@located
def const(value: float, dtype: _dtype.DTypeLike = "float32") -> Expr:
    """A number of that type, whatever it meets."""
    return Expr(to_core(value)).astype(dtype)


@located
def if_then_else(condition: ExprLike, if_true: ExprLike, if_false: ExprLike) -> Expr:
    """A read in a branch need only be in bounds where that branch is taken."""
    return Expr(_core.Expr.select(to_core(condition), to_core(if_true), to_core(if_false)))


def _joined(name: str, conditions: Sequence[Any], *, of_none: bool) -> Expr:
    result = Expr(to_core(of_none))
    for condition in (each for given in conditions for each in as_tuple(given)):
        result = call(name, result, condition)
    return result


def all(*conditions: ExprLike) -> Expr:
    return _joined("logical_and", conditions, of_none=True)


def any(*conditions: ExprLike) -> Expr:
    return _joined("logical_or", conditions, of_none=False)


@located
def reduce_axis(extent: int | tuple[int, int], name: str = "k") -> Axis:
    """An index to reduce over: of `extent` steps, or from the first of a pair up to the second."""
    ends = [_checks.integer(end, "the extent") for end in as_tuple(extent)]
    if len(ends) not in (1, 2):
        _checks.refuse(extent, "the extent", "an int or a pair")
    return Axis(
        _core.Axis.reduced(ends[0] if len(ends) == 2 else 0, ends[-1], _checks.text(name, "name"))
    )


@located
def reduce_sum(expr: ExprLike, axis: Axis | Sequence[Axis]) -> Expr:
    return Expr(_core.Expr.reduce("sum", to_core(expr), axes_of(axis)))


@located
def reduce_max(expr: ExprLike, axis: Axis | Sequence[Axis]) -> Expr:
    return Expr(_core.Expr.reduce("max", to_core(expr), axes_of(axis)))


@located
def reduce_min(expr: ExprLike, axis: Axis | Sequence[Axis]) -> Expr:
    return Expr(_core.Expr.reduce("min", to_core(expr), axes_of(axis)))


def comm_reducer(combine: Callable[[Any, Any], Any], identity: Any) -> Callable[..., Any]:
    """A function like `reduce_sum`, of one value or of a tuple.

    `combine` makes one of two, and must be associative and commutative. `identity` is a number or a
    tuple of them, or a function that gives those from the values' types.
    """

    @located
    def reduce(values: Any, axis: Axis | Sequence[Axis]) -> Any:
        def shaped(handles: Sequence[_core.Expr]) -> Any:
            return (
                tuple(map(Expr, handles)) if isinstance(values, list | tuple) else Expr(handles[0])
            )

        def handles(given: object) -> list[_core.Expr]:
            return list(map(to_core, as_tuple(given)))

        types = [Expr(handle).dtype for handle in handles(values)]
        first = handles(identity(*types) if callable(identity) else identity)
        return shaped(
            _core.Expr.fold(
                lambda a, b: handles(combine(shaped(a), shaped(b))),
                first,
                handles(values),
                axes_of(axis),
            )
        )

    return reduce
