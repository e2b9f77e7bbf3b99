"""Turns one call of an exported program into ops. What depends on no input, PyTorch computes."""

import contextlib
import operator
import re
from collections import defaultdict
from typing import Any

import torch
from torch.utils import _pytree as trees

from shardwright import _core, ops
from shardwright._graph import Graph, Tensor
from shardwright._location import here
from shardwright._torch import (
    elementwise,
    indexing,
    layers,
    losses,
    markers,
    reductions,
    resizing,
    shapes,
    special,
    statistics,
)
from shardwright._torch.table import TRANSLATIONS, Use, converted, in_graph, name_of, require

# Importing these fills the table of translations.
__all__ = [
    "Calls",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "reductions",
    "resizing",
    "shapes",
    "special",
]

MOST_NODES_SHOWN = 5


class Unknown:
    """What a node that was refused would have given."""


class Calls:
    """The calls of one program. It collects what is not supported, to report it all at once."""

    def __init__(
        self, graph: Graph, module: Any, with_history: set[Any], is_evaluation: bool = False
    ) -> None:
        """`with_history` holds the nodes that may depend on a trainable parameter."""
        self._graph, self._with_history, self._is_evaluation = graph, with_history, is_evaluation
        self._variables = {*graph.buffers(), *graph.parameters()}
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._unnamed = {
            path for path, one in module.named_modules() if path and not any(one.children())
        }
        self._named_calls: set[str] = set()

    def call(self, node: Any, args: Any, kwargs: Any) -> Any:
        """Translates a call. None stands for what could not be translated."""
        name, results = str(node.target), node.meta.get("val")
        if node.target is operator.getitem:
            return None if isinstance(args[0], Unknown) else args[0][args[1]]
        if name.startswith(("aten._assert", "aten.sym_constrain")):
            return None
        try:
            require(
                not isinstance(node.target, torch._ops.HigherOrderOperator),
                "control flow that depends on data",
            )
            leaves = trees.tree_leaves((args, kwargs))
            is_unknown = any(isinstance(x, Unknown) for x in leaves)
            if node.target in markers.MARKERS:
                return None if is_unknown else self._mark(node, *args)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_random and not any(isinstance(x, Tensor | Unknown) for x in leaves):
                on_host = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
                return node.target(*args, **on_host)
            if not _is_fixed(results):
                require(is_unknown, "its result is a number or a shape that depends on data")
            else:
                require(name in TRANSLATIONS, "")
                if not is_unknown:
                    return self._translate(node, args, kwargs)
        except (TypeError, ValueError) as error:
            reason = re.sub(r"^\S+:\d+: ", "", str(error))
            path = _module_call(node)[1]
            self._problems[name.removesuffix(".default") + (reason and f" ({reason})")].append(
                f"{path}.{node.name}" if path else node.name
            )
        return None

    def problems(self) -> str:
        """Describes what could not be translated, if anything."""
        lines = []
        for problem, nodes in self._problems.items():
            more = len(nodes) - MOST_NODES_SHOWN
            shown = ", ".join(nodes[:MOST_NODES_SHOWN])
            lines.append(f"\n  {problem}: {shown}" + (f" and {more} more" if more > 0 else ""))
        heading = "the module uses what is not supported, at these nodes:"
        return heading + "".join(lines) if lines else ""

    def _scope(self, path: str) -> Any:
        return self._graph.scope(path) if path else contextlib.nullcontext()

    def _mark(self, node: Any, *args: Any) -> Any:
        with self._scope(_module_call(node)[1]):
            if node.target is markers.INCOMING_GRADIENT:
                return ops.zeros_like(in_graph(self._graph, args[0]))
            if node.target is markers.CUSTOM_GRADIENT:
                return self._custom_gradient(*args)
            value = args[-1]
            if node.args[-1] in self._with_history and isinstance(value, Tensor):
                value = ops.detach(value)
            if node.target is markers.STOP_GRADIENT or node.args[0] not in self._with_history:
                return value
            value = in_graph(self._graph, value)
            incoming = ops.zeros_like(value)
            return self._custom_gradient([value], [incoming], [args[0]], [incoming])[0]

    def _custom_gradient(self, *lists: list[Any]) -> list[Tensor]:
        inputs = [in_graph(self._graph, x)._handle for part in lists for x in part]
        return list(map(self._graph._tensor, _core.custom_gradient(inputs, len(lists[0]), here())))

    def _guard_statistics(self, node: Any, args: list[Any]) -> None:
        """Given buffers, our norm writes them where it stands. Given copies, it writes nothing."""
        given = args[statistics.STATISTICS]
        may_write = node.target is statistics.FIXED_NORM or statistics.updates_in_place(node)
        if self._is_evaluation or not may_write or not self._variables.issuperset(given):
            args[statistics.STATISTICS] = [ops.identity(in_graph(self._graph, x)) for x in given]

    def _translate(self, node: Any, args: Any, kwargs: Any) -> Any:
        translation = TRANSLATIONS[str(node.target)]
        rest = node.target._schema.arguments[len(args) :]
        args = [*args, *(kwargs.get(one.name, one.default_value) for one in rest)]
        call, scope = _module_call(node)
        layer = ""
        if translation.is_layer and scope in self._unnamed and call not in self._named_calls:
            self._named_calls.add(call)
            scope, _, layer = scope.rpartition(".")
        expected = node.meta["val"]
        is_list = isinstance(expected, list | tuple)
        use = Use(self._graph, expected[0] if is_list else expected, layer)
        with self._scope(scope):
            if node.target in (statistics.UPDATING_NORM, statistics.FIXED_NORM):
                self._guard_statistics(node, args)
            if not translation.sees_constants:
                args = trees.tree_map(use.tensor, args)
            made = translation.function(use, *args)
            results = list(made) if isinstance(made, list | tuple) else [made]
            if not use.is_named and not any(results[0] is x for x in trees.tree_leaves(args)):
                use.named(results[0])
            if not is_list:
                return _checked(results[0], expected)
            results += [None] * (len(expected) - len(results))
            for reader in node.users:
                index = reader.args[1]
                require(results[index] is not None or not reader.users, f"its result {index}")
            return [
                None if y is None else _checked(y, x)
                for y, x in zip(results, expected, strict=True)
            ]


def _is_fixed(results: Any) -> bool:
    return all(
        x is None or (isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape))
        for x in trees.tree_leaves(results)
    )


def _module_call(node: Any) -> tuple[str, str]:
    """The innermost module that was running: a key for that call of it, and its path."""
    stack = node.meta.get("nn_module_stack") or {"": ("", "")}
    key = next(reversed(stack))
    return key, stack[key][0]


def _checked(ours: Tensor, theirs: Any) -> Tensor:
    shape = tuple(theirs.shape)
    require(ours.shape == shape, f"it gives the shape {shape}, and our op {ours.shape}")
    return converted(ours, name_of(theirs.dtype))
