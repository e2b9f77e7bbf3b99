"""Libraries of nodes, and each node's implementations. docs/extending.md is their manual."""

import dataclasses
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright import _calls, _checks, _core, _primitive, te
from shardwright._dtype import DType
from shardwright._location import located
from shardwright._user_op import Body, core_body, primitive_class
from shardwright.te._tensor import handles_of


@dataclasses.dataclass(frozen=True)
class Input:
    dtype: DType
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Site:
    """What `check_op` is asked about: a node before it is sharded, on one kind of device."""

    device: str
    inputs: tuple[Input, ...]
    settings: Mapping[str, Any]


@dataclasses.dataclass(eq=False)
class _Declared:
    """A node or an environment, which waits until a library takes it."""

    name: str
    module: str
    part: Callable[[], _core.LibraryNode | _core.Environment]
    library: "Library | None" = None
    expansions: list[_core.Expansion] = dataclasses.field(default_factory=list)


_waiting: list[_Declared] = []
_by_module: dict[str, "Library"] = {}


class Library:
    """A registered library. Each of its nodes is an attribute, and is a class of primitives."""

    def __init__(self, name: str, needs: Sequence[str] = (), default: str = "") -> None:
        self.name, self.needs, self._default = name, list(needs), default
        self._declared: list[_Declared] = []

    @property
    def nodes(self) -> dict[str, dict[str, str | None]]:
        """For each node and expansion, why it cannot run on this host, or None."""
        nodes: dict[str, dict[str, str | None]] = {}
        for library, node, name, why in _core.list_expansions():
            if library == self.name:
                nodes.setdefault(node, {})[name] = why or None
        return nodes

    def __getattr__(self, name: str) -> type[Any]:
        if name.startswith("_") or name not in self.nodes:
            raise AttributeError(f'the library "{self.name}" has no node "{name}"')
        return _node_class(name, lambda: self.name, None)

    def __repr__(self) -> str:
        return f"<Library {self.name!r} of {', '.join(self.nodes) or 'no nodes'}>"

    def _register(self, more: Sequence[_Declared] = ()) -> None:
        declared = list(
            {(each.module, each.name): each for each in (*self._declared, *more)}.values()
        )
        parts = [each.part() for each in declared]
        environments = [part for part in parts if isinstance(part, _core.Environment)]
        nodes = [part for part in parts if isinstance(part, _core.LibraryNode)]
        _core.register_library(self.name, self.needs, environments, nodes, self._default)
        self._declared = declared
        for each in more:
            each.library = self


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _declare(declared: _Declared) -> _Declared:
    owners = [package for package in _by_module if _is_within(declared.module, package)]
    if owners:
        _by_module[max(owners, key=len)]._register([declared])
    else:
        _waiting.append(declared)
    return declared


@located
def register_library(
    module: str, name: str, *, needs: Sequence[str] = (), default: str | None = None
) -> Library:
    """Makes a library of the nodes and environments of a module and its submodules.

    `module` is usually `__name__`, and they may be declared before or after. It needs the libraries
    whose modules it has imported, and `needs`. `default` is the expansion that its nodes take.
    """
    members = (
        vars(sys.modules[module]).values() if _checks.text(module, "module") in sys.modules else []
    )
    imported = [each.__name__ for each in members if isinstance(each, types.ModuleType)]
    needed = [_checks.text(each, "each of needs") for each in _checks.items(needs, "needs")]
    needed += [_by_module[each].name for each in imported if each in _by_module and each != module]
    library = Library(
        _checks.text(name, "name"),
        list(dict.fromkeys(needed)),
        _checks.text(default or "", "default"),
    )
    own = [each for each in _waiting if _is_within(each.module, module)]
    library._register(own)
    _waiting[:] = [each for each in _waiting if each not in own]
    _by_module[module] = library
    return library


def _node_class(name: str, library: Callable[[], str], doc: str | None) -> type[Any]:
    def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: _calls.plain(value, _calls.as_list) for key, value in settings.items()}

    def body(*inputs: te.Tensor, **settings: Any) -> Any:
        """The node's own body, which the bodies of other nodes may call."""
        handles = _core.library_body(
            library(), name, handles_of(inputs, "each input"), plain(settings)
        )
        return te.Tensor(handles[0]) if len(handles) == 1 else tuple(map(te.Tensor, handles))

    made = primitive_class(
        name, lambda **given: _core.library_node(library(), name, plain(given)), doc
    )
    made.body = staticmethod(body)
    return made


def node(body: Body | None = None, *, name: str | None = None, grad: Body | None = None) -> Any:
    """Makes a class of primitives, as `register_op` does, with the expansion "pure"."""
    if body is None:
        return lambda later: node(later, name=name, grad=grad)
    title = name or body.__name__
    bodies = core_body(body), grad and core_body(grad, is_grad=True)
    declared = _Declared(
        title, body.__module__, lambda: _core.LibraryNode(title, *bodies, declared.expansions)
    )
    _declare(declared)

    def library() -> str:
        if declared.library is None:
            raise ValueError(
                f'"{title}" is in no library. Call sw.register_library(__name__, name)'
            )
        return declared.library.name

    made = _node_class(title, library, body.__doc__)
    made._declared = declared
    return made


def _reason(answer: object, what: str) -> str:
    if isinstance(answer, bool):
        return "" if answer else f"its {what} says so"
    return _checks.text(answer or "", f"the result of {what}")


def _names(environments: Sequence[Any]) -> list[str]:
    listed = _checks.items(environments, "environments")
    return [_checks.text(getattr(each, "__name__", each), "an environment") for each in listed]


def environment(declaration: type[Any]) -> type[Any]:
    """Declares a class. It may have `needs`, a list of others, and `check()`: why it is absent."""
    needs = _names(getattr(declaration, "needs", ()))

    def check() -> str:
        return _reason(declaration.check(), "check") if hasattr(declaration, "check") else ""

    name = declaration.__name__
    _declare(_Declared(name, declaration.__module__, lambda: _core.Environment(name, needs, check)))
    return declaration


def expansion(
    of: type[Any],
    *,
    name: str | None = None,
    environments: Sequence[Any] = (),
    check_op: Callable[[Site], str | bool | None] | None = None,
) -> Callable[[Body], Body]:
    """Declares a function as another body of a node. The first that is declared is the best.

    `check_op` gives why it does not apply, or None.
    """
    declared = getattr(of, "_declared", None)
    if not isinstance(declared, _Declared):
        _checks.refuse(of, "an expansion's node", "what sw.library.node gave")

    def check(
        device: str,
        inputs: Sequence[tuple[_core.DType, Sequence[int]]],
        settings: Mapping[str, Any],
    ) -> str:
        given = tuple(Input(DType(dtype.name), tuple(shape)) for dtype, shape in inputs)
        named = {key: _primitive.python_attr(value) for key, value in settings.items()}
        return _reason(check_op(Site(device, given, named)), "check_op") if check_op else ""

    @located
    def declare(body: Body) -> Body:
        declared.expansions.append(
            _core.Expansion(name or body.__name__, _names(environments), check, core_body(body))
        )
        try:
            if declared.library is not None:
                declared.library._register()
        except ValueError:
            declared.expansions.pop()
            raise
        return body

    return declare


def libraries() -> dict[str, Library]:
    """Every library by its name: those built in, those registered, and those of plug-ins."""
    return {name: Library(name, needs) for name, needs in _core.library_needs()}


@located
def load_plugin(path: str | os.PathLike[str]) -> None:
    """Loads a native library of nodes. Workers launched later load it from the same path."""
    _core.load_plugin(_checks.path(path, "path"))
