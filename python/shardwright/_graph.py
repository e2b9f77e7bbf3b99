"""A model for one device, and its file."""

import contextlib
import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

from shardwright import _arrays, _checks, _core, _dtype, _primitive
from shardwright._arrays import ArrayLike
from shardwright._checks import PathLike, ShapeLike
from shardwright._dtype import DTypeLike
from shardwright._handle import Handle
from shardwright._location import here, located
from shardwright._primitive import Primitive
from shardwright._tensor import Tensor, tensors
from shardwright.init import Initializer
from shardwright.init import constant as constant_init

_alive: "weakref.WeakValueDictionary[int, Graph]" = weakref.WeakValueDictionary()


class Layer(Handle[_core.Layer]):
    """Marks for all the primitives made inside `Graph.scope(name, layer)`.

    They are read when planning. A primitive's own marks beat its layer's, and an inner layer's beat
    an outer one's.
    """

    def __init__(self) -> None:
        self._handle = _core.Layer()

    @located
    def set_stage(self, stage: int) -> Self:
        """Puts the layer in that stage of the pipeline, counted from 0."""
        self._handle.set_stage(_checks.integer(stage, "a layer's stage", 32))
        return self

    @located
    def recompute(self, mode: bool = True) -> Self:
        """The layer keeps its inputs, and computes all else again in the backward pass."""
        self._handle.recompute(_checks.flag(mode, "a layer's recompute mode"))
        return self


class Graph(Handle[_core.Graph]):
    """A model for one device: inputs, parameters, and the primitives applied to them."""

    @located
    def __init__(self, seed: int = 0) -> None:
        """`seed` decides the first weights and the dropout masks."""
        self._adopt(_core.Graph(_checks.integer(seed, "seed", signed=False)))

    def _adopt(self, handle: _core.Graph) -> Self:
        self._handle = handle
        self._tensors = weakref.WeakValueDictionary[int, Tensor]()
        self._primitives: dict[int, Primitive] = {}
        _alive[handle.identity] = self
        return self

    def _tensor(self, handle: _core.Tensor) -> Tensor:
        """One object for each value, so that `is` and hashing tell tensors apart."""
        tensor = self._tensors.get(handle.number)
        if tensor is None:
            tensor = object.__new__(Tensor)
            tensor._handle, tensor._graph = handle, self
            tensor = self._tensors.setdefault(handle.number, tensor)
        return tensor

    def _primitive(self, handle: _core.Primitive) -> Primitive:
        return _primitive.of(handle)

    @property
    def seed(self) -> int:
        return self._handle.seed

    @located
    def input(
        self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32", batch_dim: int | None = 0
    ) -> Tensor:
        """A tensor that is fed in each step. Data parallelism and micro-batches cut `batch_dim`."""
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
        """0, 1, ..., count - 1."""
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
        """Those that a loaded graph was saved with; otherwise what nothing reads, last first."""
        return [self._tensor(handle) for handle in self._handle.outputs()]

    def primitives(self, pattern: str = "*") -> list[Primitive]:
        """Those whose names match a shell pattern, such as "blocks.*.mlp.up", to be marked."""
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
