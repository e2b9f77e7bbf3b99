"""Planning, and running a plan in this process."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, overload

from shardwright import _arrays, _checks, _core, optim
from shardwright._arrays import ArrayLike, NDArray
from shardwright._graph import Graph, Tensor, tensors
from shardwright._handle import Handle
from shardwright._location import warn

Feeds: TypeAlias = Mapping[str, ArrayLike] | Mapping[Tensor, ArrayLike]
Device: TypeAlias = Literal["cpu", "cuda"]


@dataclasses.dataclass(frozen=True)
class Collective:
    """`kind` is "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "send"."""

    kind: str
    tensor: str
    groups: list[list[int]]


@dataclasses.dataclass(frozen=True)
class SlowPath:
    """Work that a plan does in a slower or larger way than it could, and what would avoid that.

    `node` is the first of `count` nodes that are slow for the same reason. `extra_seconds`, for
    each step, and `extra_bytes` are their predicted cost over the fast path on one rank.
    """

    kind: str
    node: str
    count: int
    location: str
    why: str
    remedy: str
    extra_seconds: float
    extra_bytes: int
    _text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._text


@dataclasses.dataclass(frozen=True)
class Verification:
    """The largest difference from one device, as a share of its kind's largest magnitude."""

    ok: bool
    error: float
    tolerance: float
    worst: str

    def __bool__(self) -> bool:
        return self.ok


