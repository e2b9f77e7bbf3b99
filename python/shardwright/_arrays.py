"""Converts arrays to and from the core's. NumPy is imported only on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from shardwright import _checks, _core

if TYPE_CHECKING:
    import numpy as np


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


NDArray: TypeAlias = "np.ndarray[Any, Any]"
ArrayLike: TypeAlias = "NDArray | SupportsDLPack | np.generic | Sequence[Any] | float"

HOST_DEVICES = (1, 3)  # DLPack's numbers for ordinary and for pinned memory.


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def to_core(value: Any, what: str) -> _core.Array:
    """Copies an array in its own dtype. Python's numbers become float64, int64 or bool."""
    if is_array(value) and not _checks.is_numpy(value, "ndarray"):
        return _from_dlpack(value, what)

    import numpy as np

    # NumPy would walk a list that holds itself for ever.
    first, depth = value, 0
    while isinstance(first, list | tuple) and first:
        first, depth = first[0], depth + 1
        if depth > _core.MAX_DIMENSIONS:
            raise ValueError(f"{what} is nested past the limit of {depth - 1} dimensions")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not an array: {error}") from None
    kind = array.dtype.kind
    if kind == "V" and array.dtype.name == "bfloat16":  # As the package ml_dtypes defines it.
        return _core.Array(array.astype(np.float32)).cast(_core.DType("bfloat16"))
    if kind not in "biuf" or array.itemsize > 8 or array.dtype.type.__module__ != "numpy":
        raise TypeError(
            f"{what} must be an array of bools, integers or floats of up to 64 bits, "
            f"not a {type(value).__name__} of {array.dtype.name}"
        )
    if not (array.dtype.isnative and array.flags.aligned and array.flags.c_contiguous):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return _core.Array(array)


def _from_dlpack(value: Any, what: str) -> _core.Array:
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in HOST_DEVICES:
        raise ValueError(f"{what} is on an accelerator. Copy it to the host first")
    # PyTorch exports no tensor that needs a gradient.
    exported = value.detach() if hasattr(value, "detach") else value
    try:
        return _core.Array(exported)
    except TypeError:
        raise TypeError(
            f"{what}, a {type(value).__name__}, gives no DLPack array of bools, integers, "
            "float16, bfloat16, float32 or float64"
        ) from None


def to_numpy(array: _core.Array) -> NDArray:
    """NumPy has no bfloat16, so that comes as float32, which holds it exactly."""
    if array.dtype.name == "bfloat16":
        array = array.cast(_core.DType("float32"))
    result: NDArray = array.numpy()
    return result
