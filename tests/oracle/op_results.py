"""Runs a family of cases in PyTorch. cases/case.py describes what comes of it."""

from collections import Counter
from importlib import import_module
from typing import Any

import torch
from cases.case import DRAWS, Case, Class
from pattern import pattern
from torch import Tensor


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """`value` for JSON. Its tensors are added to `tensors`."""
    match value:
        case Tensor():
            tensors.append(value.detach().clone().requires_grad_(value.requires_grad))
            return {"tensor": len(tensors) - 1}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case float():
            return {"float": repr(value)}
        case slice():
            return {"slice": [value.start, value.stop, value.step]}
        case list() | tuple():
            return [encode(item, tensors) for item in value]
    return {"ellipsis": True} if value is ... else value


def encode_call(call: Case | Class, tensors: list[Tensor]) -> dict[str, Any]:
    return {
        "args": encode(call.args, tensors),
        "kwargs": {key: encode(value, tensors) for key, value in call.kwargs.items()},
    }


def run(name: str, case: Case, inputs: list[Tensor]) -> dict[str, Tensor]:
    result = case.oracle(*inputs)
    results = {}
    loss = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for i, output in enumerate(result if isinstance(result, tuple | list) else [result]):
        y = results[f"{name}/y{i}"] = torch.as_tensor(output)
        if y.requires_grad:
            loss = loss + (y * pattern(f"{name}/dy{i}", *y.shape)).sum()
    loss.backward()
    for i, x in enumerate(inputs):
        if x.dtype == torch.float64:
            exact = (x.float() == x) | x.isnan()
            assert exact.all(), f"float32 does not hold an input of {name}"
        results[f"{name}/x{i}"] = x
        if x.grad is not None:
            results[f"{name}/dx{i}"] = x.grad
    return results


def op_results(family: str) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """The family's calls, and their tensors."""
    DRAWS.clear()
    calls, results = [], {}
    seen: Counter[str] = Counter()
    for case in import_module(f"cases.{family}").CASES:
        inputs: list[Tensor] = []
        call = encode_call(case, inputs)
        if isinstance(case.callee, Class):
            call |= {"class": encode_call(case.callee, inputs)}
        callee = case.callee.name if isinstance(case.callee, Class) else case.callee
        seen[callee] += 1
        name = f"{callee}#{seen[callee]}"
        calls.append({"name": name, "callee": callee} | call)
        results |= run(name, case, inputs)
    return calls, results
