"""Operators that carry autograd's decisions through the exporter.

Decomposing a program drops `detach`, `no_grad` and every custom backward pass, but keeps an
operator that it does not know. The exporter runs these on fake tensors, and on constants.
"""

from typing import Any

import torch

_LIBRARY = torch.library.Library("shardwright", "DEF")


def _declare(schema: str, real: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwright::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.shardwright, name).default


def _like(x: Any, *_: Any) -> Any:
    """It has the strides of x, so that a later `reshape` copies exactly where it would have."""
    if 0 in x.stride():
        return torch.empty_like(x)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


# A copy of x with no gradient.
STOP_GRADIENT = _declare("stop_gradient(Tensor x) -> Tensor", torch.clone, _like)
# The value of `new`, whose gradient goes to `old`: a write that autograd does not see.
OVERWRITTEN = _declare(
    "overwritten(Tensor old, Tensor new) -> Tensor", lambda _, new: new.clone(), _like
)
# Stands for the gradient of x while a custom backward pass is traced.
INCOMING_GRADIENT = _declare("incoming_gradient(Tensor x) -> Tensor", torch.zeros_like, _like)
# Gives `values`. Each argument's gradient is its formula, computed from the incoming gradients.
CUSTOM_GRADIENT = _declare(
    "custom_gradient(Tensor[] values, Tensor[] incoming, Tensor[] arguments, Tensor[] formulas)"
    " -> Tensor[]",
    lambda values, *_: list(map(torch.clone, values)),
    lambda values, *_: list(map(_like, values)),
)
MARKERS = (STOP_GRADIENT, OVERWRITTEN, INCOMING_GRADIENT, CUSTOM_GRADIENT)
