"""Compares the results of the two sides."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from shardwright._torch.eager import Results

# Such a number masks something, and would drown the others in a norm.
LARGEST_COMPARED = 1e30
# A gradient that is zero in exact arithmetic is all rounding, so it is measured against this share
# of the other gradients.
FLOOR_OF_GRADIENTS = 1e-2


@dataclasses.dataclass(frozen=True)
class Difference:
    """`error` is the norm of the difference, and `size` that of PyTorch's tensor."""

    kind: str  # A field of Results.
    name: str
    error: float
    size: float

    def __str__(self) -> str:
        what = {"outputs": "the output", "gradients": "the gradient of", "state": "the value of"}
        share = self.error / self.size if self.size else math.inf
        amount = f" by {share:.2g} of its norm" if math.isfinite(share) else ""
        return f'{what[self.kind]} "{self.name}" differs from PyTorch\'s{amount}'


def distance(ours: Any, theirs: Any) -> tuple[float, float]:
    """The norms of the difference and of `theirs`. Where PyTorch has NaN, anything goes."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf, 0
    wide = torch.float32 if theirs.dtype == torch.float32 else torch.float64
    ours, theirs = ours.to("cpu", wide), theirs.to("cpu", wide)
    error, size = float((ours - theirs).norm()), float(theirs.norm())
    if math.isfinite(error + size) and size < LARGEST_COMPARED:
        return error, size
    ours, theirs = (x.double().clamp(-LARGEST_COMPARED, LARGEST_COMPARED) for x in (ours, theirs))
    error = float((ours - theirs)[~theirs.isnan()].norm())
    size = float(theirs[theirs.abs() < LARGEST_COMPARED].norm())
    return math.inf if math.isnan(error) else error, size


def distances(ours: Results, theirs: Results) -> Iterator[Difference]:
    """Outputs, then gradients from the last parameter to the first, then the state."""
    for name in ours.outputs | theirs.outputs:
        found = distance(ours.outputs.get(name), theirs.outputs.get(name))
        yield Difference("outputs", name, *found)
    for name in reversed(theirs.state):
        a, b = ours.gradients.get(name), theirs.gradients.get(name)
        if a is not None or b is not None:
            zeros = torch.zeros_like(theirs.state[name])
            found = distance(zeros if a is None else a, zeros if b is None else b)
            yield Difference("gradients", name, *found)
    # A step whose gradients are not finite changes nothing in a job.
    if all(x.isfinite().all() for x in ours.gradients.values()):
        for name in filter(ours.state.__contains__, theirs.state):
            yield Difference("state", name, *distance(ours.state[name], theirs.state[name]))


def differences(
    ours: Results, theirs: Results, tolerance: float, of_gradients: float
) -> list[Difference]:
    """Returns the differences that exceed their tolerance, which is relative to the norm."""
    found = list(distances(ours, theirs))
    squares = sum(one.size**2 for one in found if one.kind == "gradients")
    mean_square = squares / max(sum(x.numel() for x in theirs.gradients.values()), 1)

    def allowed(one: Difference) -> float:
        if one.kind != "gradients":
            return tolerance * one.size
        floor = FLOOR_OF_GRADIENTS * math.sqrt(mean_square * theirs.state[one.name].numel())
        return of_gradients * one.size + tolerance * floor

    return [one for one in found if one.error > allowed(one)]
