"""What `Job.fit` needs beside its steps: batches from an iterable, and a progress bar."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Self

from shardwright import _arrays, _checks
from shardwright._graph import Graph
from shardwright._location import warn


def length(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # As from a PyTorch loader over a stream.
        return None


def batches(data: Any, steps: int | None, graph: Graph) -> Iterator[Any]:
    """Yields batches, and takes no more from `data` than it yields."""
    if isinstance(data, Mapping | str | bytes) or not isinstance(data, Iterable):
        _checks.refuse(data, "fit's data", "from sw.data, or an iterable of feeds such as [feeds]")
    done = 0
    while done != steps:
        before = done
        for batch in data:
            yield _feeds(batch, graph)
            done += 1
            if done == steps:
                return
        if steps is None:
            return
        if done == before:
            warn(f"fit's data ran out after {done} of {steps} steps")
            return


def _feeds(batch: Any, graph: Graph) -> Any:
    if isinstance(batch, Mapping):
        return batch
    arrays = [batch] if _arrays.is_array(batch) else batch
    if not isinstance(arrays, list | tuple):
        _checks.refuse(batch, "each batch", "a dict of feeds, or a tuple with one for each input")
    names = [tensor.name for tensor in graph.inputs()]
    if len(arrays) != len(names):
        raise ValueError(f"a batch has {len(arrays)} array(s), but the inputs are {names}")
    return dict(zip(names, arrays, strict=True))


def redraw_seconds() -> float:
    """Returns a progress bar's interval, which is long if a log or a pipe keeps every redraw."""
    live = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    return 0.1 if live else 10


class Progress:
    """A bar on standard error."""

    def __init__(self, total: int | None, shown: bool) -> None:
        self._bar = None
        if _checks.flag(shown, "progress") and sys.stderr is not None and not _closed(sys.stderr):
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit="step", mininterval=redraw_seconds(), miniters=1)

    def advance(self, loss: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss={loss:.4g}", refresh=False)
            self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _closed(stream: object) -> bool:
    return bool(getattr(stream, "closed", False))
