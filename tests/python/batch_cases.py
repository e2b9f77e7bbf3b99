"""Computations along the batch, each written once for PyTorch's tensors and for ours.

A case takes `lib`, which is `torch` or `Ops`, and `t`, which has the inputs and the layer `t.f`.
"""

import types

import numpy as np
from common import normal

import shardwright as sw
from shardwright import ops

B, T, D, K = 8, 5, 4, 3


def integers(high, *shape):
    return np.random.default_rng([high, *shape]).integers(0, high, shape)


FEEDS = {
    "a": normal(B, T, D),
    "b": normal(B, T, D, seed=1),
    "pairs": normal(2 * B, T, D),
    "more": normal(3 * B, T, D),
    "i": integers(T, B),
    "j": integers(D, B),
    "some": np.argsort(normal(B, T), 1)[:, :K],
    "mask": (np.arange(T) <= integers(T, B, 1)).astype(np.int64),
}
WEIGHT = normal(D, D)


class Ops:
    """The few functions whose spelling differs from PyTorch's."""

    cat, stack, zeros_like = map(staticmethod, (ops.cat, ops.stack, ops.zeros_like))

    def __init__(self, graph):
        self.arange = graph.arange


def dpo(lib, t):
    chosen, rejected = t.f(lib.cat([t.a, t.b])).sum((1, 2)).chunk(2)
    return (chosen - rejected).sigmoid().log()


def slices_of_three(lib, t):
    h = t.f(lib.cat([t.a, t.b, t.a * t.b]))
    return h[:B] * h[-B:] - h[B : 2 * B]


def paired_rows(lib, t):
    chosen, rejected = t.f(t.pairs).split(B)
    return chosen * rejected


def paired_by_reshape(lib, t):
    first, second = t.f(t.pairs).reshape(2, B, T, D).unbind(0)
    return first * second


