"""Slices, groups and refusals, as MindSpore's rules give them."""

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import ops

PAIRS = [[0, 2], [1, 3], [4, 6], [5, 7]]


def product(strategy, out=None, sizes=(128, 32, 64)):
    g = sw.Graph()
    x = g.input("x", sizes[:2])
    w = g.parameter("w", sizes[1:], sw.init.normal())
    return x, w, ops.MatMul().shard(strategy, out)(x, w)


def local(plan, tensor, rank=0):
    (box,) = plan.boxes(tensor, rank)
    return [part.stop - part.start for part in box]


def forward(plan):
    return [(found.kind, found.groups) for found in plan.collectives("forward")]


def test_rows_and_columns_need_no_collective():
    x, w, y = product(((2, 1), (1, 4)))
    plan = sw.plan(y, devices=8)
    for rank in range(8):
        row, column = rank // 4 * 64, rank % 4 * 16
        assert plan.boxes(x, rank) == [(slice(row, row + 64), slice(0, 32))]
        assert plan.boxes(w, rank) == [(slice(0, 32), slice(column, column + 16))]
    assert forward(plan) == []


def test_a_cut_contraction_is_one_all_reduce():
    plan = sw.plan(product(((1, 4), (4, 1)))[2], devices=4)
    assert forward(plan) == [("all_reduce", [[0, 1, 2, 3]])]


def test_rows_then_columns_is_one_all_gather():
    y = product(((4, 1), (1, 1)))[2]
    z = ops.MatMul().shard(((1, 1), (1, 4)))(y, y.graph.parameter("v", (64, 8), 1))
    assert forward(sw.plan(z, devices=4)) == [("all_gather", [[0, 1, 2, 3]])]


def test_rows_to_columns_is_one_all_to_all():
    rows = ops.ReLU().shard(((16, 1),))(sw.Graph().input("x", (512, 1024)))
    columns = ops.ReLU().shard(((1, 16),))(rows)
    plan = sw.plan(columns, devices=16)
    assert (local(plan, rows), local(plan, columns)) == ([32, 1024], [512, 64])
    assert forward(plan) == [("all_to_all", [list(range(16))])]


@pytest.mark.parametrize(
    ("out", "kind", "shape"),
    [(None, "all_reduce", [64, 32]), (((4, 2),), "reduce_scatter", [32, 32])],
)
def test_three_cuts(out, kind, shape):
    x, w, y = product(((2, 2), (2, 2)), out)
    plan = sw.plan(y, devices=8)
    assert [local(plan, tensor) for tensor in (x, w, y)] == [[64, 16], [16, 32], shape]
    assert forward(plan) == [(kind, PAIRS)]


def test_spare_devices_are_neighbouring_replicas():
    x, w, y = product(((2, 2), (2, 1)))
    with pytest.warns(UserWarning, match="work is done 2 times"):
        plan = sw.plan(y, devices=8)
    held = [(plan.boxes(x, rank), plan.boxes(w, rank)) for rank in range(8)]
    assert held[::2] == held[1::2]
    assert all(held[::2].count(one) == 1 for one in held[::2])
    assert forward(plan) == [("all_reduce", PAIRS)]


@pytest.mark.parametrize("out", [((1, 1, 1),), None])
def test_a_row_cut_table_ends_in_an_all_reduce(out):
    g, values, ids = sw.Graph(), normal(64, 64), np.arange(64)[None] * 7 % 64
    table = g.parameter("table", values)
    y = ops.Gather(axis=0).shard(((8, 1), (1, 1)), out)(table, g.input("ids", (1, 64), "int32"))
    plan = sw.plan(y, devices=8)
    assert local(plan, table) == [8, 64]
    assert forward(plan) == [("all_reduce", [list(range(8))])]
    close(sw.forward(y, {"ids": ids}, devices=8), values[ids])


def test_named_axes_place_each_element():
    layout = sw.Layout((2, 2, 2), ("dp", "sp", "mp"))
    x = sw.Graph().input("x", (2, 4))
    plan = sw.plan(ops.ReLU().shard((layout("mp", ("sp", "dp")),))(x), devices=8)
    for (row, column), rank in np.ndenumerate([[0, 4, 2, 6], [1, 5, 3, 7]]):
        assert plan.boxes(x, int(rank)) == [(slice(row, row + 1), slice(column, column + 1))]


def test_named_axes_ask_for_a_reduce_scatter():
    layout = sw.Layout((2, 2, 2), ("dp", "sp", "mp"))
    strategy = (layout("dp", "sp"), layout("sp", "mp"))
    _, w, y = product(strategy, (layout(("dp", "sp"), "mp"),), [1024] * 3)
    plan = sw.plan(y, devices=8)
    assert (local(plan, w), local(plan, y)) == ([512, 512], [256, 512])
    assert forward(plan) == [("reduce_scatter", PAIRS)]


