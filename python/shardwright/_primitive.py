"""An op with its settings and its marks."""

import ast
import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from shardwright import _calls, _checks, _core, _layout
from shardwright._dtype import DType
from shardwright._handle import Handle
from shardwright._location import located

DECLARED = {op_class.name: op_class for op_class in _core.classes()}
# Begins the text of an attribute that the core has no type for, such as a dict.
_LITERAL = "python:"
# The live primitives, by the identity of their marks. The core holds no Python object, so Python
# sees every cycle; a graph keeps the primitives that were applied to it.
_alive: "weakref.WeakValueDictionary[int, Primitive]" = weakref.WeakValueDictionary()


class Primitive(Handle[_core.Primitive]):
    """An op with its settings and its marks. The classes of `ops` derive from it.

    Marks are read when planning, so they may be set before or after the primitive is applied, and
    hold for all the nodes that it makes. Each method that marks returns the primitive.
    """

    _classes: ClassVar[dict[str, type["Primitive"]]] = {}

    @located
    def __init__(self, name: str, *settings: Any, **named_settings: Any) -> None:
        """The op of that name, such as "MatMul", with the settings that its class takes."""
        if _checks.text(name, "a primitive's name") not in DECLARED:
            raise ValueError(f'there is no op "{name}"; the classes of shardwright.ops name them')
        arguments = _calls.Call(settings, named_settings).convert(_calls.as_list)
        self._adopt(DECLARED[name].construct(arguments))
        if type(self).check_elim is not Primitive.check_elim:
            self._handle.override_check_elim()

    def _adopt(self, handle: _core.Primitive) -> Self:
        self._handle = handle
        _alive[handle.identity] = self
        return self

    @located
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Adds a node to the graph of the inputs. Settings may follow them."""
        call = _calls.Call(args, kwargs)
        results = call.wrap(_core.apply(self._handle, call.convert(call.constant)))
        next(call.tensors())._graph._primitives[self._handle.identity] = self
        return results

    @property
    def name(self) -> str:
        """The op's name, such as "MatMul"."""
        return self._handle.name

    @property
    def instance_name(self) -> str:
        return self._handle.instance_name

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of its settings and added attributes. Each is also a Python attribute."""
        return {name: python_attr(value) for name, value in self._handle.attrs.items()}

    @property
    def in_strategy(self) -> _layout.Strategy | None:
        return _layout.from_core(self._handle.in_strategy)

    @property
    def out_strategy(self) -> _layout.Strategy | None:
        return _layout.from_core(self._handle.out_strategy)

    @property
    def stage(self) -> int | None:
        return self._handle.stage

    @located
    def shard(
        self,
        in_strategy: _layout.StrategyLike | None = None,
        out_strategy: _layout.StrategyLike | None = None,
    ) -> Self:
        """Shards the inputs, and with `out_strategy` the outputs. With neither, removes the mark.

        A strategy has an entry for each tensor: a count for each dimension, or what a Layout gives.
        """
        self._handle.shard(
            _layout.to_core(in_strategy, f"{self.name}'s in_strategy"),
            _layout.to_core(out_strategy, f"{self.name}'s out_strategy"),
        )
        return self

    @located
    def set_stage(self, stage: int) -> Self:
        """Puts the op in that stage of the pipeline, counted from 0."""
        self._handle.set_stage(_checks.integer(stage, f"{self.name}'s stage", 32))
        return self

    @located
    def recompute(self, mode: bool = True) -> Self:
        """Turns on activation checkpointing: the backward pass recomputes the result exactly."""
        self._handle.recompute(_checks.flag(mode, f"{self.name}'s recompute mode"))
        return self

    @located
    def set_expansion(self, name: str) -> Self:
        """Chooses the op's implementation, such as "pure".

        Planning refuses an expansion that does not apply.
        """
        self._handle.set_expansion(_checks.text(name, "an expansion"))
        return self

    @located
    def set_prim_instance_name(self, instance_name: str) -> Self:
        """Names the op in plans and errors, and for `Graph.primitives`."""
        self._handle.set_prim_instance_name(_checks.text(instance_name, "instance_name"))
        return self

    @located
    def init_prim_io_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> Self:
        """Names its inputs and outputs in plans and errors."""
        self._handle.init_prim_io_names(
            [_checks.text(name, "an input's name") for name in _checks.items(inputs, "inputs")],
            [_checks.text(name, "an output's name") for name in _checks.items(outputs, "outputs")],
        )
        return self

    @located
    def add_prim_attr(self, name: str, value: Any) -> Self:
        """Sets an attribute, also for the nodes that it has made.

        A value is a dtype, or anything that Python can write as a literal. A name that the op
        does not read is kept, printed and saved.
        """
        name = _checks.text(name, "an attribute's name")
        self._handle.add_prim_attr(name, _core_attr(value))
        return self

    @located
    def del_prim_attr(self, name: str) -> Self:
        """Removes an attribute. One that the op reads goes back to its default."""
        self._handle.del_prim_attr(_checks.text(name, "an attribute's name"))
        return self

    def update_parameter(self) -> bool:
        """Whether it writes a parameter or a buffer."""
        return self._handle.update_parameter()

    @located
    def check_elim(self, *args: Any) -> tuple[bool, Any]:
        """`(True, result)` if its result on these arguments is known without it.

        Otherwise `(False, None)`. The planner asks with each node's input tensors, and folds the
        node if it can. A subclass may override it.
        """
        call = _calls.Call(args, {})
        result = self._handle.builtin_check_elim(call.convert(_calls.as_list))
        return (False, None) if result is None else (True, call.wrap(result))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.attrs.items())
        label = f" {self.instance_name!r}" if self.instance_name else ""
        return f"<{self.name}({settings}){label}>"

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "_handle" in vars(self) and name in (attrs := self.attrs):
            return attrs[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _core_attr(value: object) -> object:
    plain = _calls.plain(value, _calls.as_list)
    items = plain if isinstance(plain, list) else [plain]
    is_text = isinstance(plain, str) and not plain.startswith(_LITERAL)
    if is_text or isinstance(plain, bool) or all(type(item) in (int, float) for item in items):
        return plain
    with contextlib.suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return _LITERAL + repr(value)
    return plain


def python_attr(value: object) -> object:
    if isinstance(value, str) and value.startswith(_LITERAL):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value.removeprefix(_LITERAL))
    if isinstance(value, _core.DType):
        return DType(value.name)
    return tuple(value) if isinstance(value, list) else value


def of(handle: _core.Primitive) -> Primitive:
    """The Python object that shares its marks, made now if there is none."""
    known = _alive.get(handle.identity)
    if known is not None:
        return known
    return object.__new__(Primitive._classes.get(handle.name, Primitive))._adopt(handle)


def python_class(op_class: _core.Callable) -> type[Primitive]:
    def init(self: Primitive, /, *args: Any, **kwargs: Any) -> None:
        Primitive.__init__(self, op_class.name, *args, **kwargs)

    members = {"__init__": init, "__module__": "shardwright.ops"}
    made = type(op_class.name, (Primitive,), {**members, "__doc__": _calls.docstring(op_class)})
    Primitive._classes[op_class.name] = made
    return made


def ask(identity: int, inputs: Sequence[_calls.Value]) -> _core.Tensor | None:
    """Calls a subclass's `check_elim` for the planner. A number or an array becomes a constant."""
    primitive = _alive[identity]
    answer: Any = primitive.check_elim(*inputs)
    what = f"{type(primitive).__name__}.check_elim"
    if not isinstance(answer, tuple | list) or len(answer) != 2:
        _checks.refuse(answer, f"the result of {what}", "(True, result) or (False, None)")
    if not _checks.flag(answer[0], f"the first result of {what}"):
        return None
    if isinstance(answer[1], _calls.Value):
        return answer[1]._handle
    return inputs[0]._graph.constant(answer[1])._handle
