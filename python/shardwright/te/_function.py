"""From a schedule to something that runs on arrays."""

from collections.abc import Sequence
from typing import Any

from shardwright import _arrays, _borrow, _checks, _core
from shardwright._location import located
from shardwright.te._schedule import Schedule
from shardwright.te._tensor import Tensor, handles_of


class Lowered:
    """Prints as its loop nest. Later changes to its schedule leave it alone."""

    def __init__(self, handle: _core.Lowered, tensors: list[_core.TeTensor]) -> None:
        self._handle, self._tensors = handle, tensors

    def __str__(self) -> str:
        return self._handle.to_string()

    __repr__ = __str__


class Function:
    """Takes an array for each tensor, and fills the computed ones. The first call compiles."""

    def __init__(self, handle: _core.Function, tensors: list[_core.TeTensor]) -> None:
        self._handle, self._tensors = handle, tensors

    @property
    def source(self) -> str:
        return self._handle.source

    def __str__(self) -> str:
        return self.source

    @located
    def __call__(self, *arrays: Any) -> None:
        self._run(arrays, interprets=False)

    @located
    def interpret(self, *arrays: Any) -> None:
        """Runs it in a slow interpreter, with no compiler or GPU.

        It checks every access and barrier.
        """
        self._run(arrays, interprets=True)

    def _run(self, arrays: Sequence[Any], *, interprets: bool) -> None:
        if len(arrays) != len(self._tensors):
            names = ", ".join(tensor.name for tensor in self._tensors)
            raise TypeError(
                f"the function takes an array for each of ({names}), but got {len(arrays)}"
            )
        memory, results = [], []
        for array, tensor in zip(arrays, self._tensors, strict=True):
            what, wanted = f'the array for "{tensor.name}"', tensor.dtype.name
            given = array.dtype.name if _checks.is_numpy(array, "ndarray") else wanted
            # NumPy has no bfloat16, so float32 stands for it.
            stands_in = (wanted, given) == ("bfloat16", "float32")
            if tensor.is_placeholder:
                narrow = _arrays.to_core(array, what).cast(tensor.dtype) if stands_in else None
                memory.append(
                    narrow.borrow() if narrow else _borrow.to_read(array, what, dense=True)
                )
                continue
            # A tensor of indices or whole numbers has a type that its user never chose.
            if given != wanted and not stands_in and "int" not in wanted:
                raise TypeError(f"{what} is {given}, not {wanted}")
            results.append(_borrow.Result(array, tensor.dtype, what))
            memory.append(results[-1].memory)
        self._handle.run(memory, interprets)
        for result in results:
            result.finish()


@located
def lower(schedule: Schedule, tensors: Sequence[Tensor]) -> Lowered:
    """Infers bounds. `tensors` are the arguments: each placeholder that is read, and the results.

    A read that is out of bounds, or a schedule that is not legal, is a ValueError.
    """
    handles = handles_of(tensors, "each of the tensors")
    return Lowered(_checks.instance(schedule, Schedule, "schedule")._handle.lower(handles), handles)


@located
def build(lowered: Lowered, target: str = "cpu") -> Function:
    """Builds a function for "cpu" or "cuda". It needs no device until the function is called."""
    handle = _checks.instance(lowered, Lowered, "lowered")._handle
    return Function(handle.build(_checks.text(target, "target")), lowered._tensors)
