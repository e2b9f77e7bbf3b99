"""Micro-batches for independent samples that no loop rerolling or moved selection serves."""

import numpy as np
import pytest
import torch
from batch_cases import FEEDS, B, Built, D, K, T
from test_independent_samples import (
    check_against_pytorch,
    check_search_and_stages,
    imported,
    planned,
)

import shardwright as sw
from shardwright import nn, ops, te

pytestmark = pytest.mark.filterwarnings("ignore")

Cube = sw.register_op("CubeOfPredication", lambda x: te.compute(x.shape, lambda *i: x[i] ** 3))


def cube(lib, x):
    return x**3 if lib is torch else Cube()(x)


def unlike_numbers(lib, t):
    h = t.f(t.a)
    return lib.stack([(h[b] * (b + 1)).sin() for b in range(B)]) * t.b


def unlike_lengths(lib, t):
    h = t.f(t.a)
    return t.f(lib.stack([h[b, : 1 + b % T].exp().mean(0) for b in range(B)]))


def unlike_ops(lib, t):
    h = t.f(t.a)
    return sum(t.f(h[b]).exp().sum() if b % 3 else (h[b] * t.b[b]).amax() for b in range(B))


def ragged_rows(lib, t):
    h = t.f(t.a)
    return t.f(lib.cat([h[b, : 1 + b % T].cos() for b in range(B)])).softmax(1)


def own_op_in_a_loop(lib, t):
    h = t.f(t.a)
    return lib.stack([cube(lib, h[b]) for b in range(B)]) + h


def factorisations(lib, t):
    """Every other micro-batch sees zeros, which are singular."""
    linalg, h = (torch if lib is torch else sw).linalg, t.f(t.a)
    squares = [h[b].T @ h[b] for b in range(B)]
    return lib.stack([linalg.cholesky(each) + linalg.inv(each).tanh() for each in squares])


def many_heads(lib, t):
    h = t.f(t.a)
    return sum((t.f(h[k : k + 3]) * t.b[k : k + 3]).exp().mean() for k in range(6))


def many_positions(lib, t):
    """A masked language model's head: most samples give several rows, in any order."""
    places = (t.some * 7 + t.j[:, None]).flatten() % (B * T)
    rows = t.f(t.a).flatten(0, 1)[places]
    return t.f(rows).log_softmax(1) * t.more[:, 0]


def positions_of_two_tables(lib, t):
    places, h = (t.some * 7) % (B * T), t.f(t.a).flatten(0, 1)
    return (h[places] * t.f(h)[places]).logsumexp(2)[2:].flip(1)


def rows_of_chosen_rows(lib, t):
    return t.f(t.f(t.f(t.a).flatten(0, 1)[t.some.flatten() * 7 % (B * T)])[t.i * K + 1])


def by_its_place(lib, t):
    return t.f(t.a[:, 0]).tril()[1:4].exp()


def chosen_by_a_weight(lib, t):
    order = t.f(lib.arange(B * D).reshape(B, D).double().sin()).sum(1).topk(K)[1]
    return t.f(t.a)[order].exp()


def time_major(lib, t):
    h = t.f(t.a.transpose(0, 1))
    return lib.cat([t.f(h[:, b : b + 1]) * b for b in range(B)], 1).flip(1).flatten(0, 1).exp()


def time_major_positions(lib, t):
    h = t.f(t.a.transpose(0, 1))
    return lib.stack([(h[b % T, b, : 1 + b % D] * b).exp().sum() for b in range(B)])


def paired_samples(lib, t):
    h = t.f(lib.cat([t.a, t.b]))
    return (h[:B] * h[B:]).mean() + sum((h[b] * h[B + b] * b).exp().mean() for b in range(B))


def normed_rows(lib, t):
    """The gradients of the norm's and the convolution's weights sum over rows of all owners."""
    functional, h = torch.nn.functional if lib is torch else ops, t.f(t.a)
    w = t.f(lib.arange(T * D).reshape(T, D).double().cos())
    rows = lib.cat([h[b : b + 1] + b for b in range(B - 1)])
    return functional.conv1d(functional.layer_norm(rows, (D,), w[0], w[1]), w[None, :, :2])


INDEPENDENT = [
    *(unlike_numbers, unlike_lengths, unlike_ops, ragged_rows, own_op_in_a_loop, factorisations),
    *(
        many_heads,
        many_positions,
        positions_of_two_tables,
        rows_of_chosen_rows,
        by_its_place,
        chosen_by_a_weight,
    ),
    *(time_major, time_major_positions, paired_samples, normed_rows),
]


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_take_micro_batches(case):
    loss = Built(case).loss
    for devices, micro_batches, zero in [(1, 4, 0), (3, 2, 0), (2, 3, 3), (1, B + 1, 0)]:
        options = {"devices": devices, "num_micro_batches": micro_batches, "zero": zero}
        check_against_pytorch(loss, case, **options)


@pytest.mark.parametrize("case", [unlike_ops, many_positions])
def test_the_search_and_stages_take_them(case):
    check_search_and_stages(case)


def test_a_custom_backward_in_a_loop(tmp_path):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: -dy.tanh())

    def case(lib, t):
        h = t.f(t.a)
        return torch.stack([Reversal.apply(h[b]).exp() for b in range(B)])

    check_against_pytorch(imported(case, "from_torch", tmp_path), case, num_micro_batches=2)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
def test_a_pipeline_with_attention_dropout_computes_what_one_device_does(schedule):
    g = sw.Graph()
    ids, targets = g.input("ids", (B, T), "int64"), g.input("targets", (B, T), "int64")
    first, middle, last = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)
    first.set_stage(0)
    middle.set_stage(1).recompute()
    last.set_stage(2)
    h = first(ids)[:, None]
    h = middle(ops.scaled_dot_product_attention(h, h, h, dropout_p=0.25)[2:7, 0]).tanh()
    loss = ops.cross_entropy(last(ops.dropout(h, 0.5)), targets[2:7])
    feeds = {"ids": FEEDS["mask"] * 7 + FEEDS["i"][:, None] % 4, "targets": np.eye(B, T, dtype=int)}
    plan = planned(loss, devices=6, num_micro_batches=4, pipeline_schedule=schedule)
    assert "at full size" in str(plan)
    assert plan.verify(feeds, steps=2).error < 1e-12


def test_workers_train_and_evaluate_it():
    loss, feeds = Built(many_positions).loss, {k: FEEDS[k] for k in ("a", "more", "some", "j")}
    expected = sw.forward(loss, feeds, precision="fp64", device="cpu")
    with sw.launch(planned(loss, devices=2, num_micro_batches=2), "cpu") as job:
        assert job.evaluate(feeds, loss) == pytest.approx(expected, 1e-12)
        assert job.step(feeds).loss == pytest.approx(expected, 1e-12)


def test_the_work_before_it_is_still_divided():
    g = sw.Graph()
    h = g.input("x", (64, 256, 4))
    for width in (4, 256, 256):
        h = nn.Linear(width, 256)(h).tanh()
    pooled = h.mean(1)
    loss = sum((pooled[b] * b).exp().sum() for b in range(64))
    assert planned(loss, num_micro_batches=8).peak_bytes < planned(loss).peak_bytes / 4
