"""Where modules and parameters stand in their model, and so what they are called in a graph."""

from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shardwright._graph import Graph


class Member:
    """A module or a parameter."""

    _root_name = ""
    _needs_name = False
    # The last module that took it as an attribute. This only leads to the model's root, from where
    # names are given: what has several paths is named by the first.
    _holder: "Member | None" = None

    def _members(self) -> Iterator[tuple[str, "Member"]]:
        return iter(())


@dataclass(frozen=True)
class Place:
    parent: "Member | None"
    segment: str
    path: str


@dataclass(frozen=True)
class Call:
    """A module whose `forward` is running."""

    module: Member
    graph: Graph
    # The end of its path that is not in the graph's scope, and so names its main primitive.
    unscoped: str


running: ContextVar[Call | None] = ContextVar("running", default=None)


def join(*segments: str) -> str:
    return ".".join(segment for segment in segments if segment)


def members_in(name: str, value: object) -> Iterator[tuple[str, Member]]:
    """The members that an attribute holds, itself or in lists, tuples and dicts."""
    if isinstance(value, Member):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Member | list | tuple | dict):
                yield from members_in(join(name, str(key)), item)


def walk(root: Member, name: str) -> dict[Member, Place]:
    """Each member under `root` once, depth first."""
    places: dict[Member, Place] = {}
    waiting = [(root, Place(None, name, name))]
    while waiting:
        member, place = waiting.pop()
        if member not in places:
            places[member] = place
            for segment, child in reversed(list(member._members())):
                waiting.append((child, Place(member, segment, join(place.path, segment))))
    return places


class Names:
    """The places of the members that one graph has met. It holds no tensor, and so no graph."""

    def __init__(self) -> None:
        self._places: dict[Member, Place] = {}
        self._taken: set[str] = set()
        self._numbers: Counter[str] = Counter()

    def place(self, member: Member) -> Place:
        if member not in self._places:
            holders = [member]
            while holders[-1]._holder is not None and holders[-1]._holder not in holders:
                holders.append(holders[-1]._holder)
            # A holder may since have dropped it.
            while member not in self._places:
                self._add(holders.pop())
        return self._places[member]

    def _add(self, root: Member) -> None:
        known = self._places.get(root)
        places = self._new_places(root, known.path if known else root._root_name)
        kind = type(root).__name__.lower()
        while not known and not root._root_name and self._clashes(places):
            self._numbers[kind] += 1
            places = self._new_places(root, f"{kind}_{self._numbers[kind]}")
        self._places.update(places)
        self._taken.update(place.path for place in places.values())

    def _new_places(self, root: Member, name: str) -> dict[Member, Place]:
        return {m: place for m, place in walk(root, name).items() if m not in self._places}

    def _clashes(self, places: dict[Member, Place]) -> bool:
        return any(
            place.path in self._taken if place.path else member._needs_name
            for member, place in places.items()
        )


_names: WeakKeyDictionary[Graph, Names] = WeakKeyDictionary()


def place_of(member: Member, graph: Graph) -> Place:
    if graph not in _names:
        _names[graph] = Names()
    return _names[graph].place(member)
