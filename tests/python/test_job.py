import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from common import Regression, close, normal

import shardwright as sw
from shardwright import ops


def test_the_open_loop():
    m = Regression()
    with m.launch(devices=3, num_micro_batches=2) as job:
        close(job.gradients(m.feeds)["w"], m.gradient(m.w))
        result = job.step(m.feeds, fetch=[m.prediction, m.loss, "w"])
        close(
            [result.loss, result.grad_norm],
            [(m.error(m.w) ** 2).mean(), np.linalg.norm(m.gradient(m.w))],
        )
        for found, expected in zip(
            result.fetched, [m.feeds["x"] @ m.w, result.loss, m.w], strict=True
        ):
            close(found, expected)
        w = m.after(1, 0.1)
        close(job.evaluate({"x": m.feeds["x"]}, m.prediction.tanh()), np.tanh(m.feeds["x"] @ w))
        assert job.step(m.feeds, lr=0.5).lr == 0.5
        close(job.parameters()["w"], w - 0.5 * m.gradient(w))
        job.set_parameters({"w": m.w})
        close(job.evaluate(m.feeds)[0], result.loss)


def test_a_bad_feed_leaves_the_job_usable():
    m = Regression()
    with m.launch(devices=2) as job:
        for feeds, error, message in [
            (
                {"x": m.feeds["x"]},
                ValueError,
                r'common.py:\d+: Input "y".*missing.*float64\[8, 3\]',
            ),
            (
                m.feeds | {"x": normal(4, 8)},
                ValueError,
                r"common.py:\d+: .*\[4, 8\], but must have \[8, 4\]",
            ),
            (m.feeds | {"z": 1}, ValueError, 'no input "z"'),
            (m.feeds | {"x": "text"}, TypeError, 'the feed "x" must be an array'),
        ]:
            with pytest.raises(error, match=message):
                job.step(feeds)
        assert job.step(m.feeds).step == 1
        close(job.parameter("w"), m.after(1, 0.1))


def test_arrays_pass_by_dlpack_with_any_strides():
    class Exporter:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    values = normal(3, 4)
    x = sw.Graph().input("x", (4, 3), "float64")
    for view in (values.T, values.T[::-1], np.asfortranarray(values.T)):
        close(sw.forward(x + 0, {"x": Exporter(view)}), view)


def test_a_checkpoint_continues_on_another_layout(tmp_path):
    m = Regression()
    with m.launch(sw.optim.AdamW(sw.lr.cosine(0.1, 6, warmup_steps=2)), devices=2) as job:
        job.fit([m.feeds], 3, progress=False)
        job.save(tmp_path / "saved")
        expected = [result.loss for result in job.fit([m.feeds], 3, progress=False)]
    m.prediction.primitive.shard(((1, 3), (3, 1)))
    with m.launch(sw.optim.AdamW(sw.lr.cosine(0.1, 6, warmup_steps=2)), devices=3) as job:
        with pytest.raises(ValueError, match="does not exist"):
            job.load(tmp_path / "absent")
        job.load(tmp_path / "saved")
        close([result.loss for result in job.fit([m.feeds], 3, progress=False)], expected)
        assert job.steps_done == 6
        job.save(tmp_path / "saved")
        (shard, *_) = sorted((tmp_path / "saved").glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))
        with pytest.raises(ValueError, match=shard.name):
            job.load(tmp_path / "saved")
        assert job.step(m.feeds).step == 7


def test_groups_frozen_parameters_and_schedules():
    g = sw.Graph()
    names = ["a.weight", "a.bias", "frozen"]
    loss = sum(g.parameter(name, np.ones(()), trainable=name != "frozen") for name in names)
    optimizer = sw.optim.SGD(
        sw.lr.linear(0.5, 2), groups={"*.bias": {"lr": 0.125, "momentum": 0.5}}
    )
    with sw.launch(sw.plan(loss, optimizer), "cpu") as job:
        assert [job.step().lr for _ in range(2)] == [0.5, 0.25]
        assert job.parameters() == {"a.weight": 0.25, "a.bias": 1 - 0.125 * 2.5, "frozen": 1}
    with pytest.raises(ValueError, match="matches no parameter"):
        sw.plan(loss, sw.optim.SGD(groups={"b.*": {"lr": 1}}))