def test_refusals_at_the_call():
    with pytest.raises(TypeError, match="must be an int, not float"):
        ops.MatMul().shard(((2.0, 1), (1, 1)))
    with pytest.raises(ValueError, match="at least 1"):
        ops.MatMul().shard(((0, 1), (1, 1)))
    with pytest.raises(ValueError, match="needs an in_strategy"):
        ops.MatMul().shard(out_strategy=((2, 1),))
    with pytest.raises(ValueError, match="named twice"):
        sw.Layout((2, 2), ("a", "b"))("a", "a")


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (((2, 1, 1), (1, 1)), r"3 entries for the 2 dimensions.*as in \(\(1, 1\), \(1, 1\)\)"),
        (((2, 4), (2, 1)), r"must agree, as in \(\(2, 4\), \(4, 1\)\)"),
        (((4, 1), (1, 4)), "needs 16 devices, but its stage has 8"),
        (((3, 1), (1, 1)), "needs 3 devices, but its stage has 8"),
    ],
)
def test_refusals_when_planning(strategy, message):
    with pytest.raises(sw.PlanError, match=r"^test_sharding.py:\d+: MatMul .*" + message):
        sw.plan(product(strategy)[2], devices=8)


def reshaped_out(x, w):
    return ops.Tanh().shard(((4, 1),), ((2, 2),))(x @ w)


def staged(x, w):
    y = x @ w
    for stage in range(3):
        y = ops.Tanh().set_stage(stage)(y)
    return y


@pytest.mark.parametrize(
    ("devices", "micro_batches", "model"),
    [
        (3, 1, lambda x, w: ops.MatMul().shard(((1, 3), (3, 1)))(x, w)),
        (6, 1, lambda x, w: ops.MatMul().shard(((2, 1), (1, 3)))(x, w)),
        (4, 1, lambda x, w: ops.MatMul().shard(((1, 4), (4, 1)))(x, w)),
        (4, 1, lambda x, w: ops.Softmax(axis=-1).shard(((1, 4),))(x @ w)),
        (4, 1, lambda x, w: ops.CrossEntropy().shard(((1, 4), (1,)))(x @ w, np.arange(6))),
        (
            2,
            1,
            lambda x, w: ops.MatMul().shard(((1, 2), (2, 1)))(
                ops.MatMul().shard(((1, 1), (1, 2)))(x, w), w
            ),
        ),
        (4, 1, reshaped_out),
        (3, 2, staged),
    ],
)
def test_what_mindspore_refuses_matches_one_device(devices, micro_batches, model):
    g = sw.Graph()
    y = model(g.input("x", (6, 10)), g.parameter("w", (10, 10), sw.init.normal(0.3)))
    plan = sw.plan(
        (y * y).sum() if y.ndim else y,
        sw.optim.SGD(0.1),
        devices=devices,
        num_micro_batches=micro_batches,
    )
    assert plan.verify({"x": normal(6, 10)}).error < 1e-12


@pytest.mark.parametrize("mode", ["semi_auto", "auto", "data_parallel", "stand_alone"])
def test_modes(mode, recwarn):
    x, w, y = product(((1, 1), (1, 2)))
    plan = sw.plan(ops.ReLU().set_stage(1)(ops.ReLU().set_stage(0)(y)), devices=4, mode=mode)
    expected = {
        "data_parallel": (4, 1, [32, 32], [32, 64]),
        "stand_alone": (1, 1, [128, 32], [32, 64]),
    }
    found = (plan.devices, plan.stages, local(plan, x), local(plan, w))
    assert found == expected.get(mode, (4, 2, [128, 32], [32, 32]))
    assert len(recwarn) == (mode in expected)


def two_stages(first=0, second=1, strategy=((2, 1), (1, 2))):
    """tanh(x @ w) @ v, its feeds, and its value."""
    g, x, w, v = sw.Graph(), normal(8, 6), normal(6, 4), normal(4, 3)
    up = ops.MatMul().set_stage(first)
    if strategy:
        up.shard(strategy)
    hidden = up(g.input("x", x.shape, "float64"), g.parameter("w", w)).tanh()
    y = ops.MatMul().set_stage(second)(hidden, g.parameter("v", v))
    return y, {"x": x}, np.tanh(x @ w) @ v


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("devices", "strategy", "refusal"),
    [
        (4, ((2, 1), (1, 2)), "needs 4 devices, but its stage has 2"),
        (3, ((1, 3), (3, 1)), "multiple of 2 devices"),
        (1, None, "multiple of 2 devices"),
    ],
)
def test_forward_runs_stages_that_a_plan_has_too_few_devices_for(devices, strategy, refusal):
    y, feeds, expected = two_stages(strategy=strategy)
    close(sw.forward(y, feeds, devices), expected)
    with pytest.raises(sw.PlanError, match=refusal):
        sw.plan(y, devices=devices)


@pytest.mark.filterwarnings("error")  # As one stage of 8, it would warn of repeated work.
def test_forward_keeps_stages_that_fit():
    y, feeds, expected = two_stages()
    close(sw.forward(y, feeds, devices=8, num_micro_batches=2), expected)


@pytest.mark.parametrize(
    ("stages", "devices", "message"),
    [
        ((0, 1), 2, "needs 4 devices, but its stage has 2"),
        ((1, 0), 1, "cannot go back to an earlier stage"),
        ((0, 2), 4, "none may be empty"),
    ],
)
def test_forward_refuses_marks_that_one_stage_cannot_mend(stages, devices, message):
    y, feeds, _ = two_stages(*stages)
    with pytest.raises(sw.PlanError, match=message):
        sw.forward(y, feeds, devices)


def test_forward_names_an_unknown_option():
    y, feeds, _ = two_stages()
    with pytest.raises(TypeError, match=r"no option 'precison'; it takes .*precision"):
        sw.forward(y, feeds, 8, precison="fp64")
