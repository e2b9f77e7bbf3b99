"""Data that is large, that is in many files, or that changes, through the command and Python."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from runs import checkpoints_of, figures_of, shardwright, steps_of
from small import loss_of, matches, running

import shardwright as sw
from shardwright import ops

LARGE = 1 << 33


def replace(path):
    np.save(path.with_name("new.npy"), np.load(path) * 1000)
    path.with_name("new.npy").rename(path)


def truncate(path):
    os.truncate(path, 200)


def token_loss(*names):
    g = sw.Graph()
    table = g.parameter("w", (256, 4), sw.init.normal(1))
    return sum(ops.embedding(g.input(name, (2, 8), "int32"), table).mean() for name in names)


def launch(loss, **settings):
    return sw.launch(sw.plan(loss, sw.optim.SGD(0.01), device="cpu"), **settings)


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def counter(pid, name):
    """One of a process's counts of input and output, with those of the children it has reaped."""
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)[name])


@pytest.mark.parametrize("change", [replace, truncate])
def test_a_file_that_changes_ends_the_run_with_its_work_saved(model, out, change):
    original = model.files["x"].read_bytes()
    with model.start(out, "--devices", 2, "--restarts", 1) as job:
        running(job, out, 3)
        model.files["x"].touch()
        running(job, out, 20)
        change(model.files["x"])
        job.wait_for(lambda: job.process.poll() is not None, "its end")
        assert job.process.returncode > 0
        assert 'x.npy" has changed' in job.output
    steps = steps_of(out)
    assert checkpoints_of(out)[-1] == steps
    assert "x.npy" in model.run(out, "--resume", "--steps", steps + 2, status=2)
    model.files["x"].write_bytes(original)
    model.run(out, "--resume", "--steps", steps + 2)
    matches(figures_of(out), model.alone(steps + 2))


def test_new_workers_do_not_train_on_a_file_that_was_replaced(model, out):
    with model.start(out, "--restarts", 1, "--save-every", 20) as job:
        worker = running(job, out, 30)["workers"][0]["pid"]
        os.kill(worker, signal.SIGSTOP)
        replace(model.files["x"])
        os.kill(worker, signal.SIGKILL)
        job.wait_for(lambda: job.process.poll() is not None, "its end")
        assert 'x.npy" has changed' in job.output
    assert max(loss for _, loss, _ in figures_of(out)) < 1000


@pytest.mark.parametrize("change", [replace, truncate])
def test_fit_names_a_file_that_changes_and_so_does_a_resume(model, out, change):
    data = sw.data.arrays(model.files)
    with launch(loss_of(), out=out) as job:
        with pytest.raises(sw.Error, match=r'x.npy" has changed'):
            job.fit(
                data,
                50,
                progress=False,
                callback=lambda r: r.step == 3 and change(model.files["x"]),
            )
        assert 3 <= job.steps_done <= 4  # The next batch may have been read before the change.
    with launch(loss_of(), out=out, resume=True) as job, pytest.raises(ValueError, match=r"x\.npy"):
        job.fit(data, 1, progress=False)


def test_a_start_and_a_resume_do_not_read_a_large_corpus(tmp_path, out):
    loss = token_loss("tokens")
    loss.graph.save(tmp_path / "model.sw", [loss])
    corpus = sparse(tmp_path / "corpus.bin", LARGE)
    train = ["train", "--model", tmp_path / "model.sw", "--device", "cpu", "--out", out, "--resume"]
    before = counter("self", "rchar")
    shardwright(*train, "--data", corpus, "--steps", 1)
    corpus = corpus.rename(tmp_path / "moved.bin")
    shardwright(*train, "--data", corpus, "--steps", 2)
    with launch(loss) as job:
        job.fit(sw.data.tokens(corpus), 1, progress=False)
    assert counter("self", "rchar") - before < LARGE / 20
    with corpus.open("r+b") as file:
        file.seek(123456)
        file.write(b"\1")
    assert 'moved.bin" has changed' in shardwright(*train, "--data", corpus, "--steps", 3, status=2)


def test_workers_check_the_ids_of_a_large_array(tmp_path):
    ids = np.lib.format.open_memmap(tmp_path / "ids.npy", "w+", np.int64, (1 << 22, 8))
    ids[5, 3] = 256
    del ids
    with launch(token_loss("ids")) as job:
        data = sw.data.arrays({"ids": tmp_path / "ids.npy"}, shuffle=False)
        with pytest.raises(sw.Error, match=r'element 43 of the file ".*ids.npy" is 256.*0 to 255'):
            job.fit(data, 5, progress=False)
        assert job.steps_done == 2


def test_a_worker_holds_and_reads_no_more_for_more_folders(tmp_path):
    first = tmp_path / "0"
    first.mkdir()
    np.save(first / "tokens.npy", np.ones(50, "uint16"))
    np.save(first / "documents.npy", np.arange(5) * 10)
    tokenizer = {"name": "t", "size": 256, "hash": "0" * 16}
    manifest = {"version": 1, "tokens": 50, "documents": 5, "dtype": "<u2", "chat": False}
    (first / "prepared.json").write_text(json.dumps(manifest | {"tokenizer": tokenizer}))
    for number in range(1, 3000):
        (tmp_path / str(number)).symlink_to("0")
    reads = []
    with launch(token_loss("tokens", "positions")) as job:
        worker = job.worker_pids[0]
        for count in (30, 3000):
            before = counter(worker, "syscr")
            job.fit(sw.data.tokens([tmp_path / str(i) for i in range(count)]), 100, progress=False)
            reads.append(counter(worker, "syscr") - before)
        assert "tokens.npy" not in Path(f"/proc/{worker}/maps").read_text()
        assert len(list(Path(f"/proc/{worker}/fd").iterdir())) < 100
    assert reads[1] < 2 * reads[0]
