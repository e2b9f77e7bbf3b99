"""Running a plan on worker processes."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

from shardwright import _arrays, _checks, _core, _dtype, _fit
from shardwright._arrays import NDArray
from shardwright._checks import PathLike
from shardwright._graph import Graph, Tensor
from shardwright._handle import Handle
from shardwright._plan import Device, Feeds, Plan, named_arrays, named_tensors
from shardwright.data import Dataset

_jobs: weakref.WeakSet[Job] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class StepResult:
    """What a training step gives.

    `grad_norm` is from before clipping, `step` counts from 1, and `fetched` has a value for each
    tensor of `fetch`.
    """

    loss: float
    grad_norm: float
    lr: float
    step: int
    fetched: list[NDArray]


def _result(figures: tuple[float, float, float, int, list[_core.Array]]) -> StepResult:
    return StepResult(*figures[:4], list(map(_arrays.to_numpy, figures[4])))


def _by_name(arrays: Mapping[str, _core.Array]) -> dict[str, NDArray]:
    return {name: _arrays.to_numpy(array) for name, array in arrays.items()}


class Job(Handle[_core.Job]):
    """One worker process for each rank of a plan, from `sw.launch`.

    Feeds that do not suit the plan raise ValueError or TypeError, and the job goes on. When a
    worker fails, all stop, and that call and every later one raise `sw.Error`. The workers also
    stop on Ctrl-C during a call, at the end of a `with` block, and when the job is dropped. A job
    with an `out` first saves what has changed.
    """

    _plan: Plan

    def __init__(self) -> None:
        raise TypeError("a Job comes from sw.launch")

    @contextlib.contextmanager
    def _workers(self) -> Iterator[_core.Job]:
        try:
            yield self._handle
        except KeyboardInterrupt as interrupt:
            self._close_after(interrupt)
            raise

    @property
    def plan(self) -> Plan:
        """The plan that runs, which is for the device that `launch` chose."""
        return self._plan

    @property
    def graph(self) -> Graph:
        return self._plan._graph

    @property
    def steps_done(self) -> int:
        return self._handle.steps_done()

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids, by rank."""
        return self._handle.worker_pids()

    @property
    def closed(self) -> bool:
        return self._handle.closed()

    def step(
        self,
        feeds: Feeds | None = None,
        lr: float | None = None,
        fetch: Tensor | str | Sequence[Tensor | str] | None = None,
    ) -> StepResult:
        """Runs the next training step. `lr` overrides the optimizer's learning rate in this step.

        `fetch` names tensors of the graph, as this step computes them before its update.
        """
        with self._workers() as workers:
            rate = None if lr is None else _checks.real(lr, "lr")
            wanted = [] if fetch is None else named_tensors(self.graph, fetch, "fetch")
            return _result(workers.step(named_arrays(feeds, "feed"), rate, wanted))

    def fit(
        self,
        data: Dataset | Iterable[Feeds | Sequence[_arrays.ArrayLike]],
        steps: int | None = None,
        *,
        progress: bool = True,
        callback: Callable[[StepResult], object] | None = None,
    ) -> list[StepResult]:
        """Runs `steps` more steps, with a progress bar, and gives each one's result.

        Workers read a dataset of `sw.data` themselves. Any other iterable gives feeds, as dicts or
        in the order of the graph's inputs; it is repeated as needed, or with no `steps` read once.
        `callback` gets each result as its step ends, and may use the job, so workers wait for it.
        """
        count = None if steps is None else _checks.integer(steps, "steps", 63, signed=False)
        if callback is not None and not callable(callback):
            _checks.refuse(callback, "callback", "a function")
        if isinstance(data, Dataset) and count is None:
            raise TypeError("a dataset of sw.data repeats for ever, so fit needs steps")
        total = _fit.length(data) if count is None else count
        results: list[StepResult] = []
        with self._workers() as workers, _fit.Progress(total, progress) as bar:

            def report(result: StepResult) -> None:
                results.append(result)
                bar.advance(result.loss)
                if callback is not None:
                    callback(result)

            def relay(figures: Any) -> None:
                report(_result(figures))

            if not isinstance(data, Dataset):
                for batch in _fit.batches(data, count, self.graph):
                    report(self.step(batch))
            elif callback is None:
                workers.fit(data._handle, count or 0, None, relay)
            else:
                workers.fit(data._handle, count or 0, relay, None)
        return results

    @overload
    def evaluate(self, feeds: Feeds | None, outputs: Tensor | str) -> NDArray: ...  # type: ignore[overload-overlap]
    @overload
    def evaluate(
        self, feeds: Feeds | None = None, outputs: Sequence[Tensor | str] | None = None
    ) -> list[NDArray]: ...
    def evaluate(self, feeds: Feeds | None = None, outputs: Any = None) -> NDArray | list[NDArray]:
        """Computes a tensor of the graph or a list of them, by default the plan's outputs.

        Dropout is off, running statistics are used, and nothing changes.
        """
        return self._compute(_core.Job.evaluate, feeds, outputs)

    @overload
    def predict(self, samples: Feeds, outputs: Tensor | str) -> NDArray: ...  # type: ignore[overload-overlap]
    @overload
    def predict(
        self, samples: Feeds, outputs: Sequence[Tensor | str] | None = None
    ) -> list[NDArray]: ...
    def predict(self, samples: Feeds, outputs: Any = None) -> NDArray | list[NDArray]:
        """As `evaluate`, for any number of samples, each counted once.

        Every output's first dimension must be the batch, and has a row for each sample.
        """
        return self._compute(_core.Job.predict, samples, outputs)

    def _compute(
        self, call: Callable[..., list[_core.Array]], feeds: Feeds | None, outputs: Any
    ) -> NDArray | list[NDArray]:
        with self._workers() as workers:
            wanted = [] if outputs is None else named_tensors(self.graph, outputs, "outputs")
            if outputs is not None and not wanted:
                return []
            arrays = call(workers, named_arrays(feeds, "feed"), wanted)
        results = list(map(_arrays.to_numpy, arrays))
        return results[0] if isinstance(outputs, Tensor | str) else results

    def gradients(self, feeds: Feeds | None = None) -> dict[str, NDArray]:
        """The next step's gradients, before clipping, by parameter. Changes nothing."""
        with self._workers() as workers:
            return _by_name(workers.gradients(named_arrays(feeds, "feed")))

    def parameters(self) -> dict[str, NDArray]:
        """Gathers the unsharded parameters and buffers, by name."""
        with self._workers() as workers:
            return _by_name(workers.parameters())

    def parameter(self, name: str | Tensor) -> NDArray:
        """Gathers one unsharded parameter or buffer."""
        name = name.name if isinstance(name, Tensor) else _checks.text(name, "name")
        with self._workers() as workers:
            return _arrays.to_numpy(workers.parameter(name))

    def set_parameters(self, values: Feeds) -> None:
        """Overwrites the parameters and buffers that are named."""
        with self._workers() as workers:
            workers.set_parameters(named_arrays(values, "value"))

    def save(self, folder: PathLike) -> None:
        """Writes a checkpoint, which any layout can load: weights, optimizer state and the step."""
        with self._workers() as workers:
            workers.save(_checks.path(folder, "folder"))

    def export(
        self,
        folder: PathLike,
        *,
        dtype: object = None,
        tokenizer: PathLike | None = None,
        adapter: bool = False,
    ) -> None:
        """Writes a model from `sw.models` as a new folder that `transformers` loads.

        By default a tensor has the type in which it was imported, or float32 if that type would
        round it. The tokenizer, chat templates and stop tokens are those that it trained with.
        LoRA's matrices are merged into the weights, or with `adapter` are written alone, for
        `peft`.
        """
        with self._workers() as workers:
            warning = workers.export(
                self._plan._handle,
                _checks.path(folder, "folder"),
                None if dtype is None else _dtype.to_core(dtype),
                "" if tokenizer is None else _checks.path(tokenizer, "tokenizer"),
                _checks.flag(adapter, "adapter"),
            )
        if warning:
            warnings.warn(warning, stacklevel=2)

    def checkpoint(self) -> str:
        """Saves among the checkpoints of the job's `out`, and returns the new one's folder."""
        with self._workers() as workers:
            return workers.checkpoint()

    def load(self, folder: PathLike, *, weights_only: bool = False) -> None:
        """Continues from a checkpoint. If it does not suit the graph, nothing changes."""
        with self._workers() as workers:
            if _checks.flag(weights_only, "weights_only"):
                workers.load_parameters(_checks.path(folder, "folder"))
            else:
                workers.load(_checks.path(folder, "folder"))

    def close(self) -> None:
        """Saves a run, stops the workers, and interrupts any other thread's call."""
        self._close_after(None)

    def _close_after(self, error: BaseException | None) -> None:
        """Closes the job, and records in the run's status how the script ended."""
        ending, why = _core.Ending.DONE, ""
        if isinstance(error, KeyboardInterrupt):
            ending, why = _core.Ending.INTERRUPTED, "Ctrl-C"
        elif error is not None and not (isinstance(error, SystemExit) and not error.code):
            account = "".join(traceback.format_exception_only(error)).strip()
            ending = _core.Ending.FAILED
            why = f"the script raised {account}".encode(errors="replace").decode()
        if self._handle.is_ours:
            self._handle.close(ending, why)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close_after(error)

    def __del__(self) -> None:
        # Another thread's SystemExit says that the exit is closing every job.
        if "_handle" in vars(self):
            with contextlib.suppress(SystemExit):
                self.close()

    def __repr__(self) -> str:
        return f"<Job of {self._plan.devices} {self._plan.device} worker(s)>"


