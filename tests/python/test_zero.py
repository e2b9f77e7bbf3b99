import numpy as np
import pytest
from common import Regression, close, normal

import shardwright as sw

WIDTH, LAYERS = 256, 24
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


def deep(trainable=True):
    g = sw.Graph()
    x = g.input("x", (16, WIDTH)) * g.parameter("scale", np.ones((), "float32"))
    for layer in range(LAYERS):
        w = g.parameter(f"w{layer}", (WIDTH, WIDTH), sw.init.normal(0.05), trainable=trainable)
        x = (x @ w.T).tanh()
    return x.mean()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_each_level_divides_what_it_claims(micro_batches):
    def copies(zero, **more):
        options = {"devices": 8, "num_micro_batches": micro_batches, "zero": zero}
        return sw.plan(deep(), sw.optim.AdamW(), **options, **more).peak_bytes / WEIGHTS

    # Weights, gradients and two moments, with a few layers in flight.
    assert copies(0) >= 4
    # In one batch, a gradient takes the place of a weight that is no longer needed.
    whole = 1 if micro_batches == 1 else 2
    assert whole + 3 / 8 <= copies(1) < whole + 4 / 8 + 0.3
    assert 1 + 3 / 8 <= copies(2) < 1 + 4 / 8 + 0.4
    assert 4 / 8 <= copies(3) < 4 / 8 + 0.5
    assert 4 / 2 <= copies(3, zero_group=2) < 4 / 2 + 0.8


def test_the_collectives_of_each_level():
    def kinds(zero, phase):
        plan = sw.plan(deep(), sw.optim.SGD(), devices=4, num_micro_batches=2, zero=zero)
        found = [each.kind for each in plan.collectives(phase)]
        return found.count("all_gather"), found.count("reduce_scatter")

    phases = ("prologue", "forward", "backward", "epilogue")
    n = LAYERS
    assert [kinds(1, phase) for phase in phases] == [(n, 0), (0, 0), (0, 0), (0, n)]
    assert [kinds(2, phase) for phase in phases] == [(n, 0), (0, 0), (0, n), (0, 0)]
    assert [kinds(3, phase) for phase in phases] == [(0, 0), (n, 0), (n, n), (0, 0)]


def test_only_level_three_cuts_frozen_weights():
    loss = deep(trainable=False)
    for zero, rows in ((2, slice(0, WIDTH)), (3, slice(64, 128))):
        plan = sw.plan(loss, sw.optim.SGD(), devices=4, zero=zero)
        assert plan.boxes(loss.graph.tensor("w0"), 1) == [(rows, slice(0, WIDTH))]


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_job_does_all_that_it_does_without(zero, tmp_path):
    model = Regression()
    with model.launch(devices=4, num_micro_batches=2, zero=zero) as job:
        close(job.gradients(model.feeds)["w"], model.gradient(model.w))
        job.fit([model.feeds], 3, progress=False)
        trained = model.after(3, 0.1)
        close(job.parameter("w"), trained)
        close(job.evaluate(model.feeds, model.prediction), model.feeds["x"] @ trained)
        job.save(tmp_path)
        job.set_parameters({"w": normal(4, 3, seed=5)})
        close(job.step(model.feeds).loss, (model.error(normal(4, 3, seed=5)) ** 2).mean())
    with model.launch() as job:
        job.load(tmp_path)
        close(job.parameter("w"), trained)


def test_bad_levels_and_groups():
    loss = Regression().loss
    for options in ({"zero": 4}, {"zero": -1}, {"zero_group": 2}, {"zero": 1, "zero_group": 3}):
        with pytest.raises(ValueError, match="zero"):
            sw.plan(loss, sw.optim.SGD(), devices=4, **options)
    for text in ("dp=2,zero=4", "dp=2,zero=", "dp=2,zero_group=2", "dp=4,zero=1,zero_group=3"):
        with pytest.raises(ValueError, match="zero"):
            sw.models.preset("gpt2-mini", parallel=text)
    model = sw.models.preset("gpt2-mini", parallel="dp=4,zero=3,zero_group=2")
    assert (model.zero, model.zero_group) == (3, 2)
