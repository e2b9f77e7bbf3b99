"""Traces a `torch.autograd.Function` together with its own backward pass."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionCtx, FunctionMeta

from shardwright._torch import markers
from shardwright._torch.table import require


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    """Has every function that is applied inside traced with its backward pass.

    `Function.apply` is written in C++, and users keep references to it, so it cannot be replaced.
    It does look up `forward` and `setup_context` on each call, and a property of the metaclass
    wins that look-up for all classes, even those that are defined later.
    """

    def forward_of(function: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not args or type(args[0]) is not function._backward_cls:
                return _own(function, "forward")(*args, **kwargs)
            # Autograd connects the context to the arguments only if it records this call.
            is_recorded = bool(args[0].next_functions)
            needed = tuple(is_recorded and one for one in args[0].needs_input_grad)
            return _traced(function, needed, *args[1:], **kwargs)

        return _own(function, "forward") if _is_internal(function) else forward

    def setup_of(function: Any) -> Any:
        return _own(function if _is_internal(function) else Function, "setup_context")

    with (
        mock.patch.object(FunctionMeta, "forward", property(forward_of), create=True),
        mock.patch.object(FunctionMeta, "setup_context", property(setup_of), create=True),
    ):
        yield


def _is_internal(function: Any) -> bool:
    """Such a function is how PyTorch differentiates an operator, as `torch.cond`."""
    return bool(function.__module__.startswith("torch._"))


def _own(function: Any, name: str) -> Any:
    """The method that the class would give if nothing were intercepted."""
    holder = next(base for base in function.__mro__ if name in vars(base))
    return vars(holder)[name].__get__(None, function)


class _Context(FunctionCtx):
    def __init__(self, needed: tuple[bool, ...]) -> None:
        self.needs_input_grad = needed
        self.to_save: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """Copies, since a backward pass may overwrite what the forward pass has yet to read."""
        return tuple(None if x is None else x.clone() for x in self.to_save)


def _traced(function: Any, needed: tuple[bool, ...], *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` and at once `backward`, and ties them together. Gradients are off here."""
    forward, setup = _own(function, "forward"), _own(function, "setup_context")
    if setup is _own(Function, "setup_context"):
        context = _Context(needed)
        result = forward(context, *args, **kwargs)
    else:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
        context = _Context(needed + (False,) * (len(args) - len(needed)))
        result = forward(*args, **bound.kwargs)
        setup(context, args, result)
    results = list(result) if isinstance(result, tuple) else [result]
    if not any(needed):
        return result

    floats = [
        k
        for k, y in enumerate(results)
        if isinstance(y, torch.Tensor)
        and y.is_floating_point()
        and not any(y is x for x in context.non_differentiable)
    ]
    values = [markers.STOP_GRADIENT(results[k]) for k in floats]
    incoming = list(map(markers.INCOMING_GRADIENT, values))
    gradients = [torch.zeros_like(y) if isinstance(y, torch.Tensor) else None for y in results]
    for k, gradient in zip(floats, incoming, strict=True):
        gradients[k] = gradient.clone()
    pairs = _formulas(function, context, args, gradients) if floats else []
    if not pairs:
        return result

    arguments, formulas = map(list, zip(*pairs, strict=True))
    with torch.enable_grad():
        tied = markers.CUSTOM_GRADIENT(values, incoming, arguments, formulas)
        for k, y in zip(floats, tied, strict=True):
            if any(results[k] is x for x in context.dirty_tensors):
                results[k].copy_(y)
            results[k] = y
    return tuple(results) if isinstance(result, tuple) else results[0]


def _formulas(function: Any, context: _Context, args: Any, gradients: Any) -> list[tuple[Any, Any]]:
    """Each argument that gets a gradient, with that gradient."""
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    if backward is Function.backward:
        return []
    is_boxed = getattr(function, "boxed_grads_call", False)
    found = backward(context, gradients) if is_boxed else backward(context, *gradients)
    found = found if isinstance(found, tuple) else (found,)
    require(
        len(found) >= len(args),
        f"{function.__name__}.backward gives {len(found)} gradient(s) for {len(args)} arguments",
    )
    return [
        (x, gradient.sum_to_size(x.shape).to(x.dtype))
        for x, gradient, is_needed in zip(args, found, context.needs_input_grad, strict=False)
        if is_needed and gradient is not None
    ]
