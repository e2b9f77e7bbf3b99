"""Optimizers. Each computes what PyTorch's of that name does, and has its defaults."""

import dataclasses as _dataclasses
import typing as _typing
from collections import abc as _abc

from shardwright import _checks, _core
from shardwright import lr as _lr

__all__ = ["SGD", "AdamW", "Group", "Optimizer"]

# The core's table: for each optimizer, the default of each hyperparameter.
_DEFAULTS: dict[str, dict[str, _typing.Any]] = _core.optimizer_defaults()


class Optimizer:
    """The base of the optimizers, which are dataclasses with a field for each hyperparameter."""

    _name: _typing.ClassVar[str]  # Its name in the core's table.
    lr: float | _lr.Schedule
    groups: "_Groups"

    def __init__(self) -> None:
        raise TypeError("sw.optim.Optimizer is only a base class. Use one such as sw.optim.AdamW.")

    def __post_init__(self) -> None:
        self._to_core()

    def _settings(self) -> dict[str, object]:
        defaults = _DEFAULTS[self._name]
        return {name: _setting(name, getattr(self, name), defaults[name]) for name in defaults}

    def _to_core(self) -> _core.Optimizer:
        rate = _lr._to_core(self.lr)
        return _core.Optimizer(self._name, rate, self._settings(), _groups(self.groups))


@_dataclasses.dataclass(frozen=True)
class Group:
    """Other settings for the parameters whose names match the shell pattern `params`.

    A parameter belongs to the first group that it matches, and a group that matches none is an
    error. `groups=` takes a list of these or of dicts with the same keys, or `{pattern: settings}`.
    A group with an `optimizer` is updated by that one, with its rate and settings.
    """

    params: str
    lr: float | _lr.Schedule | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    optimizer: Optimizer | None = _dataclasses.field(default=None, kw_only=True)

    def _to_core(self) -> _core.Group:
        params = _checks.text(self.params, "a group's params")
        name, rate, settings = "", self.lr, dict[str, object]()
        if self.optimizer is not None:
            if not isinstance(self.optimizer, Optimizer):
                _checks.refuse(self.optimizer, "a group's optimizer", "an optimizer of sw.optim")
            if self.optimizer.groups:
                raise ValueError(f'the optimizer of the group "{params}" must have no groups')
            name, settings = self.optimizer._name, self.optimizer._settings()
            rate = self.optimizer.lr if rate is None else rate
        for defaults in _DEFAULTS.values():
            for key, default in defaults.items():
                if (value := getattr(self, key, None)) is not None:
                    settings[key] = _setting(key, value, default)
        return _core.Group(params, None if rate is None else _lr._to_core(rate), settings, name)


_Settings: _typing.TypeAlias = _abc.Mapping[str, _typing.Any]
_Groups: _typing.TypeAlias = _abc.Sequence[Group | _Settings] | _abc.Mapping[str, _Settings]


@_dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent."""

    _name = "sgd"
    lr: float | _lr.Schedule = 1e-3
    momentum: float = _DEFAULTS[_name]["momentum"]
    _: _dataclasses.KW_ONLY
    weight_decay: float = _DEFAULTS[_name]["weight_decay"]
    nesterov: bool = _DEFAULTS[_name]["nesterov"]
    groups: _Groups = ()


@_dataclasses.dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    _name = "adamw"
    lr: float | _lr.Schedule = 1e-3
    betas: tuple[float, float] = tuple(_DEFAULTS[_name]["betas"])
    eps: float = _DEFAULTS[_name]["eps"]
    weight_decay: float = _DEFAULTS[_name]["weight_decay"]
    _: _dataclasses.KW_ONLY
    groups: _Groups = ()


def _setting(name: str, value: object, default: object) -> object:
    """`value` in the type of the hyperparameter's default. The core checks its range."""
    if isinstance(default, bool):
        return _checks.flag(value, name)
    if isinstance(default, int):
        return _checks.integer(value, name)
    if not isinstance(default, list):
        return _checks.real(value, name)
    numbers = [_checks.real(each, f"each of {name}") for each in _checks.items(value, name)]
    if len(numbers) != len(default):
        raise ValueError(f"{name} must be {len(default)} numbers, not {len(numbers)}")
    return numbers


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
