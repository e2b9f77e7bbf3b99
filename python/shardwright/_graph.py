"""A model for one device: a graph and its tensors, each of which refers to the other."""

import contextlib
import math
import numbers
import weakref
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, NoReturn, Self

from shardwright import _arrays, _checks, _core, _dtype, _layout, _primitive
from shardwright._arrays import ArrayLike
from shardwright._checks import PathLike, ShapeLike
from shardwright._dtype import DType, DTypeLike
from shardwright._handle import Handle
from shardwright._layer import Layer
from shardwright._location import here, located
from shardwright._methods import Methods
from shardwright._primitive import Primitive
from shardwright.init import Initializer
from shardwright.init import constant as constant_init

_NO_VALUE = "it has no value until the graph runs, as in sw.forward([tensor], feeds)"
_alive: "weakref.WeakValueDictionary[int, Graph]" = weakref.WeakValueDictionary()


class Tensor(Methods):
    """A value in a graph: a shape and a type, and no data. Graphs and ops make them."""

    # NumPy then leaves `array + tensor` to the tensor.
    __array_ufunc__ = None
    _graph: "Graph"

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
    def primitive(self) -> Primitive:
        """The primitive that made this tensor, to be marked."""
        return _primitive.of(self._handle.primitive)

    @property
    def T(self) -> "Tensor":
        """The tensor with its dimensions reversed."""
        return self.transpose()

    @located
    def shard(self, strategy: "_layout.ShardingLike | _layout.StrategyLike | None") -> Self:
        """Shards a parameter, a buffer or an input: by `(2, 1)`, or by what a Layout gives."""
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


class Graph(Handle[_core.Graph]):
    """A model for one device: inputs, parameters, and the primitives applied to them."""

    @located
    def __init__(self, seed: int = 0) -> None:
        """`seed` decides the first weights and the dropout masks."""
        self._adopt(_core.Graph(_checks.integer(seed, "seed", signed=False)))

    def _adopt(self, handle: _core.Graph) -> Self:
        self._handle = handle
        self._tensors = weakref.WeakValueDictionary[int, Tensor]()
        self._primitives: dict[int, object] = {}  # Keeps those that were applied alive.
        _alive[handle.identity] = self
        return self

    def _tensor(self, handle: _core.Tensor) -> Tensor:
        """Returns the one Tensor of a value, so that `is` and hashing tell tensors apart."""
        tensor = self._tensors.get(handle.number)
        if tensor is None:
            tensor = object.__new__(Tensor)
            tensor._handle, tensor._graph = handle, self
            tensor = self._tensors.setdefault(handle.number, tensor)
        return tensor

    @property
    def seed(self) -> int:
        return self._handle.seed

    @located
    def input(
        self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32", batch_dim: int | None = 0
    ) -> Tensor:
        """A tensor that is fed in each step.

        Data parallelism shards `batch_dim`, and gradient accumulation splits it into micro-batches.
        """
        name, sizes = _checks.text(name, "name"), _checks.shape(shape)
        dim = None if batch_dim is None else _checks.integer(batch_dim, "batch_dim", 32)
        return self._tensor(self._handle.input(name, sizes, _dtype.to_core(dtype), dim, here()))

    @located
    def parameter(
        self,
        name: str,
        shape: "ShapeLike | ArrayLike | None" = None,
        init: "Initializer | ArrayLike | None" = None,
        trainable: bool = True,
        *,
        dtype: "DTypeLike | None" = None,
    ) -> Tensor:
        """A weight. `init` is from `sw.init`, a number, or an array. The default dtype is float32.

        An array gives its dtype too, and may stand in the shape's place.
        """
        name, trainable = _checks.text(name, "name"), _checks.flag(trainable, "trainable")
        if isinstance(init, numbers.Real) and not _checks.is_numpy(init, "generic"):
            init = constant_init(float(init))
        if isinstance(init, Initializer):
            sizes = _checks.shape(shape)
            kind = _dtype.to_core("float32" if dtype is None else dtype)
            made = self._handle.parameter(name, sizes, kind, init._handle, trainable, here())
        else:
            is_list = isinstance(shape if init is None else init, list | tuple)
            dtype = "float32" if is_list and dtype is None else dtype
            value = _first_value(f'the parameter "{name}"', shape, init, dtype)
            made = self._handle.given_parameter(name, value, trainable, here())
        return self._tensor(made)

    @located
    def buffer(
        self,
        name: str,
        shape: "ShapeLike | ArrayLike | None" = None,
        init: "Initializer | ArrayLike | None" = None,
        dtype: "DTypeLike | None" = None,
    ) -> Tensor:
        """A tensor that lasts from step to step and has no gradient, such as a running mean.

        Its first value is given as a parameter's is, but is not random. `ops.Assign` changes it.
        """
        name = _checks.text(name, "name")
        if isinstance(init, Initializer):
            if init._handle.constant is None:
                raise ValueError(f'the buffer "{name}" needs a constant or an array, not {init}')
            init = init._handle.constant
        if dtype is None and type(init) in (int, float) and shape is not None:
            dtype = "float32"
        value = _first_value(f'the buffer "{name}"', shape, init, dtype)
        return self._tensor(self._handle.buffer(name, value, here()))

    @located
    def constant(self, value: ArrayLike, dtype: "DTypeLike | None" = None) -> Tensor:
        """A fixed tensor, stored with the graph. Python's floats give float32."""
        return self._tensor(self._handle.constant(_literal(value, "a constant", dtype), here()))

    @located
    def full(self, shape: ShapeLike, value: float, dtype: DTypeLike = "float32") -> Tensor:
        """A tensor whose every element is `value`."""
        sizes, number = _checks.shape(shape), _checks.real(value, "value", finite=False)
        return self._tensor(self._handle.full(sizes, number, _dtype.to_core(dtype), here()))

    @located
    def arange(self, count: int, dtype: DTypeLike = "int64") -> Tensor:
        """A tensor of 0, 1, ..., count - 1."""
        count = _checks.integer(count, "count")
        return self._tensor(self._handle.arange(count, _dtype.to_core(dtype), here()))

    @contextlib.contextmanager
    def scope(self, name: str, layer: Layer | None = None) -> Iterator[None]:
        """Inside, new primitives' names begin with `name` and a dot, and take `layer`'s marks."""
        marks = None if layer is None else _checks.instance(layer, Layer, "layer")._handle
        scope = _core.Scope(self._handle, _checks.text(name, "a scope's name"), marks)
        try:
            yield
        finally:
            scope.leave()

    @located
    def tensor(self, name: str) -> Tensor:
        """The input, parameter or buffer of that name, or else the one result of that name."""
        return self._tensor(self._handle.tensor(_checks.text(name, "name")))

    def inputs(self) -> list[Tensor]:
        return [self._tensor(handle) for handle in self._handle.inputs()]

    def parameters(self) -> list[Tensor]:
        return [self._tensor(handle) for handle in self._handle.parameters()]

    def buffers(self) -> list[Tensor]:
        return [self._tensor(handle) for handle in self._handle.buffers()]

    def outputs(self) -> list[Tensor]:
        """The outputs that a loaded graph was saved with, or else unread results, last first."""
        return [self._tensor(handle) for handle in self._handle.outputs()]

    def primitives(self, pattern: str = "*") -> list[Primitive]:
        """The primitives whose names match a shell pattern, such as "blocks.*.mlp.up"."""
        return list(map(_primitive.of, self._handle.primitives(_checks.text(pattern, "pattern"))))

    def save(self, path: PathLike, outputs: Tensor | Sequence[Tensor] = ()) -> None:
        """Writes the graph with its marks, for `sw.load` and `shardwright train --model`.

        The first of `outputs` is the loss that the command trains. The default is `outputs()`.
        """
        handles = [tensor._handle for tensor in tensors(outputs, "outputs")]
        self._handle.save(_checks.path(path, "path"), handles)

    def __str__(self) -> str:
        return self._handle.to_string()

    def __repr__(self) -> str:
        return f"<Graph of {len(self.inputs())} input(s) and {len(self.parameters())} parameter(s)>"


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


