"""Finds the line at which the imported graph and PyTorch diverge.

Both know the layer and the line of each result. The sides agree on a line if one of our results
there equals the last one that PyTorch computed there.
"""

import dataclasses
from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwright._torch.differences import Difference, distance
from shardwright._torch.eager import Results
from shardwright._torch.export import Exported
from shardwright._torch.places import Place, Places
from shardwright._torch.tracing import note_of


@dataclasses.dataclass
class Visit:
    """The last result of a line, and that result's gradient, by the fields of Results."""

    place: Place
    values: dict[str, Any]


class Recorder(TorchFunctionMode):
    """Records the visits of an eager forward pass."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.visits: list[Visit] = []
        self._places = Places(module)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not any(result is x for x in args)
        if is_new and result.is_floating_point():
            visit = Visit(self._places.here(), {"outputs": result.detach().clone()})
            if self.visits and self.visits[-1].place == visit.place:
                self.visits.pop()
            self.visits.append(visit)
            if result.requires_grad and not result.is_leaf:
                result.register_hook(lambda gradient: visit.values.update(gradients=gradient))
        return result


def first_to_differ(
    visits: list[Visit], nodes: list[Any], ours: Results, tolerance: float
) -> str | None:
    """The first line whose result differs, or else the last whose gradient does."""
    names = defaultdict(list)
    for number, node in enumerate(nodes):
        names[note_of(node).place].append(f"node {number}")
    for kind, what, order in (
        ("outputs", "the results first differ in", visits),
        ("gradients", "the gradients first differ at a result in", visits[::-1]),
    ):
        for visit in order:
            theirs = visit.values.get(kind)
            candidates = [getattr(ours, kind).get(name) for name in names[visit.place]]
            found = [
                distance(x, theirs)
                for x in candidates
                if x is not None and theirs is not None and x.shape == theirs.shape
            ]
            if found and all(error > tolerance * size for error, size in found):
                return f"{what} {visit.place}"
    return None


def place_of(module: Any, exported: Exported, difference: Difference) -> Place:
    """With nothing better to go by: where a tensor of the state is first read, or the last line."""
    places, graph = Places(module), exported.program.graph
    if difference.kind == "outputs":
        nodes, default = reversed(graph.nodes), places.of_layer(module)
    else:
        specs = exported.program.graph_signature.input_specs
        pairs = zip(specs, graph.nodes, strict=False)
        nodes = (
            user for one, node in pairs if one.target == difference.name for user in node.users
        )
        default = places.of_state(difference.name)
    noted = (note_of(node).place for node in nodes if node.op == "call_function")
    return next(filter(None, noted), default)