def test_fit_reads_files_or_any_iterable(tmp_path, capsys):
    m = Regression()
    for name, array in m.feeds.items():
        np.save(tmp_path / name, array)
    with m.launch(devices=2) as job:
        with pytest.raises(ValueError, match="has shape"):
            job.fit(sw.data.arrays({"x": tmp_path / "y.npy", "y": tmp_path / "y.npy"}), 1)
        job.fit(sw.data.arrays({name: tmp_path / f"{name}.npy" for name in m.feeds}), 4)
        assert "4/4" in capsys.readouterr().err
        job.fit((m.feeds["x"], m.feeds["y"]) for _ in range(2))
        close(job.parameter("w"), m.after(6, 0.1))


def test_fit_reads_tokens(tmp_path):
    (tmp_path / "text").write_text("abcd" * 100)
    g = sw.Graph()
    logits = sw.nn.Embedding(256, 256)(g.input("tokens", (4, 8), "int32"))
    loss = ops.cross_entropy(logits, g.input("targets", (4, 8), "int32"))
    with sw.launch(sw.plan(loss, sw.optim.AdamW(0.5), devices=2), "cpu") as job:
        assert job.fit(sw.data.tokens(tmp_path / "text"), 20, progress=False)[-1].loss < 0.1
        assert job.evaluate({"tokens": np.full((4, 8), ord("b"))}, logits)[0, 0].argmax() == ord(
            "c"
        )
        with pytest.raises(ValueError, match="256, but must be from 0 to 255"):
            job.evaluate({"tokens": np.full((4, 8), 256)}, logits)


def test_dropout_is_on_only_in_a_step():
    y = ops.dropout(sw.Graph().parameter("w", (1000,), 1), 0.5)
    with sw.launch(sw.plan(y.sum(), sw.optim.SGD(0), devices=2), "cpu") as job:
        result = job.step(fetch=y)
        assert set(result.fetched[0]) == {0, 2}
        assert result.fetched[0].sum() == result.loss
        assert set(job.evaluate({}, y)) == set(sw.forward(y)) == {1}


def test_a_workers_death_is_an_exception():
    m = Regression()
    with m.launch(devices=2) as job:
        os.kill(job.worker_pids[1], signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(sw.Error, match="rank 1"):
                job.step(m.feeds)


def test_a_waiting_call_lets_other_threads_run():
    m = Regression()
    with m.launch() as job:
        (pid,) = job.worker_pids
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, (pid, signal.SIGCONT)).start()
        assert job.step(m.feeds).step == 1


def test_ctrl_c_stops_the_workers_even_in_a_wait():
    script = """
import os, signal, time
from common import Regression
m = Regression()
job = m.launch(devices=2)
os.kill(job.worker_pids[0], signal.SIGSTOP)
try:
    print(*job.worker_pids, flush=True)
    job.step(m.feeds)
except KeyboardInterrupt:
    print("interrupted", job.closed, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, **pipes
    ) as child:
        pids = child.stdout.readline().split()
        time.sleep(0.5)
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted True\n"
        assert len(pids) == 2
        assert not any(Path("/proc", pid).exists() for pid in pids)
        child.communicate("\n")
    assert child.returncode == 0


def test_a_job_outlives_the_thread_that_launched_it():
    m, jobs = Regression(), []
    thread = threading.Thread(target=lambda: jobs.append(m.launch(devices=2)))
    thread.start()
    thread.join()
    with jobs[0] as job:
        assert job.step(m.feeds).step == 1
    with pytest.raises(sw.Error, match="closed"):
        job.step(m.feeds)
