"""PyTorch's side of the check: steps of the module itself, with dropout off."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright._torch import sandbox
from shardwright._torch.example import Example, output_names
from shardwright._torch.hidden import Watch

aten = torch.ops.aten


@dataclasses.dataclass
class Results:
    """What one side has after a step, as PyTorch's tensors by name."""

    outputs: dict[str, Any]
    gradients: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)


class _NoDropout(TorchDispatchMode):
    """Every mask is its mean, which the division that follows turns into ones."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        if op is aten.bernoulli.p:
            return torch.full_like(args[0], args[1])
        args, kwargs = list(args), kwargs or {}
        rate = "p" if op is aten.native_dropout.default else "dropout_p"
        for k, parameter in enumerate(op._schema.arguments[: len(args)]):
            if parameter.name == rate and args[k] < 1:
                args[k] = 0.0
        return op(*args, **kwargs)


@contextlib.contextmanager
def _as_traced() -> Iterator[None]:
    """The exporter does not take attention's fast path either, which zeroes padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad(), _NoDropout():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _forward(module: Any, example: Example) -> dict[str, Any]:
    args, kwargs = example.arguments()
    leaves, structure = trees.tree_flatten(module(*args, **kwargs))
    named = zip(output_names(structure), leaves, strict=True)
    return {name: y for name, y in named if isinstance(y, torch.Tensor)}


def evaluate(module: Any, example: Example) -> Results:
    with sandbox.on_copies(module), _as_traced():
        module.eval()
        return Results({name: y.detach().clone() for name, y in _forward(module, example).items()})


def step(module: Any, example: Example, weights: dict[str, Any]) -> Results:
    """Runs in a sandbox. `weights` are the outputs' gradients. No optimizer runs."""
    with _as_traced():
        outputs = _forward(module, example)
        copies = {name: y.detach().clone() for name, y in outputs.items()}
        terms = [
            (y.double() * weights[name].to(y.device)).sum()
            for name, y in outputs.items()
            if name in weights and y.requires_grad and y.shape == weights[name].shape
        ]
        if terms:
            torch.stack(terms).sum().backward()
    gradients = {}
    for name, x in module.named_parameters():
        if x.grad is not None:
            gradients[name], x.grad = x.grad.to_dense(), None
    # A buffer that was given an activation would lead the next backward pass into this one.
    for layer in module.modules():
        for name, x in layer.named_buffers(recurse=False):
            if x.grad_fn is not None:
                layer._buffers[name] = x.detach()
    state = {name: x.detach().clone() for name, x in sandbox.state_of(module).items()}
    return Results(copies, gradients, state)


def reach(module: Any, example: Example, weights: dict[str, Any]) -> tuple[set[str], list[str]]:
    """The parameters that get a gradient, and what `Watch` finds.

    It runs on fake tensors, which compute nothing, unless the module looks at its values.
    """

    def two_steps(example: Example) -> tuple[set[str], list[str]]:
        reached: set[str] = set()
        for _ in range(2):
            with watch.step():
                reached |= step(module, example, weights).gradients.keys()
            if not watch.changing:
                break
        return reached, watch.findings

    with contextlib.suppress(Exception), sandbox.restored(module):
        watch, mode = Watch(module), FakeTensorMode(allow_non_fake_inputs=True)
        fakes = {name: mode.from_tensor(x) for name, x in sandbox.state_of(module).items()}
        for x in fakes.values():
            x.grad = None
        inputs = {name: mode.from_tensor(x) for name, x in example.tensors.items()}
        with _reparametrize_module(module, fakes), mode:
            return two_steps(example.with_tensors(inputs))
    with sandbox.on_copies(module):
        watch = Watch(module)
        return two_steps(example)
