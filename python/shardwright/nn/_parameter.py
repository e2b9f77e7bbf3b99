"""What a module holds, and each graph that it joins gets a tensor of."""

import copy
import numbers
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from shardwright import _arrays, _checks, ops
from shardwright._arrays import ArrayLike
from shardwright._checks import ShapeLike
from shardwright._graph import Graph, Tensor
from shardwright._layout import ShardingLike
from shardwright._location import located
from shardwright.init import Initializer
from shardwright.nn._names import Member, place_of

Init: TypeAlias = "Initializer | ArrayLike"


class Parameter(Member):
    """A weight, as `Graph.parameter` takes it: a shape and an `init`, or an array alone.

    Inside any module's `forward`, the attribute that holds it reads as its tensor in the graph of
    the call. Assign it to a second attribute to tie the two.
    """

    _needs_name = True

    @located
    def __init__(
        self,
        shape: "ShapeLike | ArrayLike | None" = None,
        init: "Init | None" = None,
        trainable: bool = True,
    ) -> None:
        what = f"a {type(self).__name__}"
        if init is None and not (_arrays.is_array(shape) or isinstance(shape, list)):
            raise TypeError(f"{what} needs an init: an array, or one of sw.init such as zeros()")
        if isinstance(init, Initializer | numbers.Real):
            self.shape = tuple(_checks.shape(shape))
        else:
            value: Any = shape if init is None else init
            self.shape = tuple(_arrays.to_core(value, f"the init of {what}").shape)
            if init is not None and shape is not None and self.shape != tuple(_checks.shape(shape)):
                raise ValueError(f"{what} has the shape {shape}, but its init has {self.shape}")
            # The caller may go on to change its array.
            init = copy.deepcopy(value.detach() if hasattr(value, "detach") else value)
        self.trainable = _checks.flag(trainable, "trainable")
        self._init = init
        self._strategy: ShardingLike | None = None
        self._graphs: WeakKeyDictionary[Graph, str] = WeakKeyDictionary()

    @located
    def tensor(self, graph: Graph) -> Tensor:
        """Its tensor in `graph`, which is added now if it is not there."""
        if _checks.instance(graph, Graph, "graph") not in self._graphs:
            name = place_of(self, graph).path
            made = self._add_to(graph, name)
            self._graphs[graph] = name
            if self._strategy is not None:
                made.shard(self._strategy)
        return graph.tensor(self._graphs[graph])

    @located
    def shard(self, strategy: ShardingLike | None) -> Self:
        """Shards the parameter in every graph: by `(2, 1)`, or by what a Layout gives."""
        given: Any = strategy
        is_nested = isinstance(given, list | tuple) and len(given) == 1
        if is_nested and not isinstance(given[0], numbers.Number):
            given = given[0]
        ops.Identity().shard(None if given is None else (given,))  # This validates the strategy.
        self._strategy = given
        for graph in list(self._graphs):
            self.tensor(graph).shard(given)
        return self

    def _add_to(self, graph: Graph, name: str) -> Tensor:
        return graph.parameter(name, self.shape, self._init, self.trainable)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin._holder, twin._graphs = None, WeakKeyDictionary()
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape})"


class Buffer(Parameter):
    """A tensor that lasts from step to step and has no gradient, as `Graph.buffer` takes it."""

    def __init__(
        self, shape: "ShapeLike | ArrayLike | None" = None, init: "Init | None" = None
    ) -> None:
        super().__init__(shape, init, trainable=False)

    def _add_to(self, graph: Graph, name: str) -> Tensor:
        return graph.buffer(name, self.shape, self._init)
