"""PyTorch modules as graphs. Only the other files here import PyTorch, and only when called."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shardwright import _checks
from shardwright._graph import Graph, Tensor
from shardwright._location import located


@dataclasses.dataclass(frozen=True, eq=False)
class TorchModel:
    """An imported module. Parameters and buffers have its names, and nodes its modules' paths.

    `eval_outputs` is what the module returns after `eval()`. One that has the name, the shape and
    the type of one of `outputs` is that same tensor.
    """

    graph: Graph
    inputs: list[Tensor]
    outputs: list[Tensor]
    eval_outputs: list[Tensor]
    _state: dict[str, Any] = dataclasses.field(repr=False)
    _first_names: dict[str, str] = dataclasses.field(repr=False)

    def state_dict(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """`job.parameters()` for the module's `load_state_dict`.

        A tied weight has each of its names, and what the job does not hold is the module's own.
        """
        import torch

        state = dict(self._state)
        for name, first in self._first_names.items():
            if name in state and first in parameters:
                state[name] = torch.tensor(parameters[first], dtype=state[name].dtype)
        return state


@located
def from_torch(
    module: Any,
    example_inputs: Any,
    *,
    batch_dims: Mapping[str, int | None] | None = None,
    seed: int = 0,
) -> TorchModel:
    """Imports a `torch.nn.Module` in the mode that it is in, training or evaluation.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Its tensors
    and arrays become inputs of those shapes, named as in `forward`, and all else is fixed.
    `batch_dims` says where an input's batch is. Whatever cannot be imported is a ValueError,
    and so is a graph that differs from the module in two steps of training. The module is left as
    it was.
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        error.add_note('sw.from_torch needs PyTorch: pip install "shardwright[torch]"')
        raise
    from shardwright._torch import check, example, export, walk

    graph, module = Graph(seed), _checks.instance(module, torch.nn.Module, "module")
    exported = export.export(module, example.example_of(module, example_inputs, batch_dims or {}))
    made = walk.Walk(graph, module, exported)
    check.check(module, exported, made)
    return TorchModel(
        graph,
        list(made.inputs.values()),
        list(made.outputs.values()),
        list(made.eval_outputs.values()),
        module.state_dict(),
        made.first_names,
    )
