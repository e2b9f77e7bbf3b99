"""Which checkpoint a run goes on from, when some are abandoned, damaged, unreadable or gone."""

import errno
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import Command, checkpoints_of, figures_of, metrics_of
from small import fault

import shardwright as sw

FEEDS = {"x": np.arange(4.0, dtype="float32")}


def plan_of():
    g = sw.Graph()
    mask = g.parameter("mask", np.array([0, 0, 0, -np.inf], "float32"), trainable=False)
    logits = g.input("x", (4,)) * g.parameter("w", np.ones(4, "float32"))
    return sw.plan((logits + mask).exp().sum(), sw.optim.SGD(0.01), device="cpu")


def contents(out):
    """All but job.json, which is only the address of whichever job last claimed the folder."""
    files = [file for file in out.rglob("*") if file.name != "job.json"]
    return {file: file.is_file() and file.read_bytes() for file in files}


def test_a_rollback_holds(out, tmp_path):
    plan, options = plan_of(), {"out": out, "save_every": 2, "keep_last": 3}
    with sw.launch(plan, **options) as job:
        job.fit([FEEDS], 2, progress=False)
        job.save(tmp_path / "good")
        for _ in range(6):
            job.step(FEEDS, lr=0.0)
        job.load(tmp_path / "good")
        abandoned = {f: f.read_bytes() for f in out.glob("checkpoints/abandoned-*/*")}
        job.fit([FEEDS], 3, progress=False)
    expected = np.ones(4)
    for _ in range(5):
        expected[:3] -= 0.01 * FEEDS["x"][:3] * np.exp(FEEDS["x"][:3] * expected[:3])
    with sw.launch(plan, resume=True, **options) as job:
        assert job.steps_done == 5
        np.testing.assert_allclose(job.parameter("w"), expected, rtol=1e-5)
        assert job.parameter("mask")[3] == -np.inf
    assert checkpoints_of(out) == [2, 4, 5]
    assert [line["step"] for line in metrics_of(out)] == [1, 2, 3, 4, 5]
    assert {int(file.parent.name[-8:]) for file in abandoned} == {4, 6, 8}
    assert abandoned == {file: file.read_bytes() for file in abandoned}


def test_weights_that_are_not_finite_displace_nothing(out, tmp_path):
    plan = plan_of()
    with sw.launch(plan, out=out, keep_last=1) as job:
        job.step(FEEDS)
        job.checkpoint()
        sound = job.parameter("w")
        job.set_parameters({"w": np.array([1, np.inf, 1, 1], "float32")})
        with pytest.raises(RuntimeError, match='"w" is not finite'):
            job.checkpoint()
        job.save(tmp_path / "diverged")
        with pytest.raises(ValueError, match='"w" is not finite'):
            job.load(tmp_path / "diverged")
        job.load(out)
        np.testing.assert_array_equal(job.parameter("w"), sound)


def test_a_diverged_checkpoint_of_version_1_is_passed_over(out):
    # Release 0.4.0 saved `plan_of` with "w" as [1, 2, 3, 4], and after step 1 with an infinity.
    shutil.copytree(Path(__file__).parent / "diverged-v1", out / "checkpoints")
    with sw.launch(plan_of()) as job:
        job.load(out)
        assert job.parameter("w").tolist() == [1, 2, 3, 4]
    with sw.launch(plan_of(), out=out, resume=True) as job:
        assert job.steps_done == 0
        assert job.parameter("w").tolist() == [1, 2, 3, 4]
    assert (out / "checkpoints/damaged-step-00000001").is_dir()


def test_a_later_format_is_refused_and_nothing_changes(model, out):
    model.run(out, "--steps", 2, "--save-every", 1)
    file = out / "checkpoints/step-00000002/manifest.json"
    file.write_text(re.sub(r'"version": \d+', '"version": 999', file.read_text(), count=1))
    before = contents(out)
    printed = model.run(out, "--resume", "--steps", 3, status=2)
    assert "format version 999" in printed
    assert "damaged" not in printed
    with pytest.raises(ValueError, match="format version 999"):
        sw.launch(plan_of(), out=out, resume=True)
    assert contents(out) == before


def test_a_run_that_had_a_checkpoint_never_starts_afresh(model, out):
    model.run(out, "--steps", 2)
    series, status = out / "checkpoints", out / "status.json"

    def refused(found, code):
        before = contents(out)
        printed = model.run(out, "--resume", "--steps", 3, status=code)
        assert found in printed
        with pytest.raises((ValueError, RuntimeError), match=found):
            sw.launch(plan_of(), out=out, resume=True)
        assert contents(out) == before
        return printed

    (series / "step-00000002/manifest.json").unlink()
    assert "To start afresh" in refused("step-00000002/manifest.json", 1)
    (series / "step-00000002").rename(out / "elsewhere")
    assert "To start afresh" in refused("names a checkpoint of step 2", 2)
    status.write_text(json.dumps(json.loads(status.read_text()) | {"checkpoint_step": None}))
    (out / "elsewhere").rename(series / "damaged-step-00000002")
    refused("damaged-step-00000002", 2)
    shutil.rmtree(series)
    series.symlink_to(out / "not-mounted")
    refused("cannot list", 1)


@pytest.mark.parametrize(
    ("file", "error", "rank"),
    [
        ("manifest.json", errno.EIO, ""),
        ("index.bin", errno.EMFILE, 0),
        ("rank-00000-0.safetensors", errno.ESTALE, ""),
        ("rank-00000-0.safetensors", errno.ENOENT, 0),  # Only the worker's host lacks it.
    ],
)
def test_a_failure_to_read_is_not_damage(model, out, tmp_path, file, error, rank):
    model.run(out, "--steps", 2, "--save-every", 1)
    before = contents(out / "checkpoints"), figures_of(out)
    env = fault(tmp_path, "open", "fail", path=f"step-00000002/{file}", errno=error, rank=rank)
    assert file in model.run(out, "--resume", "--steps", 3, "--restarts", 0, status=1, env=env)
    assert (contents(out / "checkpoints"), figures_of(out)) == before


def test_saving_needs_only_what_a_network_file_system_has(out, tmp_path):
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from test_trusted_checkpoints import FEEDS, plan_of, sw
with sw.launch(plan_of(), out={str(out)!r}, save_every=1, keep_last=2) as job:
    for _ in range(2):
        job.step(FEEDS)
        job.save({str(tmp_path / "good")!r})
    job.step(FEEDS)
    job.checkpoint()
    job.checkpoint()
    job.load({str(tmp_path / "good")!r})
"""
    with Command(sys.executable, "-c", script, env=fault(tmp_path, "network", "fail")) as job:
        job.finish()
    names = sorted(path.name for path in (out / "checkpoints").iterdir())
    assert names == ["abandoned-step-00000003", "step-00000002"]
