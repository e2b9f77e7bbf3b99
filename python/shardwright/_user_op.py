"""Ops that users write as tensor expressions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright import _checks, _core, _primitive, te
from shardwright._location import located
from shardwright._primitive import Primitive
from shardwright.te._expr import as_tuple
from shardwright.te._tensor import handles_of

Body = Callable[..., Any]
CoreBody = Callable[[Sequence[_core.TeTensor], Mapping[str, Any]], list[_core.TeTensor]]


def core_body(body: Body, *, is_grad: bool = False) -> CoreBody:
    """A gradient that is None is zero."""
    if not callable(body):
        _checks.refuse(body, "a body", "a function of te tensors")

    def run(inputs: Sequence[_core.TeTensor], settings: Mapping[str, Any]) -> list[_core.TeTensor]:
        named = {name: _primitive.python_attr(value) for name, value in settings.items()}
        results = list(as_tuple(body(*map(te.Tensor, inputs), **named)))
        for k, (result, given) in enumerate(zip(results, inputs, strict=False)):
            if is_grad and result is None:
                results[k] = te.compute(given.shape, lambda *_: 0.0)
        return handles_of(results, "what a body gives")

    return run


def primitive_class(name: str, make: Callable[..., _core.Primitive], doc: str | None) -> type[Any]:
    @located
    def init(self: Primitive, **settings: Any) -> None:
        self._adopt(make(**settings))
        if type(self).check_elim is not Primitive.check_elim:
            self._handle.override_check_elim()

    return type(_checks.text(name, "name"), (Primitive,), {"__init__": init, "__doc__": doc})


@located
def register_op(name: str, body: Body, grad: Body | None = None) -> type[Any]:
    """A class of primitives, which shard, fuse, and are saved and sent as expressions.

    `body` maps a te tensor for each input to a `te.compute`, or to a tuple of them. `grad` maps the
    inputs, then the results, then their gradients, to a gradient for each input; with none, `body`
    is differentiated. The keywords that the class is called with go to both.
    """

    def make(**settings: Any) -> _core.Primitive:
        backward = grad and core_body(functools.partial(grad, **settings), is_grad=True)
        return _core.user_op(name, core_body(functools.partial(body, **settings)), backward)

    made = primitive_class(name, make, body.__doc__)
    make()  # Checks the arguments.
    return made
