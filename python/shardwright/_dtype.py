"""Element types."""

from typing import TYPE_CHECKING, Any, TypeAlias

from shardwright import _checks, _core

if TYPE_CHECKING:
    import numpy as np

DTypeLike: TypeAlias = "str | type | np.dtype[Any]"


class DType(str):
    """An element type: its name, such as "float32", which also equals NumPy's type of that name."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other if isinstance(other, str) else name_of_type(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def name(self) -> str:
        return str(self)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return to_core(self).itemsize


def name_of_type(value: Any) -> str | None:
    """The name of a NumPy type, or of bool, int or float as NumPy takes them."""
    if _checks.is_numpy(value, "dtype"):
        return str(value.name)
    if not isinstance(value, type):
        return None
    if value in (bool, int, float) or any(base.__module__ == "numpy" for base in value.__mro__):
        import numpy as np

        return str(np.dtype(value).name) if issubclass(value, np.generic | int | float) else None
    return None


def to_core(value: object) -> _core.DType:
    name = value if isinstance(value, str) else name_of_type(value)
    if name is None:
        _checks.refuse(value, "dtype", 'a name such as "float32", or a NumPy type')
    return _core.DType(_checks.text(name, "dtype"))
