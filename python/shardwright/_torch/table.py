"""The ATen operators that we translate, and what a translation is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from shardwright import ops
from shardwright._graph import Graph, Tensor


@dataclasses.dataclass(frozen=True)
class Translation:
    """`function` takes a Use, and then every argument of the operator's schema, in order."""

    function: Callable[..., Any]
    is_layer: bool  # A module that is nothing else gives it its own name.
    sees_constants: bool  # Whether constants come as PyTorch's tensors.


TRANSLATIONS: dict[str, Translation] = {}


def translates(
    names: str, *, is_layer: bool = False, sees_constants: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`names` are separated by spaces, and one with no overload is the default one."""

    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            full = f"aten.{name}" if "." in name else f"aten.{name}.default"
            TRANSLATIONS[full] = Translation(function, is_layer, sees_constants)
        return function

    return add


def same_as(names: str, function: Callable[..., Any], count: int, is_layer: bool = False) -> None:
    """For operators whose first `count` arguments are those of one of our functions."""
    translates(names, is_layer=is_layer)(lambda _, *args: function(*args[:count]))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def converted(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else ops.cast(x, dtype)


def constant(graph: Graph, value: Any) -> Tensor:
    """Dimensions along which it repeats are broadcast, so that a batch of it can be sharded."""
    shape, dtype = tuple(value.shape), name_of(value.dtype)
    if value.numel() == 0:
        return graph.full([max(size, 1) for size in shape], 0, dtype)[tuple(map(slice, shape))]
    for dim in range(value.ndim):
        first = value.narrow(dim, 0, 1)
        if torch.equal(first.expand_as(value), value):
            value = first
    if value.numel() == 1 and float(value.item()) == value.item():
        return graph.full(shape, float(value.item()), dtype)
    stored = graph.constant(value.contiguous())
    return stored if stored.shape == shape else ops.broadcast_to(stored, shape)


def in_graph(graph: Graph, value: Any) -> Any:
    """A tensor of PyTorch's becomes a constant, and all else stays."""
    return constant(graph, value) if isinstance(value, torch.Tensor) else value


@dataclasses.dataclass
class Use:
    """One call of an operator. `result` is PyTorch's first, with a shape and a type and no data."""

    graph: Graph
    result: Any
    layer: str
    is_named: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    @property
    def dtype(self) -> str:
        return name_of(self.result.dtype)

    def tensor(self, value: Any) -> Any:
        return in_graph(self.graph, value)

    def typed(self, value: Any) -> Tensor:
        """A tensor or a number, as a tensor of the result's type."""
        if not isinstance(value, Tensor):
            return constant(self.graph, torch.as_tensor(value, dtype=self.result.dtype))
        return converted(value, self.dtype)

    def named(self, tensor: Tensor, suffix: str = "") -> Tensor:
        """Gives the layer's name to the primitive that made `tensor`."""
        if self.layer:
            tensor.primitive.set_prim_instance_name(self.layer + suffix)
            self.is_named = True
        return tensor
