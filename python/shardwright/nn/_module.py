"""A part of a model, which names its parameters and primitives and can be marked as a whole."""

import contextlib
import copy
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from shardwright import _checks
from shardwright._graph import Graph, Tensor
from shardwright._layer import Layer
from shardwright._location import located
from shardwright._primitive import Primitive
from shardwright.nn._names import Call, Member, join, members_in, place_of, running, walk
from shardwright.nn._parameter import Buffer, Parameter

P = TypeVar("P", bound=Primitive)


class Module(Member):
    """Subclass it, assign modules and parameters to attributes, and define `forward`.

    A parameter is named by its path of attributes, as in "blocks.0.mlp.up.weight", through lists,
    tuples and dicts too. It joins the graph of the inputs when it is first used, so one module can
    serve several graphs.
    """

    # Its own name goes to its main primitive, where another module's is a prefix of them all.
    _is_leaf = False

    _own_layer: Layer
    _own_marks: dict[str, Any]
    # Attributes that hold parameters. They are apart so that reading one goes to `__getattr__`.
    _held: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module).update(_own_layer=Layer(), _own_marks={}, _held={})
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Applies ops to tensors. Call the module itself, not this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        caller = running.get()
        graph = self._graph_of([*args, *kwargs.values()], caller)
        if caller is not None and caller.graph is not graph:
            caller = None
        with contextlib.ExitStack() as scopes:
            prefix = caller.unscoped if caller else ""
            *outer, (_, segment) = self._path_from(caller.module if caller else None, graph)
            for module, name in outer:
                scopes.enter_context(graph.scope(join(prefix, name), module._own_layer))
                prefix = ""
            name = join(prefix, segment)
            scopes.enter_context(graph.scope("" if self._is_leaf else name, self._own_layer))
            call = Call(self, graph, name if self._is_leaf else "")
            scopes.callback(running.reset, running.set(call))
            return self.forward(*args, **kwargs)

    def set_stage(self, stage: int) -> Self:
        """Puts all that it makes, or has made, in that stage of the pipeline, counted from 0."""
        self._own_layer.set_stage(stage)
        self._own_marks["set_stage"] = stage
        return self

    def recompute(self, mode: bool = True) -> Self:
        """Turns on activation checkpointing for the module.

        Each call saves only its inputs, and recomputes all else in the backward pass.
        """
        self._own_layer.recompute(mode)
        self._own_marks["recompute"] = mode
        return self

    @located
    def set_name(self, name: str) -> Self:
        """Begins the names of a model that is no module's attribute, in graphs that it joins."""
        self._root_name = _checks.text(name, "a module's name")
        return self

    def freeze(self, mode: bool = True) -> Self:
        """Its parameters are not trained in the graphs that they join from now on."""
        for parameter in self.parameters():
            parameter.trainable = not _checks.flag(mode, "mode")
        return self

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """Itself and all the modules in it, each once, with their paths from here."""
        return [(path, found) for path, found in self._paths() if isinstance(found, Module)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """With their paths from here. A tied parameter comes once, under its first path."""
        held = [(path, found) for path, found in self._paths() if isinstance(found, Parameter)]
        return [(path, found) for path, found in held if not isinstance(found, Buffer)]

    def named_buffers(self) -> list[tuple[str, Buffer]]:
        return [(path, found) for path, found in self._paths() if isinstance(found, Buffer)]

    def modules(self) -> list["Module"]:
        return [module for _, module in self.named_modules()]

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def _paths(self) -> list[tuple[str, Member]]:
        return [(place.path, member) for member, place in walk(self, self._root_name).items()]

    def _members(self) -> Iterator[tuple[str, Member]]:
        for name, value in {**self._held, **vars(self)}.items():
            if name not in ("_held", "_holder"):
                yield from members_in(name, value)

    @located
    def _adopt(self, name: str, value: object) -> list[Member]:
        members = [member for _, member in members_in(name, value)]
        if any(self in walk(member, "") for member in members):
            raise ValueError(f'"{name}" would make this {type(self).__name__} a part of itself')
        for member in members:
            vars(member)["_holder"] = self
        return members

    @located
    def _graph_of(self, arguments: list[Any], caller: Call | None) -> Graph:
        for argument in arguments:
            items = argument.values() if isinstance(argument, dict) else argument
            for item in items if isinstance(argument, list | tuple | dict) else [argument]:
                if isinstance(item, Tensor | Graph):
                    return item.graph if isinstance(item, Tensor) else item
        if caller is None:
            given = ", ".join(type(argument).__name__ for argument in arguments) or "nothing"
            raise TypeError(
                f"{type(self).__name__} takes tensors of a graph, such as Graph.input gives, "
                f"but was called with {given}"
            )
        return caller.graph

    def _path_from(self, caller: Member | None, graph: Graph) -> list[tuple["Module", str]]:
        """The modules below `caller` down to this one, with their names.

        Those between are not being called, as a ModuleList never is, but their marks hold.
        """
        chain: list[tuple[Module, str]] = []
        module: Member | None = self
        while isinstance(module, Module) and (module is not caller or not chain):
            place = place_of(module, graph)
            chain.append((module, place.segment))
            module = place.parent
        # One that is shared with another part of the model goes with its caller.
        return chain[::-1] if module is caller else chain[:1]

    def _named(self, primitive: P, suffix: str = "") -> P:
        call = running.get()
        if call is not None and call.unscoped:
            primitive.set_prim_instance_name(join(call.unscoped, suffix))
        return primitive

    def _result(self, tensor: Tensor, suffix: str = "") -> Tensor:
        self._named(tensor.primitive, suffix)
        return tensor

    def _describe(self) -> str:
        """Its settings, for `repr`."""
        return ""

    def __setattr__(self, name: str, value: Any) -> None:
        if any(isinstance(member, Parameter) for member in self._adopt(name, value)):
            vars(self).pop(name, None)
            self._held[name] = value
        else:
            self._held.pop(name, None)
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in self._held:
            return object.__getattribute__(self, name)  # For Python's own error.
        call = running.get()
        value = self._held[name]
        return value if call is None else _mapped(value, lambda held: held.tensor(call.graph))

    def __delattr__(self, name: str) -> None:
        if self._held.pop(name, None) is None:
            super().__delattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Has parameters and marks of its own, and is in no graph or model yet."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        for name, value in {**self._held, **vars(self)}.items():
            if name not in ("_held", "_holder", "_own_layer", "_own_marks"):
                setattr(twin, name, copy.deepcopy(value, memo))
        for mark, value in self._own_marks.items():
            getattr(twin, mark)(value)
        return twin

    def __repr__(self) -> str:
        lines = [f"{name}: {member!r}\n" for name, member in self._members()]
        if self._is_leaf or not lines:
            return f"{type(self).__name__}({self._describe()})"
        return f"{type(self).__name__}(\n{textwrap.indent(''.join(lines), '  ')})"


def _mapped(value: Any, function: Callable[[Parameter], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Parameter) else value
