"""What a plan says of parameters that will not train and of wasted ranks, and what it keeps."""

import pytest

import shardwright as sw
from shardwright import ops

pytestmark = pytest.mark.filterwarnings("ignore")


def product(rows=8, **input_options):
    g = sw.Graph()
    return g.input("x", (rows, 4), **input_options) @ g.parameter("w", (4, 6), sw.init.normal(1))


def warnings_of(y, **options):
    return sw.plan(y.square().mean(), sw.optim.SGD(), device="cpu", **options).warnings


@pytest.mark.parametrize("options", [{}, {"devices": 2, "zero": 3}, {"mode": "auto"}])
def test_every_parameter_without_a_gradient_is_named(options):
    y = product()
    names = ["detached", "compared", *(f"unused{n}" for n in range(30))]
    detached, compared, *_ = (y.graph.parameter(name, (6,), sw.init.ones()) for name in names)
    frozen = y.graph.parameter("frozen", (6,), sw.init.ones(), trainable=False)
    loss = ops.where(compared > 0, y * detached.detach() * frozen, 0).mean()
    with pytest.warns(UserWarning, match="no gradient reaches 32 trainable"):
        plan = sw.plan(loss, sw.optim.SGD(), device="cpu", **options)
    (warning,) = plan.warnings
    assert warning.split('"')[1::2] == names
    assert warning in str(plan)
    assert not sw.plan(loss, device="cpu").warnings


def test_idle_ranks_are_named():
    y = product(rows=2)
    (warning,) = warnings_of(y, devices=4)
    plan = sw.plan(y, devices=4, device="cpu")
    idle = [str(rank) for rank in range(4) if not plan.boxes(y, rank)]
    assert f"2 of the 4 ranks are idle (rank {', '.join(idle)})" in warning
    assert "4 of the 8 ranks are idle" in warnings_of(product(8), devices=8, num_micro_batches=2)[0]


def test_repeated_work_is_named():
    y = product(batch_dim=None)
    (warning,) = warnings_of(y, devices=4)
    assert "ranks 0 to 3 repeat" in warning and "4 times over" in warning and y.name in warning
    (warning,) = warnings_of(y, num_micro_batches=2)
    assert "2 micro-batches divide little or none" in warning


def test_plans_that_share_their_work_say_nothing():
    assert not warnings_of(product(rows=7), devices=3, num_micro_batches=2)
    y = product(batch_dim=None)
    y.primitive.shard(((1, 1), (1, 2)))
    assert not warnings_of(y, devices=2)


VALUE_BYTES = 1024 * 1024 * 4


def gated(mark, **options):
    """A plan whose activation is large and pointwise, and so is recomputed unasked."""
    g, layer = sw.Graph(), sw.Layer()
    x = g.input("x", (1024, 4))
    gate, up = (x @ g.parameter(name, (4, 1024), sw.init.normal(1)) for name in ("gate", "up"))
    with g.scope("act", layer):
        opened = ops.silu(gate)
    viewed = opened.reshape(1024, 2, 512)
    loss = (viewed * up.reshape(1024, 2, 512)).sum()
    mark({"primitive": opened.primitive, "layer": layer, "view": viewed.primitive, "graph": g})
    return sw.plan(loss, sw.optim.SGD(), device="cpu", **options)


@pytest.mark.parametrize("marked", ["primitive", "layer", "view"])
def test_recompute_false_keeps_a_value(marked):
    unmarked = gated(lambda parts: None)
    kept = gated(lambda parts: parts[marked].recompute(False))
    assert kept.peak_bytes - unmarked.peak_bytes == pytest.approx(VALUE_BYTES, rel=0.05)
    again = gated(lambda parts: exec(kept.marks(), {"g": parts["graph"]}))
    assert again.peak_bytes == kept.peak_bytes
