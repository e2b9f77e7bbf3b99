"""Layers that write their own state: batch norm's running statistics, and `max_norm` embeddings."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, translates

UPDATING_NORM = torch.ops.aten._native_batch_norm_legit_functional.default
FIXED_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
STATISTICS = slice(3, 5)  # Among both the arguments and the results of those.


@contextlib.contextmanager
def traceable_averages(module: Any) -> Iterator[None]:
    """With `momentum=None`, PyTorch reads the count of batches as a number, which stops a trace."""
    forward = _BatchNorm.forward

    @functools.wraps(forward)
    def averaging(self: Any, input: Any) -> Any:
        if self.momentum is not None or not (self.training and self.track_running_stats):
            return forward(self, input)
        self._check_input_dim(input)
        self.num_batches_tracked.add_(1)
        mean, var = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        y = torch.batch_norm(input, self.weight, self.bias, mean, var, True, 1.0, self.eps, False)
        for running, now in ((self.running_mean, mean), (self.running_var, var)):
            running.add_((now - running) / self.num_batches_tracked)
        return y

    is_needed = any(isinstance(x, _BatchNorm) and x.momentum is None for x in module.modules())
    with mock.patch.object(_BatchNorm, "forward", averaging if is_needed else forward):
        yield


def updates_in_place(node: Any) -> bool:
    """Whether it is a norm that alone reads its buffers, so that our op may write them itself."""
    while node.target is UPDATING_NORM:
        mean, var = node.args[STATISTICS]
        if any(len(one.users) > 1 for one in (mean, var)):
            return False
        if mean.op == var.op == "placeholder":
            return True
        # A layer that is called twice reads the results of its first call.
        node = mean.args[0] if mean.target is operator.getitem else mean
        if (mean.args, var.args) != ((node, 3), (node, 4)):
            return False
    return False


@translates("embedding_renorm")
def renormalised(n: Use, table: Tensor, ids: Tensor, limit: float, p: float) -> Tensor:
    """Scales down the rows that are looked up and whose norm is over the limit."""
    ids = ops.reshape(ids, ids.size)
    zeros = n.graph.full(table.shape[:1], 0)
    uses = ops.index_add(zeros, 0, ids, ops.ones_like(ids, dtype="float32"))
    norms = ops.norm(table, p, 1, True)
    # The small number is PyTorch's.
    scaled = table * (limit / (norms + 1e-7))
    return ops.where((ops.unsqueeze(uses, 1) > 0) & (norms > limit), scaled, table)