def _optional_path(value: PathLike | None, what: str) -> str:
    return "" if value is None else _checks.path(value, what)


def launch(
    plan: Plan,
    device: Device | None = None,
    *,
    log_directory: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    save_every: int = 0,
    save_minutes: float = 10,
    keep_last: int = 0,
    init_from: PathLike | None = None,
    skip_bad_steps: int = 0,
    restarts: int = 0,
    min_devices: int | None = None,
    stop_status: int = 75,
    hostfile: PathLike | None = None,
    local: bool = False,
    address: str | None = None,
    port: int = 0,
    metrics_port: int | None = None,
    tls: bool | None = None,
    hang_timeout: float | None = None,
    start_timeout: float | None = None,
) -> Job:
    """Starts the workers, and returns when they are ready for a step.

    With no `device` here or in `sw.plan`, they use GPUs if this host has any, and a job that
    cannot have one for each is refused. Each rank's log is kept in `log_directory`; by default the
    logs go when the job does. The other arguments are the flags of `shardwright train`.

    With `out`, the job is a run that `shardwright top` and `status` can watch. It saves every ten
    minutes, and however it ends. When it is asked to stop, it saves, and the call under way or the
    next raises `SystemExit(75)`. `restarts` and `min_devices` apply while `fit` reads a dataset of
    `sw.data`. Under srun, mpirun or Kubernetes a run spans all the tasks: the first goes on with
    the script, and the others raise `SystemExit` from this call when the job ends.
    """
    handle = _checks.instance(plan, Plan, "plan")._handle
    logs = _optional_path(log_directory, "log_directory")
    run = _core.RunSettings()
    run.out = _optional_path(out, "out")
    run.resume = _checks.flag(resume, "resume")
    run.save_every = _checks.integer(save_every, "save_every", 63, signed=False)
    run.save_minutes = _checks.real(save_minutes, "save_minutes")
    run.keep_last = _checks.integer(keep_last, "keep_last", 63, signed=False)
    run.init_from = _optional_path(init_from, "init_from")
    run.skip_bad_steps = _checks.integer(skip_bad_steps, "skip_bad_steps", 63, signed=False)
    run.restarts = _checks.integer(restarts, "restarts", 31, signed=False)
    if min_devices is not None:
        run.min_devices = _checks.integer(min_devices, "min_devices", 31, signed=False)
    run.stop_status = _checks.integer(stop_status, "stop_status", 8, signed=False)
    run.hostfile = _optional_path(hostfile, "hostfile")
    run.local = _checks.flag(local, "local")
    run.address = "" if address is None else _checks.text(address, "address")
    run.port = _checks.integer(port, "port", 16, signed=False)
    if metrics_port is not None:
        run.metrics_port = _checks.integer(metrics_port, "metrics_port", 16, signed=False)
    if tls is not None:
        run.tls = _checks.flag(tls, "tls")
    if hang_timeout is not None:
        run.hang_timeout = _checks.real(hang_timeout, "hang_timeout")
    if start_timeout is not None:
        run.start_timeout = _checks.real(start_timeout, "start_timeout")
    handle = handle.for_device(None if device is None else _checks.text(device, "device"))
    if handle.device != plan.device:
        plan = object.__new__(Plan)._adopt(handle, plan._graph)
    job = object.__new__(Job)
    job._plan, job._handle = plan, _core.launch(handle, logs, run)
    _jobs.add(job)
    return job


@atexit.register
def _stop_everything() -> None:
    _core.finish_calls()
    # Python keeps the exception that ended a script, but at a prompt it is only the latest.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    with contextlib.ExitStack() as closing:
        for job in list(_jobs):
            closing.callback(job._close_after, error)


os.register_at_fork(after_in_child=_core.forget_other_threads)