class Plan(Handle[_core.Plan]):
    """A checked plan, from `sw.plan`. It does not change when its graph is marked again.

    Printing it shows each node's stage, sharding, local shape, collectives, and why.
    """

    _graph: Graph

    def __init__(self) -> None:
        raise TypeError("a Plan comes from sw.plan")

    def _adopt(self, handle: _core.Plan, graph: Graph) -> Self:
        self._handle, self._graph = handle, graph
        return self

    @property
    def devices(self) -> int:
        return self._handle.devices

    @property
    def stages(self) -> int:
        return self._handle.stages

    @property
    def device(self) -> str:
        """The kind of device that it is for: "cpu" or "cuda"."""
        return self._handle.device

    @property
    def peak_bytes(self) -> int:
        """The size of the fullest rank's arena."""
        return self._handle.peak_bytes

    @property
    def warnings(self) -> list[str]:
        return self._handle.warnings

    @property
    def slow_paths(self) -> list[SlowPath]:
        """Where it is slower or larger than it could be. The costliest comes first."""
        return [SlowPath(*fields) for fields in self._handle.slow_paths()]

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step, on the cluster that it was planned for."""
        return self._handle.step_seconds

    @property
    def parallel(self) -> str:
        """The layout in degrees, as in "dp=4,tp=2,pp=1,...", or "marks,..." if none describe it."""
        return self._handle.parallel

    def explain(self) -> str:
        """The layout, the predicted speed, where time and memory go, and any runners-up."""
        return self._handle.explain()

    def to_html(self) -> str:
        """The same as one page, with the pipeline's timeline, memory over time and the graph."""
        return self._handle.to_html()

    def marks(self) -> str:
        """Python that gives a graph `g` these marks, and sets `choices` to sw.plan's arguments."""
        return self._handle.marks()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes its marks and choices, for `sw.load_plan` and `shardwright train --plan`."""
        self._handle.save(_checks.path(path, "path"))

    def boxes(self, tensor: Tensor | str, rank: int = 0) -> list[tuple[slice, ...]]:
        """The parts of a tensor that a rank holds, over all micro-batches; none off its stage."""
        (handle,) = named_tensors(self._graph, [tensor], "tensor")
        boxes = self._handle.boxes(handle, _checks.integer(rank, "rank", 32))
        return [tuple(slice(begin, end) for begin, end in box) for box in boxes]

    def collectives(self, phase: str | None = None) -> list[Collective]:
        """Those of "prologue", "forward", "backward" or "epilogue", in order; by default, all."""
        phases = ["prologue", "forward", "backward", "epilogue"] if phase is None else [phase]
        found = [self._handle.collectives(_checks.text(one, "phase")) for one in phases]
        return [Collective(*fields) for of_phase in found for fields in of_phase]

    def verify(self, feeds: Feeds | None = None, steps: int = 1) -> Verification:
        """Runs every rank in this process, in float64, and compares with one device.

        A difference in the outputs, the gradients or the weights raises `sw.Error`.
        """
        count = _checks.integer(steps, "steps", 32)
        result = Verification(*self._handle.verify(named_arrays(feeds, "feed"), count))
        if not result.ok:
            raise _core.Error(
                f"the plan differs from one device by {result.error:.3g} in the {result.worst}, "
                f"past the tolerance of {result.tolerance:.3g}"
            )
        return result

    def __str__(self) -> str:
        return self._handle.to_string()

    def __repr__(self) -> str:
        return f"<Plan for {self.devices} {self.device} device(s) in {self.stages} stage(s)>"


def named_arrays(arrays: Any, what: str) -> dict[str, _core.Array]:
    converted = {}
    for key, value in _checks.mapping({} if arrays is None else arrays, f"the {what}s").items():
        name = key.name if isinstance(key, Tensor) else _checks.text(key, f"a {what}'s name")
        converted[name] = _arrays.to_core(value, f'the {what} "{name}"')
    return converted


def named_tensors(graph: Graph, given: object, what: str) -> list[_core.Tensor]:
    """Tensors or their names: one, or a list."""
    listed = given if isinstance(given, list | tuple) else [given]
    found = [graph.tensor(one) if isinstance(one, str) else one for one in listed]
    return [tensor._handle for tensor in tensors(found, what)]


def _options(
    optimizer: object,
    *,
    clip_norm: object,
    devices: object,
    parallel: object,
    num_micro_batches: object,
    mode: object,
    pipeline_schedule: object,
    device: object,
    precision: object,
    attention: object,
    deterministic: object,
    zero: object,
    zero_group: object,
    memory: object,
    virtual_stages: object,
    cluster: object,
    expansions: object,
    optimizer_dtype: object,
) -> _core.PlanOptions:
    if not isinstance(optimizer, optim.Optimizer | None):
        _checks.refuse(optimizer, "optimizer", "an optimizer of sw.optim, such as sw.optim.AdamW")
    limit = 0 if memory is None else _checks.real(memory, "memory")
    if memory is not None and not 1 <= limit < 2**62:
        raise ValueError(f"memory must be a number of bytes, from 1 to 2**62, not {memory}")

    def count(value: object, what: str) -> int | None:
        return None if value is None else _checks.integer(value, what, 32)

    return _core.PlanOptions(
        None if optimizer is None else optimizer._to_core(),
        0 if clip_norm is None else _checks.real(clip_norm, "clip_norm"),
        count(devices, "devices"),
        None if parallel is None else _checks.text(parallel, "parallel"),
        count(num_micro_batches, "num_micro_batches"),
        _checks.text(mode, "mode"),
        None if pipeline_schedule is None else _checks.text(pipeline_schedule, "pipeline_schedule"),
        "" if device is None else _checks.text(device, "device"),
        _checks.text(precision, "precision"),
        _checks.text(attention, "attention"),
        _checks.flag(deterministic, "deterministic"),
        count(zero, "zero"),
        count(zero_group, "zero_group"),
        count(virtual_stages, "virtual_stages") or 0,
        "" if cluster is None else _checks.path(cluster, "cluster"),
        int(limit),
        {
            _checks.text(library, "a library"): _checks.text(name, "an expansion")
            for library, name in _checks.mapping(expansions or {}, "expansions").items()
        },
        _checks.text(optimizer_dtype, "optimizer_dtype"),
    )


def plan(
    outputs: Tensor | Sequence[Tensor],
    optimizer: optim.Optimizer | None = None,
    *,
    clip_norm: float | None = None,
    devices: int | None = None,
    parallel: str | None = None,
    num_micro_batches: int | None = None,
    mode: str = "semi_auto",
    pipeline_schedule: str | None = None,
    device: Device | None = None,
    precision: str = "fp32",
    attention: str = "fused",
    deterministic: bool = False,
    zero: int | None = None,
    zero_group: int | None = None,
    memory: float | None = None,
    virtual_stages: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    expansions: Mapping[str, str] | None = None,
    optimizer_dtype: str = "fp32",
) -> Plan:
    """Plans a training step on the first of `outputs`, a scalar loss; or, with no optimizer, a
    forward pass with dropout off.

    `parallel` is a layout for any graph, such as "dp=2,tp=2,zero=3" or "auto", as the command's
    `--parallel` takes it. By default it is the one that the graph's model was built with, and any
    other argument wins over it. With no `devices`, the degrees give their number, or else it is 1.
    `mode` is "semi_auto", "auto", "data_parallel" or "stand_alone"; `pipeline_schedule` is "1f1b",
    "gpipe", "interleaved" or "zero_bubble"; `precision` is "fp32", "tf32", "bf16-mixed" or "fp64";
    `attention` is "fused" or "unfused". "auto" searches each choice that is None for the least step
    time on `cluster`, such as "h100:8x8" or a file. `memory` is the most that `peak_bytes` may be.
    `virtual_stages` is how many stages each pipeline rank runs.
    `expansions` says how each library's nodes run, as {"blas": "pure"}.
    `optimizer_dtype` is "fp32", or "bf16" to halve the optimizer's state by stochastic rounding.
    With `deterministic`, a GPU repeats its results bit for bit, as a CPU always does.
    `zero` is the level of ZeRO, from 0 to 3 (FSDP); `zero_group` is the most ranks that share one.
    With no `device`, the plan is for the cluster's, or for GPUs if this host has any.
    What cannot be planned raises `sw.PlanError`.
    """
    wanted = tensors(outputs, "the outputs")
    options = _options(
        optimizer,
        clip_norm=clip_norm,
        devices=devices,
        parallel=parallel,
        num_micro_batches=num_micro_batches,
        mode=mode,
        pipeline_schedule=pipeline_schedule,
        device=device,
        precision=precision,
        attention=attention,
        deterministic=deterministic,
        zero=zero,
        zero_group=zero_group,
        memory=memory,
        virtual_stages=virtual_stages,
        cluster=cluster,
        expansions=expansions,
        optimizer_dtype=optimizer_dtype,
    )
    handle = _core.plan([tensor._handle for tensor in wanted], options)
    return _adopted(handle, wanted[0].graph)


def _adopted(handle: _core.Plan, graph: Graph) -> Plan:
    for message in handle.warnings:
        warn(message)
    return object.__new__(Plan)._adopt(handle, graph)


def load_plan(
    path: str | os.PathLike[str],
    outputs: Tensor | Sequence[Tensor],
    optimizer: optim.Optimizer | None = None,
    *,
    clip_norm: float | None = None,
    cluster: str | os.PathLike[str] | None = None,
    optimizer_dtype: str = "fp32",
) -> Plan:
    """The plan that `Plan.save` wrote for the same graph, with no search.

    The file fixes the marks, the devices and the precision. Another graph's is a ValueError.
    """
    wanted = tensors(outputs, "the outputs")
    given = (plan.__kwdefaults__ or {}) | {
        "clip_norm": clip_norm,
        "cluster": cluster,
        "optimizer_dtype": optimizer_dtype,
    }
    handles = [tensor._handle for tensor in wanted]
    handle = _core.load_plan(_checks.path(path, "path"), handles, _options(optimizer, **given))
    return _adopted(handle, wanted[0].graph)


@overload
def forward(
    outputs: Tensor, feeds: Feeds | None = None, devices: int | None = None, **options: Any
) -> NDArray: ...
@overload
def forward(
    outputs: Sequence[Tensor],
    feeds: Feeds | None = None,
    devices: int | None = None,
    **options: Any,
) -> list[NDArray]: ...
def forward(
    outputs: Tensor | Sequence[Tensor],
    feeds: Feeds | None = None,
    devices: int | None = None,
    **options: Any,
) -> NDArray | list[NDArray]:
    """Computes a tensor, or a list of them, with dropout off. Ranks are threads.

    `options` are those of `plan`. It can use one GPU, so on a host that has any, several ranks need
    `device="cpu"`. Where the devices cannot be shared out among the stages as the marks need, every
    stage runs on them all. A model's own layout applies only on the devices that it was built for.
    """
    wanted = [tensor._handle for tensor in tensors(outputs, "the outputs")]
    defaults = plan.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"forward() has no option {min(unknown)!r}; it takes {', '.join(defaults)}")
    made = _core.plan_forward(wanted, _options(None, **defaults | options | {"devices": devices}))
    for message in made.warnings:
        warn(message)
    arrays = list(map(_arrays.to_numpy, made.run(named_arrays(feeds, "feed"))))
    return arrays[0] if isinstance(outputs, Tensor) else arrays
