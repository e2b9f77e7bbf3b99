"""Our side of the check: the imported graph with dropout off, run in this process."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwright import _arrays, _core, ops, optim
from shardwright._graph import Graph, Tensor
from shardwright._plan import Plan, named_arrays, plan
from shardwright._torch import sample
from shardwright._torch.eager import Results
from shardwright._torch.example import Example
from shardwright._torch.export import Exported
from shardwright._torch.walk import Walk

# Below this much work, interpreting the kernels takes less time than compiling them.
MOST_ELEMENTS_INTERPRETED = 2**20


def float_types(exported: Exported) -> set[Any]:
    values = [node.meta.get("val") for node in exported.program.graph.nodes]
    return {x.dtype for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()}


class Ours:
    """`weights` are the outputs' gradients. With `observes`, it also gives every node's result and
    that result's gradient, by the node's place in `nodes`."""

    def __init__(
        self, module: Any, exported: Exported, weights: dict[str, Any], observes: bool = False
    ) -> None:
        self.nodes: list[Any] = []
        self._graph = graph = Graph()
        self._observed: dict[str, Tensor] = {}
        self._walk = Walk(graph, module, exported, False, self._observe if observes else None)
        work = sample.elements_of(exported) + sum(x.size for x in graph.parameters())
        self._compiles = work > MOST_ELEMENTS_INTERPRETED
        self._precision = "fp64" if torch.float64 in float_types(exported) else "fp32"
        self._weights = {f"weight of {name}": weight for name, weight in weights.items()}
        # A plan needs something to train, and only a training step writes buffers.
        loss = graph.parameter("spare parameter", (), 0.0)
        for name, weight in weights.items():
            fed = graph.input(f"weight of {name}", tuple(weight.shape), "float32", None)
            y = self._walk.outputs[name]
            loss = loss + ops.where(ops.isfinite(y), y * fed, 0).sum()
        self._outputs = self._walk.outputs | self._observed
        made = self._plan([loss, *self._outputs.values()], optim.SGD(0.0))
        self._job = _core.LocalJob(made._handle, self._compiles)
        self._names = {x.name for x in (*graph.parameters(), *graph.buffers())}

    def _observe(self, node: Any, value: Tensor, has_history: bool) -> Tensor:
        name = f"node {len(self.nodes)}"
        self.nodes.append(node)
        if has_history and value.size:
            value = value + self._graph.parameter(name, value.shape, 0.0, dtype=value.dtype)
        self._observed[name] = value = ops.identity(value)
        return value

    def _plan(self, outputs: list[Tensor], optimizer: optim.SGD | None = None) -> Plan:
        return plan(outputs, optimizer, device="cpu", precision=self._precision)

    def step(self, example: Example, state: dict[str, Any]) -> Results:
        self._job.write(self._arrays(state, self._names.__contains__))
        self._job.run(self._arrays(example.tensors | self._weights))
        return Results(
            _outputs(self._job, self._outputs, first=1),
            _tensors(self._job.gradients()),
            _tensors(self._job.parameters()),
        )

    def evaluate(self, example: Example) -> Results | None:
        """None if evaluation is refused, or differs only as our own dropout and norms do."""
        wanted = self._walk.eval_outputs
        if not wanted or not self._walk.depends_on_mode:
            return None
        job = _core.LocalJob(self._plan(list(wanted.values()))._handle, self._compiles)
        job.run(self._arrays(example.tensors))
        return Results(_outputs(job, wanted, first=0))

    def _arrays(
        self, tensors: dict[str, Any], is_wanted: Callable[[str], bool] = bool
    ) -> dict[str, _core.Array]:
        on_host = {name: x.cpu().contiguous() for name, x in tensors.items() if is_wanted(name)}
        return named_arrays(on_host, "tensor")


def _outputs(job: _core.LocalJob, names: Iterable[str], first: int) -> dict[str, Any]:
    """A plan names its outputs by their positions."""
    found = _tensors(job.outputs())
    return {name: found[f"$output{k}"] for k, name in enumerate(names, first)}


def _tensors(arrays: dict[str, _core.Array]) -> dict[str, Any]:
    return {name: torch.from_numpy(_arrays.to_numpy(array)) for name, array in arrays.items()}
