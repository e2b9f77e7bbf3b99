"""The base of the layers that are one main primitive."""

from typing import Any, Self

from shardwright import _checks
from shardwright._graph import Tensor
from shardwright._layout import StrategyLike
from shardwright._location import located
from shardwright._primitive import Primitive
from shardwright.nn._module import Module


class Leaf(Module):
    """A layer whose path names its main primitive, as in `graph.primitives("blocks.*.mlp.up")`."""

    _is_leaf = True

    def __init__(self, op: str, /, **settings: Any) -> None:
        Primitive(op, **settings)  # This validates the settings.
        self._op, self._settings = op, settings
        self._strategies: tuple[StrategyLike | None, StrategyLike | None] = (None, None)
        self._made = _Made()

    @located
    def shard(
        self, in_strategy: StrategyLike | None = None, out_strategy: StrategyLike | None = None
    ) -> Self:
        """Marks its main primitive, in the calls that it has made and in those to come."""
        for primitive in [Primitive("Identity"), *self._made]:
            primitive.shard(in_strategy, out_strategy)
        self._strategies = (in_strategy, out_strategy)
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(x)

    def _apply(self, *inputs: Any) -> Tensor:
        # Each call has its own, since a module that is shared has a name in each place.
        primitive = Primitive._classes[self._op](**self._settings)
        self._made.append(self._named(primitive.shard(*self._strategies)))
        result: Tensor = primitive(*(one for one in inputs if one is not None))
        return result

    def _describe(self) -> str:
        shapes = [f"{name}={found.shape}" for name, found in self._held.items()]
        return ", ".join(shapes + [f"{name}={value!r}" for name, value in self._settings.items()])


class _Made(list[Primitive]):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Made":
        return _Made()


def size(value: object, what: str) -> int:
    count = _checks.integer(value, what)
    if count < 1:
        raise ValueError(f"{what} must be at least 1, not {count}")
    return count
