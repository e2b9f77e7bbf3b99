"""Random expressions under random schedules equal NumPy, and their gradients finite differences."""

import numpy as np
import pytest
from common import close, sweep
from random_te import Chain

import shardwright as sw
from shardwright import te


def lowered_chains(seeds):
    for seed in seeds:
        chain = Chain(seed)
        tensors = chain.tensors(te.placeholder(chain.x.shape, "float64", "X"))
        schedule = chain.schedule(tensors)
        try:
            yield seed, chain, te.lower(schedule, [tensors[0], tensors[-1]])
        except ValueError as error:
            assert "out of bounds" not in str(error), seed


def test_both_targets_through_the_interpreter():
    texts = []
    for seed, chain, lowered in lowered_chains(range(600)):
        for target in ("cpu", "cuda"):
            out = np.full(chain.steps[-1].shape, np.nan)
            te.build(lowered, target).interpret(chain.x, out)
            np.testing.assert_allclose(
                out, chain.result(chain.x), 1e-9, 1e-9, err_msg=f"{seed} {lowered}"
            )
        texts.append(str(lowered))
    assert len(texts) > 300
    for feature in (
        "barrier",
        "combine",
        ".rf",
        "vectorized",
        "unrolled",
        "parallel",
        " from [",
        "if ",
    ):
        assert sum(feature in text for text in texts) >= 10, feature


def test_compiled_for_the_cpu():
    for seed, chain, lowered in lowered_chains(range(1000, 1080)):
        out = np.full(chain.steps[-1].shape, np.nan)
        te.build(lowered)(chain.x, out)
        np.testing.assert_allclose(
            out, chain.result(chain.x), 1e-9, 1e-9, err_msg=f"{seed} {lowered}"
        )


@pytest.mark.parametrize("first", sweep([0, 12, 24, 36], quick=[0]))
def test_derived_gradients_on_three_ranks(first):
    g, loss, wanted = sw.Graph(), 0, {}
    for seed in range(first, first + 12):
        chain = Chain(seed)
        op = sw.register_op("Chain", lambda x, chain=chain: chain.tensors(x)[-1])
        weights = np.random.default_rng(seed).normal(size=chain.steps[-1].shape)
        cut = [(3, 1), (1, 3)][seed % 2]
        loss += (op().shard((cut,))(g.parameter(str(seed), chain.x)) * weights).sum()
        # An imaginary step cancels nothing, so the difference has all its digits.
        steps = 1e-20j * np.eye(chain.x.size).reshape(-1, *chain.x.shape)
        slopes = [(chain.result(chain.x + d).imag * weights).sum() * 1e20 for d in steps]
        wanted[str(seed)] = np.reshape(slopes, chain.x.shape)
    with sw.launch(sw.plan(loss, sw.optim.SGD(), devices=3), "cpu") as job:
        gradients = job.gradients({})
    for name, slopes in wanted.items():
        close(gradients[name], slopes, 1e-8)
