"""Spells out, in a program that still has views and writes, where autograd lets gradients pass.

In PyTorch, tensors that share storage share their values, but only views share their history.
`detach()`, `.data` and whatever runs with gradients off make an alias with a history of its own.
Functionalization understands views, and takes such an alias for one more. So each such alias
becomes a copy here, and every write is carried to the other copies as a value alone:

    d = h.detach()          d = stop_gradient(h)
    d.clamp_(0, 1)          d.clamp_(0, 1);  h.copy_(overwritten(h, d))
    h.mul_(2)               h.mul_(2)
    y = d + 1               d.copy_(overwritten(d, h));  y = d + 1

The copies of one storage form a tree. A write goes up to the root at once, since the root may be
the module's state, and comes down to another copy when that is next read.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as trees

from shardwright._torch import markers
from shardwright._torch.tracing import autocast_around, note_of

aten = torch.ops.aten


@dataclasses.dataclass(eq=False)
class _Family:
    """A tensor and its views, which share a history."""

    base: Any
    storage: Any  # That of the original program, where it may be another family's too.
    has_history: bool = False
    source: Any = None  # The node that `base` is a detached copy of.
    writes: int = 0  # How many of the writes to its storage it has seen.


def make_gradients_explicit(graph_module: Any) -> None:
    rewriter = _Rewriter(graph_module.graph)
    for node in list(graph_module.graph.nodes):
        with graph_module.graph.inserting_before(node):
            rewriter.rewrite(node)
    graph_module.recompile()


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._families: dict[Any, _Family] = {}
        self._meta: dict[str, Any] = {}

    def rewrite(self, node: Any) -> None:
        self._meta = node.meta
        inputs = [one for one in node.all_input_nodes if one in self._families]
        for one in inputs:
            self._refresh(self._families[one])
        value = node.meta.get("val")
        if node.op == "placeholder" and isinstance(value, torch.Tensor):
            self._families[node] = _Family(node, _storage(value), value.requires_grad)
        elif node.target in (aten.detach.default, aten.detach_.default):
            node.target = markers.STOP_GRADIENT
            self._start_copy(node, node.args[0])
        elif node.target is operator.getitem:
            self._join_family(node, node.args[0].all_input_nodes)
        elif node.op == "call_function":
            self._rewrite_call(node, inputs)

    def _rewrite_call(self, node: Any, inputs: list[Any]) -> None:
        written, same = _written(node), None
        with_history = [one for one in inputs if self._families[one].has_history]
        call = node
        if with_history and not note_of(node).has_gradients:
            same = _returned_argument(node, written)
            copies = {one: self._detached(one) for one in with_history}
            written = [copies.get(one, one) for one in written]
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            if same is None:
                node.args, node.kwargs = args, kwargs
            else:
                # Later nodes read this one where the module reads the argument, with its history.
                call = self._add(node.target, *args, **kwargs)
                node.target, node.args, node.kwargs = aten.alias.default, (same,), {}
            with_history = []
        self._join_family(node, node.all_input_nodes)
        with self._graph.inserting_before(call.next):
            for one in written:
                self._families[one].has_history |= bool(with_history) and _is_declared(call, one)
                self._carry_up(self._families[one])
        autocast_around(call)

    def _join_family(self, node: Any, inputs: list[Any]) -> None:
        """A view joins the family of its input, and any other result starts one."""
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return
        families = [self._families[one] for one in inputs if one in self._families]
        has_history = (
            value.is_floating_point()
            and node.target is not markers.STOP_GRADIENT
            and any(one.has_history for one in families)
        )
        own = _Family(node, _storage(value), has_history)
        self._families[node] = next((one for one in families if one.storage == own.storage), own)

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        node = self._graph.call_function(target, args, kwargs)
        node.meta = dict(self._meta)
        return node

    def _detached(self, source: Any) -> Any:
        node = self._add(markers.STOP_GRADIENT, source)
        node.meta["val"] = source.meta["val"]
        self._start_copy(node, source)
        return node

    def _start_copy(self, node: Any, source: Any) -> None:
        parent = self._families[source]
        self._families[node] = _Family(node, parent.storage, source=source, writes=parent.writes)

    def _overwrite(self, old: Any, new: Any) -> None:
        self._add(aten.copy_.default, old, self._add(markers.OVERWRITTEN, old, new))

    def _carry_up(self, family: _Family) -> None:
        family.writes += 1
        while family.source is not None:
            self._overwrite(family.source, family.base)
            family = self._families[family.source]
            family.writes += 1

    def _refresh(self, family: _Family) -> None:
        copies = []
        while family.source is not None:
            copies.append(family)
            family = self._families[family.source]
        for copy in reversed(copies):
            if copy.writes != family.writes:
                self._overwrite(copy.base, copy.source)
                copy.writes = family.writes


def _storage(value: Any) -> Any:
    return StorageWeakRef(value.untyped_storage()) if value.layout == torch.strided else object()


def arguments_of(node: Any) -> list[tuple[Any, Any]]:
    """Each parameter of the operator's schema, with what the node passes for it."""
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    given = dict(zip((one.name for one in parameters), node.args, strict=False)) | node.kwargs
    return [(one, given.get(one.name)) for one in parameters]


def _is_declared(node: Any, written: Any) -> bool:
    """Whether the schema says that the node writes it, so that autograd records the write."""
    return any(one.is_write and written in trees.tree_leaves(x) for one, x in arguments_of(node))


def _written(node: Any) -> list[Any]:
    """The arguments whose elements it changes. A norm's schema leaves its statistics out."""
    if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
        return []
    found = [x for one, x in arguments_of(node) if one.is_write or one.name.startswith("running_")]
    return [x for x in trees.tree_leaves(found) if isinstance(x, torch.fx.Node)]


def _returned_argument(node: Any, written: list[Any]) -> Any:
    """The argument that the call returns as the same object, as a cast to its own type does."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return None
    for one in node.all_input_nodes:
        given = one.meta.get("val")
        if isinstance(given, torch.Tensor) and _storage(given) == _storage(value):
            if node.target._schema.is_mutable:
                return written[0] if written else one
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            with given.fake_mode, torch.no_grad():
                return one if node.target(*args, **kwargs) is given else None
    return None
