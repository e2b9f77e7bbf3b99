"""Optimizers. Each computes what PyTorch's of that name does, and has its defaults."""

import dataclasses as _dataclasses
import typing as _typing
from collections import abc as _abc

from shardwright import _checks, _core
from shardwright import lr as _lr

__all__ = ["SGD", "AdamW", "Group"]


@_dataclasses.dataclass(frozen=True)
class Group:
    """Other settings for the parameters whose names match the shell pattern `params`.

    A parameter belongs to the first group that it matches, and a group that matches none is an
    error. `groups=` takes a list of these or of dicts with the same keys, or `{pattern: settings}`.
    """

    params: str
    lr: float | _lr.Schedule | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None

    def _to_core(self) -> _core.Group:
        return _core.Group(
            _checks.text(self.params, "a group's params"),
            None if self.lr is None else _lr._to_core(self.lr),
            None if self.betas is None else _betas(self.betas),
            None if self.eps is None else _checks.real(self.eps, "eps"),
            None if self.weight_decay is None else _checks.real(self.weight_decay, "weight_decay"),
            None if self.momentum is None else _checks.real(self.momentum, "momentum"),
        )


_Settings: _typing.TypeAlias = _abc.Mapping[str, _typing.Any]
_Groups: _typing.TypeAlias = _abc.Sequence[Group | _Settings] | _abc.Mapping[str, _Settings]


@_dataclasses.dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent."""

    lr: float | _lr.Schedule = 1e-3
    momentum: float = 0.0
    weight_decay: float = _dataclasses.field(default=0.0, kw_only=True)
    nesterov: bool = _dataclasses.field(default=False, kw_only=True)
    groups: _Groups = _dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self._to_core()

    def _to_core(self) -> _core.Optimizer:
        return _core.sgd(
            _lr._to_core(self.lr),
            _checks.real(self.momentum, "momentum"),
            _checks.real(self.weight_decay, "weight_decay"),
            _groups(self.groups),
            _checks.flag(self.nesterov, "nesterov"),
        )


@_dataclasses.dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay."""

    lr: float | _lr.Schedule = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    groups: _Groups = _dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self._to_core()

    def _to_core(self) -> _core.Optimizer:
        return _core.adamw(
            _lr._to_core(self.lr),
            _betas(self.betas),
            _checks.real(self.eps, "eps"),
            _checks.real(self.weight_decay, "weight_decay"),
            _groups(self.groups),
        )


def _betas(betas: object) -> list[float]:
    pair = [_checks.real(beta, "each of betas") for beta in _checks.items(betas, "betas")]
    if len(pair) != 2:
        raise ValueError(f"betas must be two numbers, not {len(pair)}")
    return pair


def _groups(groups: object) -> list[_core.Group]:
    if isinstance(groups, _abc.Mapping):
        groups = [{"params": key, **_checks.mapping(groups[key], "a group")} for key in groups]
    return [_group(group)._to_core() for group in _checks.items(groups, "groups")]


def _group(group: object) -> Group:
    if isinstance(group, Group):
        return group
    settings = _checks.mapping(group, "a group that is not a sw.optim.Group")
    names = [field.name for field in _dataclasses.fields(Group)]
    if "params" not in settings or not set(settings) <= set(names):
        raise TypeError(f"a group has params, and any of {names[1:]}, but not {list(settings)}")
    return Group(**settings)
