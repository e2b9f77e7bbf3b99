"""Functions of tensors that also take plain arrays."""

from collections.abc import Callable
from typing import Any

from shardwright._graph import Graph, Tensor
from shardwright._plan import forward


def apply(function: Callable[..., Any], operands: tuple[Any, ...], devices: int = 1) -> Any:
    """With a tensor among the operands, adds to its graph. Otherwise computes on the CPU, now."""
    beside = next((each.graph for each in operands if isinstance(each, Tensor)), None)
    graph = beside or Graph()
    results = function(
        *(each if isinstance(each, Tensor) else graph.constant(each) for each in operands)
    )
    if beside is not None:
        return results
    computed = forward(results, devices=devices, device="cpu")
    return tuple(computed) if isinstance(results, tuple) else computed
