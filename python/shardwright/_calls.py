"""Converts Python's arguments for the op catalog, and wraps its functions for Python."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from shardwright import _arrays, _checks, _core, _dtype
from shardwright._handle import Handle
from shardwright._location import here, located

_PLAIN = {type(None), bool, int, float}


class Owner(Protocol):
    """What a call needs of a Graph, which is defined in a layer above this one."""

    _primitives: dict[int, object]

    def _tensor(self, handle: _core.Tensor) -> "Value": ...

    def constant(self, value: Any) -> "Value": ...


class Value(Handle[_core.Tensor]):
    """The base of Tensor, with what a call needs of it."""

    _graph: Owner


def plain(value: Any, on_array: Callable[[Any], object], depth: int = 0) -> Any:
    """Converts a tensor or a dtype to the core's object, and a number or a list to Python's."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Value):
        return value._handle
    if isinstance(value, list | tuple):
        return value if depth == 2 else [plain(item, on_array, depth + 1) for item in value]
    if _checks.is_numpy(value, "bool_"):
        return bool(value)
    if isinstance(value, numbers.Integral) and not _checks.is_numpy(value, "timedelta64"):
        return int(value)
    if isinstance(value, float) or _checks.is_numpy(value, "floating"):
        return float(value)
    if isinstance(value, _dtype.DType) or _dtype.name_of_type(value):
        return _dtype.to_core(value)
    if isinstance(value, str):
        return _checks.text(value, "a string")
    return on_array(value) if _arrays.is_array(value) else value


def as_list(array: Any) -> object:
    """Converts a NumPy array that is given as a setting, such as a shape, to a list."""
    return array.tolist() if _checks.is_numpy(array, "ndarray") and array.ndim <= 2 else array


class Call:
    """The arguments of one call. An array among them becomes a constant beside the tensors."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.has_arrays = False

    def tensors(self) -> Iterator[Value]:
        for argument in (*self._args, *self._kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Value):
                    yield item

    def convert(self, on_array: Callable[[Any], object]) -> _core.Arguments:
        positional = [plain(value, on_array) for value in self._args]
        named = {_checks.text(k, "a keyword"): plain(v, on_array) for k, v in self._kwargs.items()}
        return _core.Arguments(positional, named, here())

    def stand_in(self, array: Any) -> object:
        """Any tensor serves to find the overload, and adds nothing to the graph."""
        self.has_arrays = True
        return next((tensor._handle for tensor in self.tensors()), array)

    def constant(self, array: Any) -> object:
        return next((t._graph.constant(array)._handle for t in self.tensors()), array)

    def for_function(self, function: _core.Callable) -> _core.Arguments:
        arguments = self.convert(self.stand_in)
        if not self.has_arrays:
            return arguments
        if function.accepts(arguments):
            return self.convert(self.constant)
        listed = self.convert(as_list)
        return listed if function.accepts(listed) else self.convert(lambda array: array)

    def wrap(self, results: _core.Tensor | list[_core.Tensor]) -> Any:
        graph = next(self.tensors())._graph
        if isinstance(results, list):
            return tuple(graph._tensor(result) for result in results)
        return graph._tensor(results)


def _should_yield(name: str, other: object) -> bool:
    """Whether an operator that fits no overload leaves it to Python and the other operand.

    Python's own types have no answer, so with them the error lists the overloads instead.
    """
    hopeless = isinstance(other, Value) or type(other).__module__ == "builtins"
    return name in ("__eq__", "__ne__") or not hopeless


def docstring(function: _core.Callable) -> str:
    return "\n\n".join(
        f"{overload.describe(function.name)}\n    {overload.doc}" for overload in function.overloads
    )


def python_function(function: _core.Callable, module: str, owner: str = "") -> Callable[..., Any]:
    name = function.name
    is_operator = name.startswith("__")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        arguments = call.for_function(function)
        binary = is_operator and len(args) == 2
        if binary and not function.accepts(arguments) and _should_yield(name, args[1]):
            return NotImplemented
        return call.wrap(function.call(arguments))

    wrapper.__name__, wrapper.__qualname__ = name, f"{owner}.{name}".lstrip(".")
    wrapper.__module__, wrapper.__doc__ = module, docstring(function)
    return located(wrapper)
