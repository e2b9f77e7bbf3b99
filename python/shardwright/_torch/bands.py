"""Keeps causal and sliding-window masks out of a graph's stored constants."""

from typing import Any

import torch

from shardwright import ops
from shardwright._graph import Graph, Tensor

# A smaller matrix costs less to store than to describe.
FEWEST_ELEMENTS = 1 << 16


def as_band(graph: Graph, value: Any, dtype: str) -> Tensor | None:
    """A matrix that has one value in a band of diagonals and another outside it, from counters."""
    if value.ndim < 2 or value.numel() < FEWEST_ELEMENTS:
        return None
    rows, columns = value.shape[-2:]
    if value.numel() != rows * columns or min(rows, columns) == 1:
        return None
    matrix = value.reshape(rows, columns)
    if not torch.equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    diagonals = torch.cat([matrix[1:, 0].flip(0), matrix[0]])
    changes = ((diagonals[1:] != diagonals[:-1]).nonzero().flatten() + 1).tolist()
    if not 1 <= len(changes) <= 2 or (len(changes) == 2 and diagonals[0] != diagonals[-1]):
        return None
    outside, inside = diagonals[0].item(), diagonals[changes[0]].item()
    if float(outside) != outside or float(inside) != inside:
        return None

    diagonal = graph.arange(columns) - ops.reshape(graph.arange(rows) - (rows - 1), (rows, 1))
    band = diagonal >= changes[0]
    if len(changes) == 2:
        band = band & (diagonal < changes[1])
    chosen = ops.where(band, *(graph.full((), float(x), dtype) for x in (inside, outside)))
    return ops.reshape(chosen, tuple(value.shape))
