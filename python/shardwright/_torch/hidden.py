"""Finds what a module does that no trace records, even where it changes nothing in two steps.

A clipping hook may not clip, a layer may be dropped once in a thousand steps, and a counter may
only matter after a warm-up. So these are refused for being there, and not for their effect.
"""

import contextlib
import itertools
import numbers
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as trees

from shardwright._torch.places import Place, Places, is_users, line_of
from shardwright._torch.sandbox import state_of

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
HOOK_ADVICE = "A graph runs no hooks. Change the gradient in a torch.autograd.Function instead"


def refuse_shared_storage(module: Any, written: set[str]) -> None:
    """Two tensors of the graph never overlap, so one that changes may not overlap another."""
    by_storage = defaultdict(list)
    for name, x in itertools.chain(module.named_parameters(), module.named_buffers()):
        if x.numel():
            by_storage[x.device, x.untyped_storage().data_ptr()].append((name, x))
    for group in by_storage.values():
        for (name, x), (other, y) in itertools.combinations(group, 2):
            may_change = x.requires_grad or y.requires_grad or {name, other} & written
            if may_change and _overlap(x, y):
                raise ValueError(
                    f'in {Places(module).of_state(name)}, "{name}" shares its storage with '
                    f'"{other}". To tie them, assign one Parameter to both, and not its data'
                )


def _overlap(x: Any, y: Any) -> bool:
    def end(x: Any) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.itemsize)

    if end(x) <= y.data_ptr() or end(y) <= x.data_ptr():
        return False
    if x.itemsize != y.itemsize:
        return True
    # Slices of a matrix's columns interleave.
    taken = torch.zeros(x.untyped_storage().nbytes() // x.itemsize, dtype=torch.bool)
    taken.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(True)
    return bool(taken.as_strided(y.shape, y.stride(), y.storage_offset()).any())


class Watch:
    """Use `step()` around each of two eager steps, in a sandbox. Then read `findings`."""

    def __init__(self, module: Any) -> None:
        self.findings: list[str] = []
        self._module, self._places = module, Places(module)
        # The attributes that the last step changed, each with its layer.
        self.changing: list[tuple[Any, str]] = []
        for name, x in state_of(module).items():
            for hook in list((x._backward_hooks or {}).values()):
                where = self._places.of_state(name, line_of(hook))
                self._watched(hook, where, f'a hook on "{name}"')(torch.ones_like(x))
        for layer in module.modules():
            for hooks in (layer._backward_hooks, layer._backward_pre_hooks):
                for key, hook in hooks.items():
                    where = self._places.of_layer(layer, line_of(hook))
                    hooks[key] = self._watched(hook, where, "a backward hook")

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        register = torch.Tensor.register_hook

        def register_watched(x: Any, hook: Any) -> Any:
            return register(x, self._watched(hook, self._places.here(), "a hook on a tensor"))

        before = self._attributes()
        with (
            mock.patch.object(torch.Tensor, "register_hook", register_watched),
            self._accesses() as accesses,
            _Draws(self._module, self._places, self.findings) as draws,
            self._module.register_forward_hook(draws.__exit__),
        ):
            yield
        after = self._attributes()
        self.changing = [key for key in after if not _is_same(before.get(key), after[key])]
        for key in self.changing:
            self._judge(key[1], accesses.get(key, []))

    def _watched(self, hook: Any, where: Place, what: str) -> Callable[..., Any]:
        """A hook that only looks is harmless."""

        def watched(*args: Any) -> Any:
            given = [x for x in trees.tree_leaves(args) if isinstance(x, torch.Tensor)]
            versions = [x._version for x in given]
            result = hook(*args)
            returned = [x for x in trees.tree_leaves(result) if x is not None]
            is_replaced = not set(map(id, returned)).issubset(map(id, given))
            if is_replaced or versions != [x._version for x in given]:
                self.findings.append(f"in {where}, {what} changes a gradient. {HOOK_ADVICE}")
            return result

        return watched

    def _attributes(self) -> dict[tuple[Any, str], Any]:
        return {
            (layer, name): value
            for layer in self._module.modules()
            for name, value in vars(layer).items()
            if isinstance(value, numbers.Number | str | torch.Tensor)
        }

    @contextlib.contextmanager
    def _accesses(self) -> Iterator[dict[tuple[Any, str], list[tuple[bool, Place]]]]:
        """Records whether each is a write, and where, for attributes that the last step changed."""
        accesses = defaultdict(list)

        def spy(name: str, default: Any) -> property:
            def read(layer: Any) -> Any:
                accesses[layer, name].append((False, self._places.here()))
                value = vars(layer).get(name, default)
                if value is spy:
                    raise AttributeError(name)
                return value

            def write(layer: Any, value: Any) -> None:
                accesses[layer, name].append((True, self._places.here()))
                vars(layer)[name] = value

            return property(read, write, lambda layer: vars(layer).pop(name))

        with contextlib.ExitStack() as patches:
            for kind, name in {(type(layer), name) for layer, name in self.changing}:
                found = spy(name, getattr(kind, name, spy))
                patches.enter_context(mock.patch.object(kind, name, found, create=True))
            yield accesses

    def _judge(self, name: str, accesses: list[tuple[bool, Place]]) -> None:
        """An attribute is harmless if a step sets it first, or only reads it to update it."""
        writes = {where for is_write, where in accesses if is_write}
        reads = [where for _, where in accesses if where not in writes]
        if reads and not accesses[0][0]:
            self.findings.append(
                f"{reads[0]} reads its attribute `{name}`, which changes from step to step, and a "
                "graph is the same in every step. Keep it in a buffer, and choose with torch.where"
            )


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a is b or (not is_fake(a) and not is_fake(b) and torch.equal(a, b))
    return type(a) is type(b) and bool(a == b)


class _Draws:
    """Follows the user's code line by line, until a generator of Python's or NumPy's moves.

    It knows the two global ones, the layers' attributes, and those that running code names.
    """

    def __init__(self, module: Any, places: Places, findings: list[str]) -> None:
        self._places, self._findings = places, findings
        self._known: dict[int, tuple[str, Any, Any]] = {}
        self._last: Place | None = None
        self._learn({"random": random, "numpy.random": np.random}, object)
        for layer in module.modules():
            self._learn(vars(layer))

    def __enter__(self) -> Self:
        self._outer = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer)

    def _learn(self, values: Any, kinds: Any = GENERATORS) -> None:
        for name, value in values.items():
            if issubclass(type(value), kinds) and id(value) not in self._known:
                self._known[id(value)] = name, value, _state(value)

    def _on_call(self, frame: Any, *_: Any) -> Any:
        code = frame.f_code
        if not is_users(code.co_filename):
            return None
        self._learn({name: frame.f_globals.get(name) for name in code.co_names})
        self._learn(frame.f_locals)
        return self._on_line

    def _on_line(self, *_: Any) -> Any:
        for name, generator, state in self._known.values():
            if _state(generator) != state:
                self._findings.append(
                    f"{self._last} draws from `{name}`, and a graph would keep that one draw for "
                    "ever. Draw outside the module, and pass the result as an input"
                )
                sys.settrace(None)
                return None
        self._last = self._places.here()
        return self._on_line


def _state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    parts = (*state.pop("state").values(), *state.values())
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in parts]
