"""How a case is written: a call of Shardwright's, by name, and the same thing in PyTorch.

Each other file here is a family, and has a list `CASES`:

    CASES = [
        case(torch.add, "add", real(3, 1, 4), real(2, 1)),
        case(lambda x: x.sum(0, True), "sum", real(3, 4), 0, keepdims=True),
        case(lambda x: 2 - x, ".__rsub__", real(3), 2),
        case(lambda a, b: a @ b.T, Class("MatMul", transpose_b=True), real(5, 7), real(3, 7)),
        case(lambda *xs: torch.cat(xs, 1), "concat", [real(2, 1), real(2, 4)], axis=1),
        case(lambda x, i: x[1:, i], "[]", real(3, 4), slice(1, None), torch.tensor([2, 0])),
    ]

A name is a function of `ops`, a method if it begins with a dot, or "[]" for indexing. The PyTorch
side gets just the tensors, in order, and gives a tensor, a NumPy array, or a tuple or list of them.
A float64 tensor stands for either wide float: its case runs in float64 and in float32. Every other
tensor keeps its type. A tensor that requires a gradient has its gradient compared.

data/ops-FAMILY.json lists the calls, with a tensor as {"tensor": i}, a type as {"dtype": name},
a float as {"float": text}, a slice as {"slice": [start, stop, step]} and an ellipsis as
{"ellipsis": true}. data/ops-FAMILY.safetensors has each case's inputs "<name>/x<i>", its outputs
"<name>/y<i>", and the gradients "<name>/dx<i>" of the outputs' sum, weighted by `pattern`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pattern import pattern
from torch import Tensor

DRAWS: Counter[tuple[int, ...]] = Counter()


def data(*shape: int) -> Tensor:
    """Numbers in [-2, 2) that float32 holds exactly, with no gradient."""
    DRAWS[shape] += 1
    return 2 * pattern(f"input {DRAWS[shape]} of {shape}", *shape)


def real(*shape: int, scale: float = 1, shift: float = 0) -> Tensor:
    return (data(*shape) * scale + shift).requires_grad_()


def positive(*shape: int) -> Tensor:
    return real(*shape, shift=2.25)


def tied(*shape: int) -> Tensor:
    """Whole numbers from -2 to 2, so that there are ties and zeros."""
    return data(*shape).round().requires_grad_()


def whole(*shape: int, low: int = -8, high: int = 8, dtype: torch.dtype = torch.int64) -> Tensor:
    """Integers from `low` up to, and not including, `high`."""
    return ((data(*shape) + 2) / 4 * (high - low) + low).floor().to(dtype)


class Class:
    """An op's class with its constructor's arguments."""

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs


@dataclass
class Case:
    oracle: Callable[..., Any]
    callee: str | Class
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def case(oracle: Callable[..., Any], callee: str | Class, /, *args: Any, **kwargs: Any) -> Case:
    return Case(oracle, callee, args, kwargs)
