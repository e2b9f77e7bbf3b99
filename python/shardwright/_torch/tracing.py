"""Watches the module while the exporter traces it, and notes on each node what the exporter drops.

That is whether gradients were on, autocast, the checkpointed call around it, and the user's line.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as trees
from torch.utils import checkpoint

from shardwright._torch import functions, statistics
from shardwright._torch.places import Place, Places
from shardwright._torch.sandbox import state_of
from shardwright._torch.table import require

_SWITCHES = (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)


@dataclasses.dataclass(frozen=True)
class Note:
    place: Place | None = None
    has_gradients: bool = True
    autocast: tuple[str, Any] | None = None  # A kind of device, and the type that it computes in.
    checkpoint: int | None = None  # The number of the outermost checkpointed call.


def note_of(node: Any) -> Note:
    note: Note = node.meta.get("custom", {}).get("shardwright", Note())
    return note


@contextlib.contextmanager
def watched(module: Any) -> Iterator[None]:
    """The program that is exported inside has a note on each node, and no subgraph for a mode."""
    watcher = _Watcher(module)
    with (
        watcher.patches,
        statistics.traceable_averages(module),
        module.register_forward_pre_hook(watcher.begin, prepend=True),
        module.register_forward_hook(watcher.end),
    ):
        yield


def autocast_around(node: Any) -> None:
    """Turns a node's autocast on again, for the next trace."""
    if autocast := note_of(node).autocast:
        with node.graph.inserting_before(node):
            mode = node.graph.call_function(_enter_autocast, (*autocast, True, False))
        with node.graph.inserting_after(node):
            node.graph.call_function(_exit_autocast, (mode,))


def _set_data(x: Any, value: Any) -> None:
    require(
        (x.shape, x.dtype) == (value.shape, value.dtype),
        "the module assigns to `.data` a tensor of another shape or type",
    )
    x.detach().copy_(value.detach())


class _Watcher:
    def __init__(self, module: Any) -> None:
        self.patches = contextlib.ExitStack()
        self._module, self._places = module, Places(module)
        self._depth = 0  # A module may call itself.
        self._buffers: dict[str, Any] = {}  # As the trace began.
        self._switches: list[Any] = []
        self._checkpoint: int | None = None
        self._checkpoints = 0
        self._replays: list[Callable[[], Any]] = []

    def begin(self, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._buffers = dict(self._module.named_buffers())
        create_node = TracerBase.create_node

        def create_noted(*args: Any, **kwargs: Any) -> Any:
            return self._noted(create_node(*args, **kwargs))

        for patch in (
            mock.patch.object(TracerBase, "create_node", create_noted),
            mock.patch.object(FakeTensor, "data", property(lambda x: x.detach(), _set_data)),
            mock.patch.object(checkpoint, "_checkpoint_impl", self._checkpointed),
            functions.intercepted(),
        ):
            self.patches.enter_context(patch)

    def end(self, *_: Any) -> None:
        if self._depth == 1:
            while self._replays:
                self._replays.pop()()
            self._copy_assigned_buffers()
            self.patches.close()
            for node in reversed(self._switches):
                node.graph.erase_node(node)
        self._depth -= 1

    def _copy_assigned_buffers(self) -> None:
        """The exporter writes them one by one at the end, so none may be another's old tensor."""
        for name, before in self._buffers.items():
            path, _, attribute = name.rpartition(".")
            layer = self._module.get_submodule(path)
            if (now := layer._buffers.get(attribute)) is not None and now is not before:
                setattr(layer, attribute, now.clone())

    def _noted(self, node: Any) -> Any:
        if node.target in _SWITCHES:
            self._switches.append(node)
        device = next(filter(torch.is_autocast_enabled, ("cpu", "cuda")), None)
        autocast = (device, torch.get_autocast_dtype(device)) if device else None
        note = Note(self._places.here(), torch.is_grad_enabled(), autocast, self._checkpoint)
        node.meta["custom"] = node.meta.get("custom", {}) | {"shardwright": note}
        return node

    def _checkpointed(
        self, function: Any, args: Any, kwargs: Any, use_reentrant: bool | None = None, **_: Any
    ) -> Any:
        """Stands for both kinds of `torch.utils.checkpoint`."""
        # The reentrant kind passes gradients only if one of its own arguments needs one.
        is_detached = use_reentrant is not False and not any(map(_needs_gradient, args))
        if is_detached or not torch.is_grad_enabled():
            with torch.no_grad():
                return function(*args, **kwargs)
        outer, before = self._checkpoint, self._versions()
        self._checkpoints += 1
        self._checkpoint = outer or self._checkpoints
        result = function(*args, **kwargs)
        self._checkpoint = outer
        # PyTorch runs the call again in the backward pass, so a batch norm in it updates its
        # statistics twice in each step.
        if self._versions() != before and any(map(_needs_gradient, trees.tree_leaves(result))):
            self._replays.append(functools.partial(function, *args, **kwargs))
        return result

    def _versions(self) -> list[tuple[int, int]]:
        state = state_of(self._module).values()
        return [(id(x), 0 if x.is_inference() else x._version) for x in state]


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad
