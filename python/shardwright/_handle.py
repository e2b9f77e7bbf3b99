"""The base of the classes that stand for an object of the core."""

from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

H = TypeVar("H")


class _Unset:
    """What an attribute is until the instance has its own."""

    def __get__(self, instance: object, owner: type) -> "_Unset":
        if instance is None:
            return self
        raise TypeError(
            f"this {owner.__name__} has not been initialised: "
            "a subclass's __init__ must first call super().__init__()"
        )


class Handle(Generic[H]):
    _handle: H
    if not TYPE_CHECKING:
        _handle = _Unset()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or copied. "
            "Graph.save stores a graph with its marks, and Job.save a job's state"
        )
