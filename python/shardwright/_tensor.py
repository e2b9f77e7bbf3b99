"""A value in a graph."""

import math
from collections.abc import Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from shardwright import _arrays, _checks, _core, _layout
from shardwright._dtype import DType
from shardwright._location import here, located
from shardwright._methods import Methods

if TYPE_CHECKING:
    from shardwright._graph import Graph
    from shardwright._primitive import Primitive

_NO_VALUE = "it has no value until the graph runs, as in sw.forward([tensor], feeds)"


class Tensor(Methods):
    """A value in a graph: a shape and a type, and no data. Graphs and ops make them."""

    # NumPy then leaves `array + tensor` to the tensor.
    __array_ufunc__ = None

    def __init__(self) -> None:
        raise TypeError("a Tensor comes from an op, or from Graph.input, parameter or constant")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.shape)

    @property
    def ndim(self) -> int:
        return len(self._handle.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._handle.shape)

    @property
    def dtype(self) -> DType:
        return DType(self._handle.dtype.name)

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def graph(self) -> "Graph":
        return self._graph

    @property
    def primitive(self) -> "Primitive":
        """The primitive that made this tensor, to be marked."""
        return self._graph._primitive(self._handle.primitive)

    @property
    def T(self) -> "Tensor":
        """The tensor with its dimensions reversed."""
        return self.transpose()

    @located
    def shard(self, strategy: "_layout.ShardingLike | _layout.StrategyLike | None") -> Self:
        """Says how a parameter, a buffer or an input lies: `(2, 1)`, or what a Layout gives."""
        if not self._handle.is_source:
            raise TypeError(
                f'"{self.name}" is the result of an op, and only a parameter, a buffer or an input '
                "has shard. Mark the op instead, as in tensor.primitive.shard(in_strategy)"
            )
        given: Any = strategy
        is_list = isinstance(given, list | tuple) and len(given) > 0
        is_strategy = is_list and isinstance(given[0], list | tuple | _layout.Sharding)
        self.primitive.shard(given if is_strategy or given is None else (given,))
        return self

    @located
    def __getitem__(self, key: object) -> "Tensor":
        """Indexes as NumPy does, by integers, slices, `...`, None, and tensors of integers."""
        subscripts = [self._subscript(one) for one in (key if isinstance(key, tuple) else (key,))]
        return self._graph._tensor(self._handle.index(subscripts, here()))

    def _subscript(self, key: Any) -> "int | _core.Slice | _core.Tensor | EllipsisType | None":
        if key is None or isinstance(key, EllipsisType):
            return key
        if isinstance(key, Tensor):
            return key._handle
        if isinstance(key, slice):
            step = _bound(key.step)
            return _core.Slice(_bound(key.start), _bound(key.stop), 1 if step is None else step)
        if isinstance(key, list | tuple) or _arrays.is_array(key):
            return self._graph.constant(key)._handle
        return _checks.integer(key, "an index that is not a slice, ..., None or a tensor")

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __hash__(self) -> int:
        return object.__hash__(self)

    @located
    def __bool__(self) -> NoReturn:
        raise TypeError(
            f'the tensor "{self.name}" is neither true nor false: {_NO_VALUE}. '
            "Use ops.where to choose by a condition, and `is` to tell tensors apart"
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f'the tensor "{self.name}" is not an array: {_NO_VALUE}')

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def _bound(value: object) -> int | None:
    """A slice may reach past any size, as Python's do."""
    if value is None:
        return None
    if type(value) is int:
        return max(-(2**62), min(value, 2**62))
    return _checks.integer(value, "each part of a slice")


def tensors(value: object, what: str) -> list[Tensor]:
    """One tensor, or a list of them."""
    found = value if isinstance(value, list | tuple) else [value]
    return [_checks.instance(tensor, Tensor, f"each of {what}") for tensor in found]
