"""Learning-rate schedules, which an optimizer takes as its `lr`."""

import dataclasses as _dataclasses
import typing as _typing

from shardwright import _checks, _core

__all__ = ["Schedule", "constant", "cosine", "linear"]


@_dataclasses.dataclass(frozen=True)
class Schedule:
    """The rate of step n, counted from 1, is `peak * n / warmup_steps` up to `warmup_steps`.

    The next step has `peak`, and the rate then decays so as to be `floor` from step `steps + 1` on.
    """

    peak: float
    decay: _typing.Literal["constant", "linear", "cosine"] = "constant"
    steps: int = 0
    warmup_steps: int = 0
    floor: float = 0.0

    def __post_init__(self) -> None:
        _to_core(self)

    def __call__(self, step: int) -> float:
        """The rate of a step, counted from 1."""
        return _to_core(self).rate_at(_checks.integer(step, "step"))


def constant(peak: float, warmup_steps: int = 0) -> Schedule:
    """Rises to `peak`, and stays there."""
    return Schedule(peak, "constant", 0, warmup_steps)


def linear(peak: float, steps: int, warmup_steps: int = 0, floor: float = 0.0) -> Schedule:
    """Rises to `peak`, and falls in a line to `floor` over the rest of `steps`."""
    return Schedule(peak, "linear", steps, warmup_steps, floor)


def cosine(peak: float, steps: int, warmup_steps: int = 0, floor: float = 0.0) -> Schedule:
    """Rises to `peak`, and falls along half a cosine to `floor` over the rest of `steps`."""
    return Schedule(peak, "cosine", steps, warmup_steps, floor)


def _to_core(lr: float | Schedule) -> _core.Schedule:
    if not isinstance(lr, Schedule):
        return _core.Schedule(_checks.real(lr, "lr, if not a schedule,"), "constant", 0, 0, 0)
    return _core.Schedule(
        _checks.real(lr.peak, "peak"),
        _checks.text(lr.decay, "decay"),
        _checks.integer(lr.steps, "steps"),
        _checks.integer(lr.warmup_steps, "warmup_steps"),
        _checks.real(lr.floor, "floor"),
    )
