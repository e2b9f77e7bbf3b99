"""How tensor expressions become loops."""

from collections.abc import Sequence

from shardwright import _checks, _core
from shardwright._location import located
from shardwright.te._expr import Axis, axes_of
from shardwright.te._tensor import Operation, Tensor, handles_of


def _loop(axis: Axis) -> _core.Axis:
    return _checks.instance(axis, Axis, "a loop")._handle


def _one(tensor: Tensor | Operation) -> _core.TeTensor:
    return handles_of([tensor], "a stage's tensor")[0]


def thread_axis(name: str) -> str:
    """What `Stage.bind` takes: "blockIdx.x" ... "threadIdx.z"."""
    return name


class Stage:
    """The loops of one computed tensor. What cannot be done is a ValueError that says why."""

    def __init__(self, handle: _core.Stage) -> None:
        self._handle = handle

    @property
    def op(self) -> Operation:
        return Operation(self._handle.tensor)

    @property
    def loops(self) -> list[Axis]:
        """The stage's loops, from the outermost."""
        return list(map(Axis, self._handle.loops))

    @located
    def split(
        self, axis: Axis, factor: int | None = None, nparts: int | None = None
    ) -> tuple[Axis, Axis]:
        """Splits a loop into (outer, inner): the inner has `factor` steps, or the outer `nparts`.

        Tails are safe.
        """
        if (factor is None) == (nparts is None):
            raise TypeError("split takes either a factor or nparts")
        split = self._handle.split if nparts is None else self._handle.split_into
        outer, inner = split(
            _loop(axis), _checks.integer(factor if nparts is None else nparts, "the factor")
        )
        return Axis(outer), Axis(inner)

    @located
    def fuse(self, *axes: Axis) -> Axis:
        """Fuses adjacent loops, given from the outermost, into one."""
        return Axis(self._handle.fuse(axes_of(axes)))

    @located
    def reorder(self, *axes: Axis) -> None:
        """Puts these loops in this order, in the places that they hold between them."""
        self._handle.reorder(axes_of(axes))

    @located
    def tile(self, x: Axis, y: Axis, x_factor: int, y_factor: int) -> tuple[Axis, ...]:
        """Tiles two loops, and returns (x outer, y outer, x inner, y inner)."""
        x_size, y_size = (_checks.integer(each, "a factor") for each in (x_factor, y_factor))
        return tuple(map(Axis, self._handle.tile(_loop(x), _loop(y), x_size, y_size)))

    @located
    def compute_at(self, stage: "Stage", axis: Axis) -> None:
        """Computes, in each step of a reader's loop, only the part that the step reads."""
        self._handle.compute_at(_checks.instance(stage, Stage, "stage")._handle, _loop(axis))

    @located
    def compute_inline(self) -> None:
        """Computes each element where it is read, with no buffer."""
        self._handle.compute_inline()

    def compute_root(self) -> None:
        self._handle.compute_root()

    @located
    def set_scope(self, scope: str) -> None:
        """Where it is computed at another stage: "local" to a thread, or "shared" by a block."""
        self._handle.set_scope(_checks.text(scope, "scope"))

    @located
    def bind(self, axis: Axis, thread: str) -> None:
        """Binds a loop to a GPU's thread axis. On a CPU, blocks are tasks and threads a loop."""
        self._handle.bind(_loop(axis), _checks.text(thread, "a thread axis"))

    @located
    def unroll(self, axis: Axis) -> None:
        self._handle.unroll(_loop(axis))

    @located
    def vectorize(self, axis: Axis) -> None:
        self._handle.vectorize(_loop(axis))

    @located
    def parallel(self, axis: Axis) -> None:
        """Runs a loop in parallel over a CPU's threads, or a GPU's blocks."""
        self._handle.parallel(_loop(axis))


class Schedule:
    """`schedule[tensor]` is that tensor's stage."""

    def __init__(self, handle: _core.TeSchedule) -> None:
        self._handle = handle

    @located
    def __getitem__(self, tensor: Tensor | Operation) -> Stage:
        return Stage(self._handle.stage(_one(tensor)))

    @located
    def cache_read(
        self, tensor: Tensor, scope: str, readers: Sequence[Tensor | Operation]
    ) -> Tensor:
        """A copy of `tensor`, which `readers` then read in its place."""
        listed = handles_of(readers, "each reader")
        return Tensor(self._handle.cache_read(_one(tensor), _checks.text(scope, "scope"), listed))

    @located
    def cache_write(self, tensor: Tensor, scope: str) -> Tensor:
        """A new stage that does the work of `tensor`'s, which then only copies it."""
        return Tensor(self._handle.cache_write(_one(tensor), _checks.text(scope, "scope")))

    @located
    def rfactor(self, tensor: Tensor, axis: Axis) -> Tensor:
        """A new stage, whose first axis has a partial result for each step of a reduced loop."""
        return Tensor(self._handle.rfactor(_one(tensor), _loop(axis)))


@located
def create_schedule(outputs: Tensor | Operation | Sequence[Tensor | Operation]) -> Schedule:
    return Schedule(_core.TeSchedule(handles_of(outputs, "each output")))
