"""Aligns a module's program in training mode with its program after `eval()`, as `diff` would.

Nodes that align become one node of the graph, and only the others are built for one mode. Where
the two modes feed a shared node differently, the walk puts a switch between. So any alignment is
correct, and a good one keeps the graph small and its marks valid for both modes.
"""

import difflib
import operator
from typing import Any

import torch

from shardwright._torch.export import outputs_of
from shardwright._torch.statistics import FIXED_NORM, STATISTICS, updates_in_place
from shardwright._torch.tracing import note_of

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def aligned(training: Any, evaluation: Any | None) -> list[tuple[Any, Any]]:
    """Pairs of calls, in an order that suits both programs. A call in one mode only has None."""
    ours = [node for node in training.graph.nodes if node.op == "call_function"]
    if evaluation is None:
        return [(node, None) for node in ours]
    theirs = _needed_calls(evaluation)
    keys = [_key(node, updates_in_place(node)) for node in ours]
    matcher = difflib.SequenceMatcher(None, keys, list(map(_key, theirs)), autojunk=False)
    pairs: list[tuple[Any, Any]] = []
    for kind, start, end, other_start, other_end in matcher.get_opcodes():
        left, right = ours[start:end], theirs[other_start:other_end]
        if kind == "equal":
            pairs += zip(left, right, strict=True)
        else:
            pairs += [(node, None) for node in left] + [(None, node) for node in right]
    return pairs


def _needed_calls(program: Any) -> list[Any]:
    """Returns the calls that lead to an output. Evaluation keeps no write to the state."""
    outputs = set(outputs_of(program).values())
    needed: dict[Any, None] = {}
    for node in reversed(program.graph.nodes):
        if node in outputs or any(reader in needed for reader in node.users):
            needed[node] = None
    return [node for node in reversed(needed) if node.op == "call_function"]


def _key(node: Any, is_our_norm: bool = False) -> str:
    """Equal for two calls if our op for the first computes the second in evaluation."""
    target, args, kwargs = node.target, list(node.args), dict(node.kwargs)
    is_fixed_norm = target is FIXED_NORM and all(x.op == "placeholder" for x in args[STATISTICS])
    if is_fixed_norm or is_our_norm:
        target, args = "norm", [*args[:5], args[-1]]
    elif target is ATTENTION:
        defaults = [None, 0.0, False]
        args += defaults[len(args) - 3 :]
        args[4] = 0.0
    elif target is operator.getitem:
        args[0] = None
    place = note_of(node).place
    return repr((place and place.layer, target, torch.fx.map_arg((args, kwargs), type_of)))


def type_of(node: Any) -> Any:
    value = node.meta.get("val")
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else type(value)
