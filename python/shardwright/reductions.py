"""Reductions written as C expressions, and NumPy's. docs/reductions.md is their manual."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright import _borrow, _checks, _core, _dtype, _primitive
from shardwright._graph import Tensor
from shardwright._location import located

Axes = int | Sequence[int] | None
Routine = Sequence[str | None]


class ReductionFunc:
    """A function of an array, or of a graph's tensor. `create_reduction_func` makes one."""

    def __init__(self, name: str, make: Callable[[], _core.ReductionFunc]) -> None:
        self.name, self._make = name, make

    @functools.cached_property
    def _handle(self) -> _core.ReductionFunc:
        return self._make()

    @located
    def primitive(
        self, axis: Axes = None, dtype: Any = None, keepdims: bool = False, **parameters: float
    ) -> _primitive.Primitive:
        """Returns a primitive to mark and apply to a tensor. Any dimension can be sharded."""
        return _primitive.of(self._handle.primitive(_options(axis, dtype, keepdims, parameters)))

    @located
    def __call__(
        self,
        a: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        **parameters: float,
    ) -> Any:
        if isinstance(a, Tensor):
            if out is not None:
                raise TypeError(f"{self.name}: out is for arrays, and a graph's tensor has no data")
            return self.primitive(axis, dtype, keepdims, **parameters)(a)
        options = _options(axis, dtype, keepdims, parameters)
        x = _borrow.to_read(a, "the array", dense=False)
        made, shape = self._handle.result_of(x, options)
        if out is None and x.gpu >= 0:
            out = _core.empty_on_gpu(x.gpu, made, shape)
        if _borrow.is_foreign(out):
            self._handle.run(x, options, _borrow.foreign(out, writable=True))
            return out
        if out is not None and _checks.instance(out, _numpy().ndarray, "out").shape != tuple(shape):
            raise ValueError(f"{self.name}: out has the shape {out.shape}, not {tuple(shape)}")
        # `out` may be a part of `a`, so it is written last.
        result = _numpy().empty(shape, "float32" if made.name == "bfloat16" else made.name)
        target = _borrow.Result(result, made, "the result")
        self._handle.run(x, options, target.memory)
        target.finish()
        if out is None:
            return result if shape else result[()]
        _numpy().copyto(out, result, casting="same_kind")
        return out

    def __repr__(self) -> str:
        return f"<reduction {self.name!r}>"


def _numpy() -> Any:
    import numpy as np

    return np


def _options(
    axis: object, dtype: object, keepdims: object, parameters: Mapping[str, object]
) -> _core.ReduceOptions:
    return _core.ReduceOptions(
        None if axis is None else _checks.shape(axis, "axis"),
        None
        if dtype is None
        else _dtype.to_core(_LETTERS.get(dtype, dtype) if isinstance(dtype, str) else dtype),
        _checks.flag(keepdims, "keepdims"),
        {name: _checks.real(value, name, finite=False) for name, value in parameters.items()},
    )


_NAMES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 int64 uint64"
_NAMES += " float16 bfloat16 float32 float64"
_LETTERS = dict(zip("?bBhHiIlLqQeEfd", _NAMES.split(), strict=True))


def _routine(given: object) -> list[str | None]:
    parts = [None] * 4 if given is None else _checks.items(given, "a routine")
    if len(parts) != 4:
        raise ValueError(
            "a routine is (map, combine, final map, accumulator type), each text or None"
        )
    return [
        None if part is None else _checks.instance(part, str, "each part of a routine")
        for part in parts
    ]


def _signature(given: object) -> tuple[str, list[str | None]]:
    pair = [given, None] if isinstance(given, str) else _checks.items(given, "a signature")
    if len(pair) != 2:
        raise ValueError('a signature is as in "f->d", or a pair of that and a routine')
    return _checks.text(pair[0], "a signature"), _routine(pair[1])


def _identity(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return "{" + ", ".join(_identity(part) for part in value) + "}"
    if isinstance(value, numbers.Integral) or _checks.is_numpy(value, "bool_"):
        return str(int(value))  # type: ignore[call-overload]
    number = _checks.real(value, "the identity", finite=False)
    return "NAN" if math.isnan(number) else repr(number)


@located
def create_reduction_func(
    name: str,
    signatures: Sequence[str | tuple[str, Routine]],
    routine: Routine | None = None,
    identity: object = None,
    preamble: str = "",
    *,
    parameters: Mapping[str, float] | None = None,
) -> ReductionFunc:
    """Gives `f(a, axis=None, dtype=None, out=None, keepdims=False)`.

    A routine is four C texts: the map, of `in0`; the combination, of `a` and `b`; the final
    map, `out0 = ...`; and the accumulator's type. `preamble` may define functions for them.
    `parameters` are further keywords of `f`, with their defaults, which they see as doubles.
    """
    listed = (
        [signatures] if isinstance(signatures, str) else _checks.items(signatures, "signatures")
    )
    defaults = _checks.mapping(parameters or {}, "parameters")
    handle = _core.ReductionFunc(
        _checks.text(name, "name"),
        list(map(_signature, listed)),
        _routine(routine),
        None if identity is None else _identity(identity),
        _checks.instance(preamble, str, "preamble"),
        {
            _checks.text(key, "a parameter"): _checks.real(value, key, finite=False)
            for key, value in defaults.items()
        },
    )
    return ReductionFunc(name, lambda: handle)


class _Variance(ReductionFunc):
    def __call__(  # type: ignore[override]
        self,
        a: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        return super().__call__(a, axis, dtype, out, keepdims, ddof=ddof)


def _builtin(name: str, kind: type[ReductionFunc] = ReductionFunc) -> ReductionFunc:
    return kind(name, functools.partial(_core.ReductionFunc.named, name))


all, any, sum, prod = map(_builtin, ("all", "any", "sum", "prod"))
mean, count_nonzero, nanmean = map(_builtin, ("mean", "count_nonzero", "nanmean"))
nanvar, nanstd = _builtin("nanvar", _Variance), _builtin("nanstd", _Variance)
