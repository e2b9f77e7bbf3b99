import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from common import Regression, close, normal

import shardwright as sw
from shardwright import ops

COMMAND = Path(sw.__file__).parent / "bin/shardwright"
DATA = Path(__file__).parent / "data"


class Skipped(ops.Neg):
    def check_elim(self, x):
        return True, x


def sample_graph():
    """What data/graph-v1.sw holds: each kind of source and of mark."""
    g = sw.Graph(seed=7)
    layout = sw.Layout((2, 1), ("a", "b"))
    x = g.input("x", (4, 3), "float64") + g.constant(normal(3)) * g.arange(3)
    with g.scope("first", sw.Layer().set_stage(0).recompute()):
        up = ops.MatMul().shard((layout(None, "a"), layout("a", None)), (layout("a", "b"),))
        up.set_prim_instance_name("up").init_prim_io_names(["x", "w"], ["y"])
        x = up.add_prim_attr("note", "café")(x, g.parameter("w", normal(3, 2)))
        x = ops.dropout(Skipped()(x), 0.25) * g.parameter("gain", (2,), sw.init.normal())
    ops.assign_add(g.buffer("steps", np.zeros((), np.uint8)), 1)
    x = ops.LeakyReLU(0.5).shard(((2, 1),)).set_stage(1).del_prim_attr("negative_slope")(x)
    return g, (x.sum(), x)


def behaviour(graph, outputs):
    plan = sw.plan(outputs, sw.optim.SGD(0.1), devices=4)
    with sw.launch(plan, "cpu") as job:
        job.step({"x": normal(4, 3)})
        return (
            str(graph),
            str(plan),
            {name: value.tolist() for name, value in job.parameters().items()},
        )


def test_a_graph_comes_back_whole_as_does_version_1(tmp_path):
    graph, outputs = sample_graph()
    graph.save(tmp_path / "graph.sw", outputs)
    expected = behaviour(graph, outputs)
    for path in (tmp_path / "graph.sw", DATA / "graph-v1.sw"):
        loaded = sw.load(path)
        assert behaviour(loaded, loaded.outputs()) == expected


def test_truncated_damaged_foreign_and_newer_files_are_refused(tmp_path):
    sound, path = (DATA / "graph-v1.sw").read_bytes(), tmp_path / "graph.sw"

    def refuse(contents, message):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"graph.sw.* {message}"):
            sw.load(path)

    for at in range(len(sound)):
        refuse(sound[:at], "is truncated" if at >= 17 else "is not a Shardwright graph")
        refuse(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :], "")
    refuse(sound + b"\n", "is damaged")
    refuse(b"\x93NUMPY" + sound, "is not a Shardwright graph")
    refuse(sound[:17] + b"\2" + sound[18:], "has format version 2")


def run(*words, cwd, status=0):
    result = subprocess.run([COMMAND, *map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_the_command_trains_a_graph_as_python_does(tmp_path):
    m = Regression()
    m.prediction.primitive.shard(((2, 1), (1, 2)))
    m.graph.save(tmp_path / "model.sw")
    for name, array in m.feeds.items():
        np.save(tmp_path / name, array)
    job = [
        "--model",
        "model.sw",
        "--devices",
        4,
        "--parallel",
        "num_micro_batches=2",
        "--device",
        "cpu",
    ]
    data = ["--data", "x=x.npy", "y=y.npy"]
    assert "samples/s" in run("train", *job, *data, "--steps", 5, "--out", "run", cwd=tmp_path)
    metrics = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    m.prediction.primitive.shard()
    with m.launch(sw.optim.AdamW(1e-3, (0.9, 0.95), weight_decay=0.1), clip_norm=1) as here:
        close(
            [json.loads(line)["loss"] for line in metrics],
            [here.step(m.feeds).loss for _ in range(5)],
        )
        expected = here.parameter("w")
        here.step(m.feeds)
        here.load(tmp_path / "run")
        close(here.parameter("w"), expected)
    assert "It matches" in run("verify", *job, cwd=tmp_path)
    assert json.loads(run("plan", *job, "--json", cwd=tmp_path))["devices"] == 4
    for flags, message in [
        ([], "--data is required"),
        (["--data", "x=x.npy"], 'Input "y": the dataset has no file'),
        (["--data", "x.npy"], "Write --data x=FILE.npy y=FILE.npy"),
        ([*data, "x=y.npy"], 'gives the input "x" twice'),
        ([*data, "--global-batch", 3], "this one has 8"),
        ([*data, "--devices", 2], "needs 4 devices"),
        ([*data, "--loss", "w"], "must be one float"),
        ([*data, "--model", "x.npy"], "is not a Shardwright graph"),
    ]:
        assert message in run("train", *job, *flags, "--out", "refused", cwd=tmp_path, status=2)
    assert not (tmp_path / "refused").exists()
