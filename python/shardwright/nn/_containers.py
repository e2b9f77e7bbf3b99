"""Modules that hold others in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, overload

from shardwright import _checks
from shardwright._location import located
from shardwright.nn._module import Module
from shardwright.nn._names import Member


class _Ordered(Module):
    def __init__(self) -> None:
        self._items: dict[str, Any] = {}

    def append(self, module: Any) -> Self:
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    @located
    def _put(self, name: str, module: object) -> None:
        if isinstance(module, type) or not callable(module):
            given = f"the class {module.__name__}" if isinstance(module, type) else repr(module)
            raise TypeError(f"{type(self).__name__} takes modules and functions, not {given}")
        self._adopt(name, module)
        self._items[name] = module

    def _members(self) -> Iterator[tuple[str, Member]]:
        for name, member in super()._members():
            yield name.removeprefix("_items."), member

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> list[Any]: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        return self._items[key] if isinstance(key, str) else list(self)[key]

    def __setitem__(self, index: int, module: Any) -> None:
        self._put(list(self._items)[index], module)

    def __getattr__(self, name: str) -> Any:
        items = vars(self).get("_items", {})
        return items[name] if name in items else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_items", {}):
            self._put(name, value)
        else:
            super().__setattr__(name, value)


class ModuleList(_Ordered):
    """Modules named "0", "1" and so on. Its marks hold for each of them."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(modules)


class Sequential(_Ordered):
    """Gives each module or function the result of the one before.

    They are named by their numbers, or by keywords: `Sequential(up=Linear(8, 32), act=ReLU())`.
    One list or one dict may stand for the arguments.
    """

    @located
    def __init__(
        self,
        /,
        *modules: Callable[..., Any] | Iterable[Any] | Mapping[str, Any],
        **named: Callable[..., Any],
    ) -> None:
        super().__init__()
        given: Any = modules[0] if len(modules) == 1 and not callable(modules[0]) else modules
        if isinstance(given, Mapping):
            named = {**given, **named}
        else:
            self.extend(given if isinstance(given, Iterable) else modules)
        for name, module in named.items():
            self._put(_checks.text(name, "a module's name"), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
