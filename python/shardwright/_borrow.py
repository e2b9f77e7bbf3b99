"""Borrows users' arrays, so that kernels read and write them in place."""

from typing import Any

from shardwright import _arrays, _checks, _core

_CUDA = 2  # DLPack's number.


def is_foreign(value: object) -> bool:
    return _arrays.is_array(value) and not _checks.is_numpy(value, "ndarray")


def foreign(value: Any, *, writable: bool) -> _core.Borrowed:
    """Borrows a DLPack array. On a GPU, its own library synchronises it with our stream."""
    value = value.detach() if hasattr(value, "detach") else value
    kind, number = value.__dlpack_device__()
    if kind == _CUDA:
        value = value.__dlpack__(stream=_core.stream_of_gpu(number))
    elif kind not in _arrays.HOST_DEVICES:
        raise ValueError("the array is on a device that is neither the host nor a CUDA GPU")
    return _core.Borrowed(value, writable)


def to_read(value: Any, what: str, *, dense: bool) -> _core.Borrowed:
    """Borrows an input. A NumPy array is copied only if a kernel cannot read it in place."""
    if is_foreign(value):
        return foreign(value, writable=False)
    if _checks.is_numpy(value, "ndarray") and value.dtype.kind in "biuf" and value.itemsize <= 8:
        steps_fit = all(step >= 0 and step % value.itemsize == 0 for step in value.strides)
        if (
            value.dtype.isnative
            and value.flags.aligned
            and steps_fit
            and (value.flags.c_contiguous or not dense)
        ):
            return _core.Borrowed(value, False)
    return _arrays.to_core(value, what).borrow()


class Result:
    """The memory that a kernel writes: `out` itself, or a temporary that `finish` copies to it."""

    def __init__(self, out: Any, dtype: _core.DType, what: str) -> None:
        self._out, self._spare = out, None
        if is_foreign(out):
            self.memory = foreign(out, writable=True)
        elif not _checks.is_numpy(out, "ndarray"):
            _checks.refuse(out, what, "an array to write into")
        elif not out.flags.writeable:
            raise ValueError(f"{what} is read-only")
        elif out.dtype.name == dtype.name and out.dtype.isnative and out.flags.carray:
            self.memory = _core.Borrowed(out, True)
        else:
            self._spare = _core.Array(dtype, list(out.shape))
            self.memory = self._spare.borrow()

    def finish(self) -> None:
        if self._spare is not None:
            self._out[...] = _arrays.to_numpy(self._spare)