def in_two_halves(lib, t):
    return t.f(t.a).reshape(2, B // 2, T, D) * t.b.reshape(2, B // 2, T, D)


def interleaved(lib, t):
    h = t.f(lib.stack([t.a, t.b], 1).reshape(2 * B, T, D))
    return h[0::2] * h[1::2]


def interleaved_input(lib, t):
    h = t.f(t.pairs)
    return h[0::2] * h[1::2] + t.a


def unequal_batches(lib, t):
    h = t.f(lib.cat([t.a, t.more]))
    return h[:B].square().mean() + h[B:].mean()


def swapped_views(lib, t):
    h = t.f(lib.cat([t.a, t.b]))
    return h * h.roll(B, 0).detach()


def tiled(lib, t):
    return (t.f(t.a).tile((K, 1, 1)) * t.f(t.more)).reshape(K, B, T * D).sum(0)


def repeated(lib, t):
    return t.f(t.a).repeat_interleave(K, 0) * t.f(t.more)


def flattened_pairs(lib, t):
    h = t.f(lib.cat([t.a.flatten(0, 1), t.b.flatten(0, 1)]))
    return h[: B * T].reshape(B, T, D) * h[B * T :].reshape(B, T, D)


def last_of_flattened(lib, t):
    return t.f(t.a.flatten(0, 1))[T - 1 :: T]


def one_token(lib, t):
    return t.f(t.a)[lib.arange(B), t.i]


def last_token(lib, t):
    return t.f(t.a)[lib.arange(B), t.mask.sum(1) - 2]


def one_element(lib, t):
    return t.f(t.a)[lib.arange(B), t.i, t.j]


def around_a_slice(lib, t):
    return t.f(t.a)[lib.arange(B), :, t.j]


def several_tokens(lib, t):
    return t.f(t.a)[lib.arange(B)[:, None], t.some]


def every_position(lib, t):
    return t.f(t.a)[lib.arange(B)[:, None], lib.arange(T)[None], t.mask]


def token_of_pairs(lib, t):
    h = t.f(lib.cat([t.a, t.b]))[lib.arange(2 * B), lib.cat([t.i, t.j])]
    return h[:B] * h[B:]


def token_by_paired_input(lib, t):
    h = t.f(lib.cat([t.a, t.b]))[lib.arange(2 * B), t.pairs.sum(2).argmax(1)]
    return h[:B] * h[B:]


def time_major(lib, t):
    return t.f(t.a.transpose(0, 1))[t.i, lib.arange(B)]


def time_major_pairs(lib, t):
    h = t.f(lib.cat([t.a.transpose(0, 1), t.b.transpose(0, 1)], 1).flatten(0, 1))
    first, second = h.reshape(T, 2 * B, D).chunk(2, 1)
    return first * second


def row_offsets(lib, t):
    return t.f(t.a).flatten(0, 1)[lib.arange(B) * T + t.i]


def clipped_offsets(lib, t):
    rows = lib.arange(B) * T + (t.mask.sum(1) - 1).clip(0, T - 1)
    return t.f(t.a).flatten(0, 1).index_select(0, rows)


def bounded_offsets(lib, t):
    h = t.f(t.a)
    return h.flatten(0, 1)[h.sum(2).argmax(1) + T * lib.arange(B)]


def repeated_by_index(lib, t):
    return t.f(t.a)[lib.arange(B * K) // K] * t.more


def written_rows(lib, t):
    rows = (lib.arange(B)[:, None] * T + t.some % T).flatten()
    written = t.f(t.a).flatten(0, 1).index_copy(0, rows, t.f(t.b)[:, :K].flatten(0, 1))
    return written.reshape(B, T, D) * t.a


def added_rows(lib, t):
    h = t.f(t.a).flatten(0, 1)
    rows = (lib.arange(B)[:, None] * T + t.mask).flatten()
    return lib.zeros_like(h).index_add(0, rows, h)


def added_elements(lib, t):
    h = t.f(t.a)
    return h.flatten().scatter_add(0, lib.arange(B) * (T * D) + t.i.clip(0, T), h.sum((1, 2)))


def written_token(lib, t):
    """Only PyTorch's tensors can be assigned to."""
    h = t.f(t.a).clone()
    h[lib.arange(B), t.i] = t.f(t.b)[:, 0]
    return h * t.a


INDEPENDENT = [
    *(dpo, slices_of_three, paired_rows, paired_by_reshape, interleaved, interleaved_input),
    *(unequal_batches, swapped_views, tiled, repeated, flattened_pairs, last_of_flattened),
    *(one_token, last_token, one_element, around_a_slice, several_tokens, every_position),
    *(token_of_pairs, time_major, time_major_pairs, row_offsets, clipped_offsets),
    *(bounded_offsets, repeated_by_index, written_rows, added_rows, added_elements),
    token_by_paired_input,
]


def next_sample(lib, t):
    h = t.f(t.a)
    return h[1:] * h[:-1]


def any_sample(lib, t):
    return t.f(t.a)[t.i, t.j] * t.f(t.b)[:, 0]


def shifted_sample(lib, t):
    return t.f(t.a)[(lib.arange(B) + 1) % B, t.i] * t.f(t.b)[:, 0]


def sample_at_an_offset(lib, t):
    return t.f(t.a)[lib.arange(B) - t.j, t.i] * t.f(t.b)[:, 0]


def rows_of_another_length(lib, t):
    return t.f(t.a).flatten(0, 1)[lib.arange(B) * (T - 1) + t.i] * t.f(t.b)[:, 0]


def one_row_too_far(lib, t):
    return t.f(t.a).flatten(0, 1)[lib.arange(B) * T - 1 + t.i % T] * t.f(t.b)[:, 0]


def computed_offsets(lib, t):
    return t.f(t.a).flatten(0, 1)[lib.arange(B) * T + t.mask.sum(1) - 3] * t.f(t.b)[:, 0]


INTERACTING = [
    *(next_sample, any_sample, shifted_sample, sample_at_an_offset),
    *(rows_of_another_length, one_row_too_far, computed_offsets),
]


def loss_of(result):
    return result.square().mean() if result.ndim else result


class Built:
    """A case as a graph of our ops."""

    def __init__(self, case):
        g = sw.Graph()
        w = g.parameter("w", WEIGHT)
        self.layers = []

        def layer(x):
            self.layers.append((x @ w).tanh())
            return self.layers[-1]

        inputs = {name: g.input(name, x.shape, x.dtype.name) for name, x in FEEDS.items()}
        self.result = case(Ops(g), types.SimpleNamespace(f=layer, **inputs))
        self.loss = loss_of(self.result)


def in_pytorch(case, feeds=FEEDS):
    """The case's loss and its gradient."""
    import torch

    w = torch.tensor(WEIGHT, requires_grad=True)
    inputs = {name: torch.tensor(x) for name, x in feeds.items()}
    loss = loss_of(case(torch, types.SimpleNamespace(f=lambda x: (x @ w).tanh(), **inputs)))
    loss.backward()
    return loss.item(), w.grad.numpy()


def as_module(case):
    """The case as a PyTorch module of all the feeds, and its example."""
    import torch

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(WEIGHT))

        def forward(self, a, b, pairs, more, i, j, some, mask):
            inputs = dict(zip(FEEDS, (a, b, pairs, more, i, j, some, mask), strict=True))
            return case(torch, types.SimpleNamespace(f=lambda x: (x @ self.w).tanh(), **inputs))

    return Module(), tuple(map(torch.tensor, FEEDS.values()))
