"""Steps that the workers run by themselves: bad ones, unreadable ones, and a disk that is dead."""

import os
import re
import signal

import numpy as np
import pytest
from clients import Client
from runs import checkpoints_of, figures_of, metrics_of, shardwright, status_of, steps_of
from small import Model, fault, matches, running

import shardwright as sw
from shardwright import ops

LAYOUTS = {
    "one device": (1, {"devices": 1}),
    "stages with ZeRO": (2, {"devices": 4, "zero": 3, "num_micro_batches": 2}),
}


def with_buffers(stages):
    """Its inputs can spoil the gradient, only the loss, or only a buffer of either stage."""
    g = sw.Graph(seed=0)
    first, last = (ops.Identity().set_stage(stage) for stage in (0, stages - 1))
    x, offset, early, late = (
        g.input(name, (8, 4), "float64") for name in ("x", "offset", "early", "late")
    )
    w = g.parameter("w", np.linspace(-1, 1, 16).reshape(4, 4), dtype="float64")
    v = g.parameter("v", np.linspace(1, 2, 4), dtype="float64")
    top = g.buffer("top", np.full(4, -np.inf), dtype="float64")
    ops.assign(top, ops.maximum(top, first(early).max(0)))
    y = last(ops.MatMul().set_stage(0)(x, w)) * v
    total = g.buffer("total", np.zeros(4), dtype="float64")
    ops.assign_add(total, ops.Identity().set_stage(stages - 1)(late).sum(0))
    ops.assign_add(g.buffer("count", np.zeros((), "int64"), dtype="int64"), 1)
    return (y * y + offset).mean()


def batch(seed):
    random = np.random.default_rng(seed)
    feeds = {name: random.normal(size=(8, 4)) for name in ("x", "offset", "early", "late")}
    feeds["early"][:, 0] = -np.inf  # So that element of the maximum stays as it began.
    return feeds


def adamw_in_numpy(batches, lr):
    weights = {"w": np.linspace(-1, 1, 16).reshape(4, 4), "v": np.linspace(1, 2, 4)}
    moments = dict.fromkeys(weights, (0, 0))
    for update, feeds in enumerate(batches, 1):
        hidden = feeds["x"] @ weights["w"]
        dy = 2 * hidden * weights["v"] / hidden.size
        grads = {"w": feeds["x"].T @ (dy * weights["v"]), "v": (dy * hidden).sum(0)}
        for name, grad in grads.items():
            mean, square = moments[name]
            mean, square = moments[name] = 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad**2
            spread = np.sqrt(square / (1 - 0.99**update)) + 1e-8
            weights[name] = weights[name] - lr * mean / (1 - 0.9**update) / spread
    return weights


def plan_of(layout):
    stages, options = LAYOUTS[layout]
    optimizer = sw.optim.AdamW(0.1, betas=(0.9, 0.99), eps=1e-8, weight_decay=0)
    return sw.plan(with_buffers(stages), optimizer, precision="fp64", device="cpu", **options)


def spoiled(name):
    feeds = batch(9)
    feeds[name][7, 2] = np.inf
    return feeds


CAUSES = {"x": "the loss", "offset": "the loss", "early": "a buffer", "late": "a buffer"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bad_step_changes_nothing(layout):
    with sw.launch(plan_of(layout)) as job:
        for seed, (name, cause) in enumerate(CAUSES.items()):
            before = job.parameters()
            with pytest.raises(sw.Error, match=f"{cause}.* is not finite at step"):
                job.step(spoiled(name))
            np.testing.assert_equal(job.parameters(), before)
            job.step(batch(seed))
        result = job.parameters()
    good = [batch(seed) for seed in range(len(CAUSES))]
    for name, expected in adamw_in_numpy(good, 0.1).items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-12)
    np.testing.assert_equal(result["top"], np.max([each["early"] for each in good], (0, 1)))
    np.testing.assert_allclose(result["total"], np.sum([each["late"] for each in good], (0, 1)))
    assert result["count"] == len(good)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_skips_the_same_steps(layout, tmp_path):
    good = [batch(seed) for seed in range(3)]
    batches = [spoiled("x"), good[0], spoiled("late"), spoiled("offset"), good[1], good[2]]
    batches += [spoiled("early")] * 3 + good
    files = {name: tmp_path / f"{name}.npy" for name in CAUSES}
    for name, file in files.items():
        np.save(file, np.concatenate([feeds[name] for feeds in batches]))
    with sw.launch(plan_of(layout), skip_bad_steps=2) as job:
        with pytest.raises(sw.Error, match="not finite at step 9"):
            job.fit(sw.data.arrays(files, shuffle=False), steps=len(batches))
        result = job.parameters()
    for name, expected in adamw_in_numpy(good, 0.1).items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-12)
    assert result["count"] == len(good)


def test_steps_go_on_while_the_coordinator_is_stopped(model, out):
    with model.start(out, "--devices", 2) as job:
        worker = Client(out, running(job, out)["workers"][1]["address"])
        job.process.send_signal(signal.SIGSTOP)
        wanted = worker.call("GetStatus").last_step.step + 3000
        job.wait_for(lambda: worker.call("GetStatus").last_step.step > wanted, "more steps")
        assert steps_of(out) < wanted
        job.process.send_signal(signal.SIGCONT)
        shardwright("stop", out)
        job.finish(75)
    lines = metrics_of(out)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert checkpoints_of(out) == [len(lines)]
    assert len(lines) > wanted
    for row in status_of(out)["workers"]:
        assert row["matrix_flops"] == row["planned"]["matrix_flops"] > 0


def test_no_rank_runs_a_step_that_one_cannot_read(tmp_path, out):
    model = Model(tmp_path, stages=2)  # Only the second stage reads y.
    targets = model.files["y"].read_bytes()
    with model.start(out, "--devices", 2, "--lr", 0.001) as job:
        running(job, out)
        os.truncate(model.files["y"], 200)
        assert "y.npy" in job.finish(1)
    last = steps_of(out)
    assert checkpoints_of(out) == [last]
    model.files["y"].write_bytes(targets)
    with model.start(out, "--devices", 2, "--resume") as job:
        running(job, out, 3)
    with model.start(tmp_path / "whole", "--devices", 2, "--lr", 0.001) as job:
        job.wait_for(lambda: steps_of(tmp_path / "whole") >= last + 3, "as many steps")
    matches(figures_of(out)[: last + 3], figures_of(tmp_path / "whole")[: last + 3])


def test_a_disk_that_never_answers_is_named(model, out, tmp_path):
    flags = ["--devices", 2, "--hang-timeout", 2, "--restarts", 0]
    stuck = rf"rank 1 \(pid .*\) is stuck %s {re.escape(str(out))}/checkpoints\S*: the disk has not"
    env = fault(tmp_path, "save", "hang", rank=1, number=1)
    with model.start(out, *flags, "--save-every", 5, env=env) as job:
        assert re.search(stuck % "saving to", job.finish(1))

    model.run(out, *flags, "--resume", "--steps", 2)
    env = fault(tmp_path, "load", "hang", rank=1, number=1)
    printed = model.run(out, *flags, "--resume", "--steps", 4, env=env, status=1)
    assert re.search(stuck % "loading", printed)
