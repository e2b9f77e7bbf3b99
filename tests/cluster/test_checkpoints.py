import shutil
from pathlib import Path

import numpy as np
import pytest
from runs import (
    SMALL_GPT,
    checkpoints_of,
    figures_of,
    last_checkpoint_bytes,
    shardwright,
    status_of,
)
from small import Model, fault, matches, running

import shardwright as sw


def flip(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


def test_saves_follow_the_schedule_and_old_ones_go(model, out):
    model.run(out, "--steps", 7, "--save-every", 3, "--devices", 2)
    assert checkpoints_of(out) == [3, 6, 7]
    model.run(out, "--steps", 12, "--save-every", 2, "--keep-last", 2, "--resume")
    assert sorted(path.name for path in out.glob("checkpoints/*")) == [
        "step-00000010",
        "step-00000012",
    ]
    assert "Done" in model.run(out, "--steps", 12, "--resume")
    assert "already at step 12" in model.run(out, "--steps", 11, "--resume", status=2)
    assert status_of(out)["checkpoint_step"] == 12
    matches(figures_of(out), model.alone(12))


def test_resuming_on_any_layout(tmp_path):
    def train(name, steps, parallel):
        flags = ["--precision", "fp64", "--steps", steps, "--parallel", parallel, "--resume"]
        shardwright("train", *SMALL_GPT, *flags, "--out", tmp_path / name)
        return figures_of(tmp_path / name)

    straight = train("straight", 6, "dp=4")
    train("half", 3, "dp=4")
    sizes = [file.stat().st_size for file in tmp_path.glob("half/checkpoints/*/rank-*")]
    assert len(sizes) == 4
    assert max(sizes) < 1.1 * min(sizes)
    for parallel in ("dp=4", "tp=2,pp=2", "dp=3", "dp=1", "dp=2,zero=3"):
        shutil.copytree(tmp_path / "half", tmp_path / parallel)
        matches(train(parallel, 6, parallel), straight)
    assert figures_of(tmp_path / "dp=4") == straight
    assert last_checkpoint_bytes(tmp_path / "dp=4") == last_checkpoint_bytes(tmp_path / "straight")


def test_the_place_in_the_data_is_kept(model, out, tmp_path):
    for steps in (2, 3, 4, 5, 6, 8):
        model.run(out, "--steps", steps, "--resume")
    assert figures_of(out) == model.alone(8)

    # 201 tokens are 25 samples of 8, so with a batch of 5 the second epoch is steps 6 to 10.
    text = tmp_path / "text.txt"
    text.write_bytes(bytes(np.random.default_rng(0).integers(32, 127, 201).tolist()))
    train = ["train", "--model", "gpt2-mini", "--data", text, "--seq", 8, "--global-batch", 5]
    train += ["--device", "cpu", "--resume"]
    shardwright(*train, "--steps", 12, "--out", tmp_path / "straight")
    for steps in (5, 7, 10, 12):
        shardwright(*train, "--steps", steps, "--out", tmp_path / "broken")
    assert figures_of(tmp_path / "broken") == figures_of(tmp_path / "straight")
    text.write_bytes(b"~" + text.read_bytes()[1:])
    assert "other data" in shardwright(*train, "--out", tmp_path / "broken", status=2)
    assert "batch size" in shardwright(
        *train, "--global-batch", 4, "--out", tmp_path / "broken", status=2
    )


def test_a_checkpoint_of_another_run_is_refused(model, out, tmp_path):
    model.run(out, "--steps", 2)
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    wider = Model(tmp_path / "wider", width=32)
    assert '"w1" as float64[8, 16]' in wider.run(out, "--resume", status=2)
    assert "another model" in shardwright("train", *SMALL_GPT, "--out", out, "--resume", status=2)
    assert "--seed 0" in model.run(out, "--resume", "--seed", 1, status=2)
    samples = np.load(model.files["x"])
    np.save(model.files["x"], samples + np.eye(30, 8))
    assert "other data" in model.run(out, "--resume", status=2)
    assert before == {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    np.save(model.files["x"], samples)
    assert "lr=0.001, and this job has lr=0.5" in model.run(
        out, "--resume", "--lr", 0.5, "--steps", 3
    )


def test_a_damaged_checkpoint_is_named_and_passed_over(model, out):
    model.run(out, "--steps", 6, "--save-every", 2, "--devices", 2)
    expected = figures_of(out)
    flip(out / "checkpoints/step-00000006/rank-00001-0.safetensors")
    flip(out / "checkpoints/step-00000004/manifest.json")
    printed = model.run(out, "--steps", 6, "--resume", "--devices", 2, "--keep-last", 1)
    assert 'step-00000006/rank-00001-0.safetensors" is damaged' in printed
    assert 'step-00000004/manifest.json" is damaged' in printed
    assert "Resuming after step 2" in printed
    assert figures_of(out) == expected
    assert len(list(out.glob("checkpoints/damaged-step-*"))) == 2

    flip(out / "checkpoints/step-00000006/rank-00000-0.safetensors")
    printed = model.run(out, "--resume", status=1)
    assert "no checkpoint of the run is sound" in printed
    assert "rank-00000-0.safetensors" in printed
    assert figures_of(out) == expected


@pytest.mark.parametrize("action", ["kill", pytest.param("full", marks=pytest.mark.long)])
def test_a_save_torn_at_any_call_loses_nothing(model, tmp_path, action):
    flags = ["--resume", "--keep-last", 1]
    first = tmp_path / "first"
    model.run(first, "--steps", 1)
    expected = model.alone(3)
    survivors = set()
    for number in range(1, 100):
        out = shutil.copytree(first, tmp_path / str(number))
        env = fault(tmp_path, "save", action, number=number)
        with model.start(out, *flags, "--steps", 2, env=env) as job:
            job.process.wait()
            printed = job.output
        if env["FAULT_COUNTER"].stat().st_size < number:
            break
        if action == "full" and job.process.returncode != 0:
            assert "No space left on device" in printed
        step = max(checkpoints_of(out))
        survivors.add(step)
        assert f"Resuming after step {step}" in model.run(out, *flags, "--steps", 3)
        assert figures_of(out) == expected
        assert [path.name for path in out.glob("checkpoints/*")] == ["step-00000003"]
    assert number > 15
    # A run that a failed save ends tries once more as it ends, and by then the disk has room.
    assert survivors == ({1, 2} if action == "kill" else {2})


def test_each_commit_waits_for_a_late_rank(model, out, tmp_path):
    env = fault(tmp_path, "save", "late", rank=2, seconds=2)
    with model.start(out, "--devices", 4, "--steps", 3, "--save-every", 1, env=env) as job:
        job.wait_for(lambda: len(list(out.glob("checkpoints/.*/*.receipt"))) == 3, "three ranks")
        job.finish()
    assert checkpoints_of(out) == [1, 2, 3]
    for step in (1, 2, 3):
        folder = out / f"checkpoints/step-{step:08}"
        manifest = (folder / "manifest.json").stat().st_mtime
        assert manifest >= (folder / "rank-00002-0.safetensors").stat().st_mtime + 1.9
    assert (out / "logs/rank-2.log").read_text().count("saved its share") == 3


def test_training_goes_on_during_a_save_and_after_a_failed_one(model, out, tmp_path):
    env = fault(tmp_path, "save", "late", seconds=1000)
    with model.start(out, "--save-every", 1000, env=env) as job:
        running(job, out, 1500)
        job.wait_for(lambda: status_of(out)["workers"][0]["writing_checkpoint"], "the save")
        assert checkpoints_of(out) == []
    env = fault(tmp_path, "save", "full", number=1)
    printed = model.run(tmp_path / "full", "--steps", 5, "--save-every", 2, env=env)
    assert "step 2 was not saved, and training goes on" in printed
    assert checkpoints_of(tmp_path / "full") == [4, 5]
    env = fault(tmp_path, "save", "full", number=1)
    assert "Saving again" in model.run(tmp_path / "last", "--steps", 5, "--restarts", 1, env=env)
    assert checkpoints_of(tmp_path / "last") == [5]


@pytest.mark.long
def test_a_rank_loads_only_its_share(out):
    g = sw.Graph()
    weights = [
        g.parameter(f"w{i}", (4096, 4096), sw.init.normal(1)).shard((4, 1)) for i in range(8)
    ]
    plan = sw.plan([w.sum() for w in weights], devices=4)
    share = (512 << 20) // 4

    def memory(job, field):
        status = [Path(f"/proc/{pid}/status").read_text() for pid in job.worker_pids]
        return np.array([int(text.split(field + ":")[1].split()[0]) << 10 for text in status])

    with sw.launch(plan, "cpu") as job:
        sums = job.evaluate({})
        job.save(out)
    with sw.launch(plan, "cpu") as job:
        job.set_parameters({"w3": np.zeros((4096, 4096), "float32")})
        before = memory(job, "VmRSS")
        job.load(out)
        assert job.evaluate({}) == sums
        assert all(memory(job, "VmHWM") - before < share / 2)
        assert all(memory(job, "VmHWM") < 2 * share)


def test_the_last_partial_batch(tmp_path):
    samples = np.arange(1.0, 11.0).reshape(10, 1)
    np.save(tmp_path / "x.npy", samples)
    g = sw.Graph()
    losses = (g.input("x", (4, 1), "float64") * g.parameter("w", np.ones(1))).sum(1)
    with sw.launch(sw.plan(losses.sum(), sw.optim.SGD(0.0), devices=4), "cpu") as job:
        steps = job.fit(sw.data.arrays({"x": tmp_path / "x.npy"}), 5, progress=False)
        assert sum(step.loss for step in steps) == 2 * 55
        np.testing.assert_array_equal(job.predict({"x": samples}, losses), samples[:, 0])
        np.testing.assert_array_equal(job.predict({"x": samples[:1]}, [losses]), [[1]])
        with pytest.raises(ValueError, match="before its mean"):
            job.predict({"x": samples})
