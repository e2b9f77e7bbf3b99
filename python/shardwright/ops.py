"""Every op as a class, which can be marked, and as a function. Their declarations spell them."""

from shardwright import _calls, _core, _primitive

_public = {
    "Primitive": _primitive.Primitive,
    **{name: _primitive.python_class(found) for name, found in _primitive.DECLARED.items()},
    **{found.name: _calls.python_function(found, __name__) for found in _core.functions()},
}
__all__ = sorted(_public)
globals().update(_public)