def _first_value(what: str, shape: Any, init: Any, dtype: object) -> _core.Array:
    if init is None:
        if not (_arrays.is_array(shape) or isinstance(shape, list)):
            raise TypeError(f"{what} needs an init: an array, or one of sw.init such as zeros()")
        return _literal(shape, f"the value of {what}", dtype)
    value = _literal(init, f"the init of {what}", dtype)
    if shape is None:
        return value
    sizes = _checks.shape(shape)
    if isinstance(init, numbers.Real):
        return value.repeated(sizes)
    if sizes != value.shape:
        raise ValueError(f"{what} has the shape {sizes}, but its init has {value.shape}")
    return value


def _literal(value: object, what: str, dtype: object) -> _core.Array:
    """Python's floats name no width, and become float32 by default."""
    array = _arrays.to_core(value, what)
    if dtype is None and type(value) in (list, tuple, float) and array.dtype.name == "float64":
        dtype = "float32"
    return array if dtype is None else array.cast(_dtype.to_core(dtype))


def of(handle: _core.Graph) -> Graph:
    """The Python object for a graph of the core, made now if there is none."""
    return _alive.get(handle.identity) or object.__new__(Graph)._adopt(handle)


def load(path: PathLike) -> Graph:
    """Reads what `Graph.save` wrote. A truncated, damaged or foreign file is a ValueError."""
    return of(_core.load(_checks.path(path, "path")))


def _check_elim(identity: int, inputs: list[_core.Tensor]) -> _core.Tensor | None:
    """The core calls this, by name, for a primitive whose class overrides `check_elim`."""
    return _primitive.ask(identity, [of(handle.graph)._tensor(handle) for handle in inputs])
