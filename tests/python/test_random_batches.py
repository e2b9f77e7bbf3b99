"""Random chains of work along the batch match one device, however the planner rewrites them."""

import os
import random

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import _core, ops
from shardwright._arrays import to_numpy
from shardwright._plan import named_arrays

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = int(os.environ.get("SHARDWRIGHT_CASES", "100"))
B, D = 6, 4
FEEDS = {"x": normal(B, D, D), "ids": np.array([4, 0, 5, 2, 2, 1])}


def within_samples(draw, g, h):
    """It works on the last two dimensions, so it also serves in a loop."""
    w = g.tensor("w")
    steps = [
        lambda: (h @ w).tanh(),
        lambda: h.transpose(-1, -2) @ h / D,
        lambda: h.softmax(draw.choice([-1, -2])),
        lambda: h - h.mean(-2, keepdims=True),
        lambda: h * h.amax((-1, -2), keepdims=True).sigmoid(),
        lambda: ops.layer_norm(h, w[0], w[1]),
        lambda: ops.dropout(h, 0.3),
        lambda: h.tril() + h.flip(-1),
        lambda: h[..., h.argmax(-1).flatten()[:1], :] + h if h.ndim == 2 else h.roll(1, -1),
        lambda: h.reshape(-1, D).cumsum(1).reshape(h.shape),
        lambda: ops.cat(h.chunk(2, -1)[::-1], -1) + h.detach(),
    ]
    return draw.choice(steps)()


def loop(draw, g, h):
    """In some loops, each iteration begins with a step of its own."""
    seed, rows, other = draw.random(), [], draw.choice([None, draw])
    for b in range(h.shape[0]):
        same = random.Random(seed)
        rows.append(within_samples(same, g, within_samples(other or same, g, h[b])))
    return ops.stack(rows) if draw.random() < 0.7 else (sum(rows) / len(rows))[None]


def along_the_batch(draw, g, h):
    n, ids = h.shape[0], g.tensor("ids")
    start = draw.randrange(n)
    steps = [
        lambda: h[start : draw.randint(start + 1, n) : draw.randint(1, 2)],
        lambda: h.flip(0),
        lambda: draw.choice([h.softmax, h.log_softmax, h.cumsum])(0),
        lambda: ops.normalize(h + 3, 2, 0),
        lambda: ops.layer_norm(h.transpose(0, 2), eps=0.1).transpose(0, 2),
        lambda: h[ids % n],
        lambda: h.index_select(0, ids * 2 - 3),  # Some are outside the batch, and give zeros.
        lambda: h[ids.reshape(2, 3) % n].sum(1),
        lambda: h.flatten(0, 1)[(ids * 3 + 1) % (n * D)][:, None] + g.tensor("w"),
        lambda: ops.cat([h, g.tensor("x")[: draw.randint(1, B)]]),
        lambda: h + g.arange(n)[:, None, None] / n,
        lambda: h + h[:, 0].tril()[:, None],
        lambda: loop(draw, g, h),
        lambda: loop(draw, g, h),
    ]
    return draw.choice(steps)()


def random_loss(draw):
    g = sw.Graph()
    h = g.input("x", (B, D, D), "float64")
    ids, w = g.input("ids", B, "int64"), g.parameter("w", normal(D, D))
    h = h + ids[:, None, None] / B
    for _ in range(draw.randint(2, 6)):
        h = draw.choice([within_samples, along_the_batch])(draw, g, h)
    return (h @ w).sin().mean()


def step_of(loss, **options):
    plan = sw.plan(loss, sw.optim.SGD(), precision="fp64", device="cpu", **options)
    job = _core.LocalJob(plan._handle, False)
    job.run(named_arrays(FEEDS, "feed"))
    return np.append(to_numpy(job.gradients()["w"]), to_numpy(job.outputs()["$loss"]))


def test_random_graphs_are_right_and_most_take_micro_batches():
    refused = 0
    for seed in range(CASES):
        print("seed", seed)
        draw = random.Random(seed)
        loss = random_loss(draw)
        expected = step_of(loss)
        close(step_of(loss, devices=draw.randint(2, 4)), expected)
        try:
            options = {"devices": draw.randint(1, 3), "num_micro_batches": draw.randint(2, 4)}
            close(step_of(loss, zero=draw.randint(0, 3), **options), expected)
        except sw.PlanError as error:
            assert "a value of the whole batch" in str(error)
            refused += 1
    print(refused, "refused")
    assert refused < CASES / 2
