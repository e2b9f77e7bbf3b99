import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import ops


def test_attributes_reach_the_kernel_and_survive_saving(tmp_path):
    g = sw.Graph()
    leaky = ops.LeakyReLU().set_prim_instance_name("leaky")
    y = leaky(g.input("x", 1, "float64"))
    leaky.add_prim_attr("negative_slope", 0.5).add_prim_attr("note", {"sizes": (1, 2), "by": None})
    assert sw.forward(y, {"x": [-2]}) == -1
    g.save(tmp_path / "graph")
    loaded = sw.load(tmp_path / "graph")
    assert sw.forward(loaded.outputs(), {"x": [-2]}) == [-1]
    (again,) = loaded.primitives("leaky")
    assert again.attrs == {"negative_slope": 0.5, "note": {"sizes": (1, 2), "by": None}}
    again.del_prim_attr("negative_slope").del_prim_attr("note")
    assert again.attrs == {"negative_slope": 0.01}
    assert sw.forward(loaded.outputs(), {"x": [-2]}) == [-0.02]


def test_names_appear_in_plans_and_errors():
    g = sw.Graph()
    x, w = g.input("x", (4, 6)), g.parameter("w", (6, 2), 1)
    down = (
        ops.MatMul().set_prim_instance_name("down").init_prim_io_names(["act", "weight"], ["out"])
    )
    y = down(x, w)
    (row,) = [line for line in str(sw.plan(y)).splitlines() if line.startswith("down ")]
    assert "act, weight -> out" in row
    with pytest.raises(ValueError, match=r'"down" \(act, weight -> out\).*do not multiply'):
        down(w, w)
    down.shard(((1, 2), (1, 1)))
    with pytest.raises(sw.PlanError, match=r'"down".*input 0 "act".*input 1 "weight"'):
        sw.plan(y, devices=2)


def test_check_elim_folds_and_can_be_overridden():
    class Skipped(ops.Neg):
        def check_elim(self, x):
            return True, x

    x = sw.Graph().input("x", 2)
    assert ops.Cast().check_elim(x, "float32")[1] is x
    assert ops.Cast().check_elim(x, "int32") == (False, None)
    y = Skipped()(x.astype("float32")) + 1
    assert sw.forward(y, {"x": [1, 2]}).tolist() == [2, 3]
    assert not any(op in str(sw.plan(y)) for op in ("Cast", "Neg"))


def test_a_write_is_neither_dropped_merged_recomputed_nor_moved():
    g = sw.Graph()
    count, w = g.buffer("count", (), 0.0), g.parameter("w", (), 1.0)
    before = count * w
    add = ops.AssignAdd().recompute()
    add(count, 1)
    add(count, 1)
    loss = before + 10 * count * w
    assert add.update_parameter()
    assert not ops.Add().update_parameter()
    with sw.launch(sw.plan(loss, sw.optim.SGD(0), devices=2), "cpu") as job:
        assert [job.step().loss for _ in range(2)] == [0 + 20, 2 + 40]
        assert job.parameter("count") == 4


def test_recompute_lowers_the_peak_and_keeps_the_bits():
    def step(recompute):
        g = sw.Graph()
        x = g.input("x", (256, 16))
        for i in range(6):
            hidden = ops.MatMul().recompute(recompute)(
                x, g.parameter(f"up{i}", (16, 128), sw.init.normal(0.2))
            )
            hidden = ops.Dropout(0.5).recompute(recompute)(ops.GeLU().recompute(recompute)(hidden))
            x = hidden @ g.parameter(f"down{i}", (128, 16), sw.init.normal(0.2))
        plan = sw.plan((x * x).mean(), sw.optim.SGD())
        with sw.launch(plan, "cpu") as job:
            return plan.peak_bytes, job.gradients({"x": normal(256, 16)})

    (kept, expected), (lean, gradients) = step(False), step(True)
    assert lean < kept / 2
    for name, gradient in expected.items():
        assert gradient.any()
        np.testing.assert_array_equal(gradients[name], gradient)


def test_a_finished_model_is_marked_by_pattern():
    g = sw.Graph()
    x = g.input("x", (4, 6), "float64")
    for i in range(2):
        with g.scope(f"blocks.{i}"):
            x = ops.MatMul().set_prim_instance_name("up")(
                x, g.parameter(f"w{i}", normal(6, 6, seed=i))
            )
    for stage, primitive in enumerate(g.primitives("blocks.*.up")):
        primitive.shard(((1, 1), (1, 2))).set_stage(stage)
    plan = sw.plan(x, devices=4)
    assert (plan.boxes("w1", 0), plan.boxes("w1", 3)) == ([], [(slice(0, 6), slice(3, 6))])
    close(sw.forward(x, {"x": normal(4, 6)}, 4), normal(4, 6) @ normal(6, 6) @ normal(6, 6, seed=1))
