"""Device meshes, and the shardings of tensors over them."""

from collections.abc import Sequence
from typing import TypeAlias

from shardwright import _checks, _core
from shardwright._handle import Handle
from shardwright._location import located


class Sharding(Handle[_core.Sharding]):
    """The sharding of one tensor over named mesh axes, like JAX's PartitionSpec.

    Calling a Layout makes one.
    """

    def __init__(self) -> None:
        raise TypeError('a Sharding comes from calling a Layout, as in layout("dp", None)')

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return self._handle.to_string()

    @located
    def in_blocks(self, dim: int, count: int) -> "Sharding":
        """Treats dimension `dim` as `count` equal blocks and shards each, as for a fused QKV."""
        sizes = _checks.integer(dim, "dim"), _checks.integer(count, "count")
        return _named(self._handle.in_blocks(*sizes))

    def _key(self) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        dims = ((self._handle.blocks(d), *axes) for d, axes in enumerate(self._handle.axes))
        return tuple(self._handle.device_matrix), tuple(dims)


ShardingLike: TypeAlias = Sequence[int] | Sharding
StrategyLike: TypeAlias = Sequence[ShardingLike]
Strategy: TypeAlias = tuple[tuple[int, ...] | Sharding, ...]


class Layout(Handle[_core.Layout]):
    """A device mesh with named axes, which ranks fill row-major. One size may be -1."""

    @located
    def __init__(self, device_matrix: Sequence[int], alias_name: Sequence[str]) -> None:
        sizes = _checks.shape(device_matrix, "a Layout's device matrix")
        names = _checks.items(alias_name, "a Layout's names")
        self._handle = _core.Layout(sizes, [_checks.text(n, "an axis's name") for n in names])
        self._text = f"Layout({tuple(sizes)}, {tuple(names)})"

    @located
    def __call__(self, *dims: str | Sequence[str | None] | None) -> Sharding:
        """Takes the mesh axes that shard each dimension, outermost first. None replicates it."""
        names = [
            [
                "None" if name is None else _checks.text(name, "an axis's name")
                for name in (dim if isinstance(dim, list | tuple) else (dim,))
            ]
            for dim in dims
        ]
        return _named(self._handle.sharding(names))

    def __repr__(self) -> str:
        return self._text


def _named(handle: _core.Sharding) -> Sharding:
    sharding = object.__new__(Sharding)
    sharding._handle = handle
    return sharding


def to_core(strategy: object, what: str) -> list[_core.Sharding]:
    shardings = []
    example = "as in ((2, 1), (1, 4)), or ((2, 1),) for one tensor"
    if not isinstance(strategy, list | tuple | None):
        _checks.refuse(strategy, what, f"a tuple with an entry for each tensor, {example}")
    for entry in strategy or ():
        if isinstance(entry, Sharding):
            shardings.append(entry._handle)
            continue
        if not isinstance(entry, list | tuple):
            _checks.refuse(entry, f"each entry of {what}", f"a tuple of counts, {example}")
        counts = [_checks.integer(count, f"each count of {what}") for count in entry]
        try:
            shardings.append(_core.Sharding(counts))
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
    return shardings


def from_core(strategy: list[_core.Sharding]) -> Strategy | None:
    return tuple(_named(s) if s.device_matrix else tuple(s.counts) for s in strategy) or None
