"""Lets the importer run a module, and leaves the module as it was.

A deep copy would not do. A closure or a wrapped `forward` in the copy still calls the original's
layers, hooks on parameters are lost, and many modules cannot be copied at all.
"""

import collections
import contextlib
import dataclasses
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# How far below a layer's attributes the containers are restored.
MOST_DEPTH = 4


def state_of(module: Any) -> dict[str, Any]:
    """Parameters and buffers, a tied one by each of its names."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return parameters | dict(module.named_buffers(remove_duplicate=False))


@contextlib.contextmanager
def restored(module: Any) -> Iterator[list[Any]]:
    """Undoes changes to attributes and to the global generators. Gives the tensors it has met."""
    contents: dict[int, tuple[Any, Any]] = {}
    tensors: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            tensors[id(value)] = value
        elif isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            value = getattr(value, "__dict__", None)
        if depth > MOST_DEPTH or id(value) in contents:
            return
        if isinstance(value, dict | list | set | collections.deque):
            contents[id(value)] = value, _items(value)
        elif not isinstance(value, tuple):
            return
        for item in value.values() if isinstance(value, dict) else value:
            visit(item, depth + 1)

    for layer in module.modules():
        visit(vars(layer), 0)
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield list(tensors.values())
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for container, items in contents.values():
            _refill(container, items)


@contextlib.contextmanager
def on_copies(module: Any) -> Iterator[None]:
    """As `restored`, and meanwhile the module's tensors hold copies and have no gradients."""
    with restored(module) as tensors:
        leaves = [x for x in tensors if x.is_leaf and not x.is_inference()]
        originals = [(x, x.data, x.grad, x.requires_grad) for x in leaves]
        try:
            for x in leaves:
                x.data, x.grad = x.data.clone(), None
            yield
        finally:
            for x, data, gradient, is_trained in originals:
                # A write of an activation into a buffer has given the buffer a history.
                if not x.is_leaf:
                    x.detach_()
                x.data = data
                x.requires_grad_(is_trained).grad = gradient


def _items(container: Any) -> list[Any]:
    """A dict gives its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        for key, value in zip(items[:count], items[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
