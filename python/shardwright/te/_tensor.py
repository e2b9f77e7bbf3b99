"""Tensors that are given, or that are defined element by element."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shardwright import _checks, _core, _dtype
from shardwright._location import located
from shardwright.te._expr import Axis, Expr, as_tuple, to_core


class Operation:
    """What makes a tensor."""

    def __init__(self, handle: _core.TeTensor) -> None:
        self._handle = handle
        self.name = handle.name
        self.axis = list(map(Axis, handle.axes))
        self.reduce_axis = list(map(Axis, handle.reduce_axes))

    @property
    def input_tensors(self) -> "list[Tensor]":
        return list(map(Tensor, self._handle.inputs))


class Tensor:
    """A symbolic tensor, with no data. `tensor[i, j]` is an expression for one element."""

    def __init__(self, handle: _core.TeTensor) -> None:
        self._handle = handle

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.shape)

    @property
    def ndim(self) -> int:
        return len(self._handle.shape)

    @property
    def dtype(self) -> _dtype.DType:
        return _dtype.DType(self._handle.dtype.name)

    @property
    def op(self) -> Operation:
        return Operation(self._handle)

    @located
    def with_boundary(self, boundary: str | None) -> "Tensor":
        """The same elements. A read outside them gives "zero", or with "clamp" the nearest."""
        name = "refuse" if boundary is None else _checks.text(boundary, "boundary")
        return Tensor(self._handle.with_boundary(name.lower()))

    @located
    def __getitem__(self, subscripts: object) -> Expr:
        return Expr(self._handle.at(list(map(to_core, as_tuple(subscripts)))))

    def __call__(self, *subscripts: object) -> Expr:
        return self[subscripts]

    def __iter__(self) -> NoReturn:
        raise TypeError("a te.Tensor has no data to iterate over")

    def __repr__(self) -> str:
        return f"te.Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def handles_of(given: object, what: str) -> list[_core.TeTensor]:
    """One tensor or operation, or several."""
    for each in as_tuple(given):
        if not isinstance(each, Tensor | Operation):
            _checks.refuse(each, what, "a te.Tensor, such as te.compute gives")
    return [each._handle for each in as_tuple(given)]


@located
def placeholder(
    shape: int | Sequence[int],
    dtype: _dtype.DTypeLike = "float32",
    name: str = "placeholder",
    *,
    boundary: str | None = None,
) -> Tensor:
    handle = _core.TeTensor.placeholder(
        _checks.shape(shape), _dtype.to_core(dtype), _checks.text(name, "name")
    )
    return Tensor(handle).with_boundary(boundary)


@located
def compute(
    shape: int | Sequence[int],
    fcompute: Callable[..., Any],
    name: str = "compute",
    *,
    dtype: "_dtype.DTypeLike | None" = None,
    boundary: str | None = None,
) -> Any:
    """The tensor whose element at (i, j) is `fcompute(i, j)`. A tuple gives a tuple of them."""
    sizes, signature = _checks.shape(shape), inspect.signature(fcompute)
    try:
        signature.bind(*sizes)
    except TypeError:
        raise TypeError(
            f"fcompute{signature} must take an index for each dimension of {tuple(sizes)}"
        ) from None
    names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    is_tuple = False

    def elements(axes: Sequence[_core.Axis]) -> list[_core.Expr]:
        nonlocal is_tuple
        given = fcompute(*map(Axis, axes))
        is_tuple = isinstance(given, list | tuple)
        handles = list(map(to_core, as_tuple(given)))
        return handles if dtype is None else [h.astype(_dtype.to_core(dtype)) for h in handles]

    made = _core.TeTensor.compute(sizes, elements, _checks.text(name, "name"), names)
    tensors = tuple(Tensor(handle).with_boundary(boundary) for handle in made)
    return tensors if is_tuple else tensors[0]
