"""Work is never lost: however a run ends, through the command and from Python."""

import contextlib
import os
import re
import signal
import sys
import textwrap

import numpy as np
import pytest
from runs import Command, checkpoints_of, figures_of, shardwright, status_of, steps_of, wait_until
from small import loss_of, matches, resumed, running

import shardwright as sw

FEEDS = {name: np.random.default_rng(3).normal(size=(12, n)) for name, n in [("x", 8), ("y", 4)]}
BAD = FEEDS | {"x": np.full((12, 8), np.nan)}


def launch(out=None, devices=1, **settings):
    plan = sw.plan(loss_of(), sw.optim.AdamW(0.01), precision="fp64", devices=devices, device="cpu")
    return sw.launch(plan, out=out, **settings)


def script(out, text):
    """It has `job`, which has done five steps."""
    prelude = f"""
        import sys, time
        sys.path[:0] = {sys.path!r}
        from test_trainer import FEEDS, launch
        job = launch({str(out)!r})
        job.fit([FEEDS], 5, progress=False)
    """
    return Command(sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(text))


def spoil_row(model, row):
    x = np.load(model.files["x"])
    x[row, 3] = np.nan
    np.save(model.files["x"], x)


def ending_of(out):
    status = status_of(out)
    return status["state"], status["checkpoint_step"], status["error"] or status["stopped_by"]


def test_a_killed_worker_loses_only_the_steps_since_a_timed_checkpoint(model, out):
    with model.start(out, "--restarts", 1, "--save-minutes", 0.003) as job:
        seen = set()
        job.wait_for(lambda: seen.update(checkpoints_of(out)) or len(seen) > 3, "four checkpoints")
        os.kill(running(job, out)["workers"][0]["pid"], signal.SIGKILL)
        assert resumed(job) >= max(seen)
        running(job, out, 3)
        job.process.terminate()
        job.finish(75)
    assert len(checkpoints_of(out)) == 3  # The newest two timed ones, and the last.
    assert ending_of(out) == ("stopped", steps_of(out), "SIGTERM")
    matches(figures_of(out), model.alone(steps_of(out)))


def test_a_bad_batch_saves_what_is_sound_and_can_be_passed_over(model, out):
    sound = model.alone(3)
    # Of the 30 rows, the third step is the first to take this one.
    with launch() as probe:
        rows = [row for row in range(30) if fails_first_at(probe, model, row) == 3]
    spoil_row(model, rows[0])
    printed = model.run(out, "--steps", 8, "--devices", 2, status=1)
    assert re.search(rf"not finite at step 3.*\b{rows[0]}\b.*x\.npy.*--skip-bad-steps", printed)
    state, saved, why = ending_of(out)
    assert (state, saved) == ("failed", 2) and "not finite at step 3" in why
    matches(figures_of(out), sound[:2])

    printed = model.run(out, "--steps", 8, "--devices", 3, "--resume", "--skip-bad-steps", 2)
    skipped = [int(step) for step in re.findall(r"at step (\d+) .*passed over", printed)]
    assert skipped[0] == 3 and ending_of(out) == ("done", 8, None)
    assert [step for step, _, _ in figures_of(out)] == sorted(set(range(1, 9)) - set(skipped))
    matches(figures_of(out), model.alone(8, "--skip-bad-steps", 2))


def fails_first_at(job, model, row):
    """By a job of its own kind, which a NaN in that row stops."""
    x = np.load(model.files["x"])
    x[row] = np.nan
    np.save(spoilt := model.folder / f"spoilt-{row}.npy", x)
    job.save(start := model.folder / "start")
    with contextlib.suppress(sw.Error):
        job.fit(sw.data.arrays(model.files | {"x": spoilt}), 3, progress=False)
    step = job.steps_done
    job.load(start)
    return step


def test_the_save_at_a_bad_step_displaces_no_earlier_one(out):
    with launch(out, save_every=2, keep_last=1) as job:
        job.fit([FEEDS], 2, progress=False)
        job.step(FEEDS, lr=1e200)
        with pytest.raises(sw.Error, match="not finite at step 4"):
            job.step(FEEDS)
    assert checkpoints_of(out) == [2, 3]


def test_bad_steps_from_python(out):
    with launch() as job:
        expected = [job.step(FEEDS).loss for _ in range(2)], job.parameters()
    with launch(out, skip_bad_steps=1) as job:
        job.step(FEEDS), job.step(FEEDS)
        assert np.isnan(job.step(BAD).loss)
        with pytest.raises(sw.Error, match=r"step 4.*after 1 such in a row.*\nStep 3 is saved"):
            job.step(BAD)
        np.testing.assert_equal(job.parameters(), expected[1])
        assert job.step(FEEDS).step == 5
    assert checkpoints_of(out) == [3, 5]
    assert [step for step, _, _ in figures_of(out)] == [1, 2, 5]


@pytest.mark.parametrize("setting", ["save_minutes", "save_every"])
def test_saves_with_no_folder_to_go_in_are_refused(setting):
    with pytest.raises(ValueError, match=f"{setting}.* need `out`"):
        launch(**{setting: 1})


def test_a_script_is_saved_when_it_ends_and_says_how(tmp_path):
    with launch(done := tmp_path / "done", save_every=4) as job:
        job.fit([FEEDS], 7, progress=False)
        expected = job.parameters()
    assert ending_of(done) == ("done", 7, None) and checkpoints_of(done) == [4, 7]
    with launch(done, resume=True) as job:
        np.testing.assert_equal(job.parameters(), expected)

    with pytest.raises(OSError, match="no more data"), launch(failed := tmp_path / "failed") as job:
        job.fit([FEEDS], 7, progress=False)
        raise OSError("no more data")
    assert ending_of(failed) == ("failed", 7, "the script raised OSError: no more data")


def test_a_script_with_no_with_block_is_saved_as_it_dies(out):
    with script(out, "raise KeyError('labels')") as command:
        command.finish(1)
    assert ending_of(out) == ("failed", 5, "the script raised KeyError: 'labels'")


@pytest.mark.parametrize(
    ("loop", "sent", "status"),
    [
        ("job.evaluate(FEEDS)", signal.SIGTERM, 75),
        ("job.step(FEEDS)", signal.SIGHUP, 75),
        ("job.step(FEEDS)", signal.SIGINT, -signal.SIGINT),
    ],
)
def test_a_signal_saves_whatever_the_script_is_calling(out, loop, sent, status):
    with script(out, f"print('ready', flush=True)\nwhile True: {loop}") as command:
        command.wait_for(lambda: "ready" in command.output, "its loop")
        command.process.send_signal(sent)
        command.finish(status)
    assert ending_of(out)[:2] == ("stopped", steps_of(out))


def test_ctrl_c_in_fit_saves(model, out):
    files = {name: str(file) for name, file in model.files.items()}
    fit = f"import shardwright as sw\njob.fit(sw.data.arrays({files}), 10**9, progress=False)"
    with script(out, fit) as command:
        running(command, out, 20)
        command.process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in command.finish(-signal.SIGINT)
    assert ending_of(out)[:2] == ("stopped", steps_of(out))


def test_a_run_saves_and_stops_while_its_script_is_busy_elsewhere(out):
    with launch(out, save_minutes=0.01, stop_status=0) as job:
        job.step(FEEDS)
        wait_until(lambda: checkpoints_of(out) == [1], "a timed checkpoint")
        job.step(FEEDS)
        shardwright("stop", out)
        assert ending_of(out) == ("stopped", 2, "a request")
        with pytest.raises(SystemExit) as stopped:
            job.step(FEEDS)
    assert stopped.value.code == 0


def test_a_rollback_holds(out, tmp_path):
    with launch(out, save_every=2, keep_last=2) as job:
        job.fit([FEEDS], 2, progress=False)
        job.save(tmp_path / "good")
        job.fit([FEEDS], 8, progress=False)
        job.load(tmp_path / "good")
        assert checkpoints_of(out) == [2]  # So it would hold after a crash too.
        job.step(FEEDS, lr=0.5)
        expected = job.parameters()
    with launch(out, resume=True) as job:
        assert job.steps_done == steps_of(out) == 3
        np.testing.assert_equal(job.parameters(), expected)


def test_fit_restarts_on_a_dataset_and_keeps_the_scripts_own_steps(model, out):
    def train(job, callback=None):
        job.step(FEEDS)
        results = job.fit(sw.data.arrays(model.files), 6, progress=False, callback=callback)
        return [result.loss for result in results], job.evaluate(FEEDS)

    with launch() as job:
        expected = train(job)
    with launch(out, devices=2, restarts=1) as job:
        first = job.worker_pids
        actual = train(job, lambda result: result.step == 4 and os.kill(first[1], signal.SIGKILL))
        assert job.worker_pids != first
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9)
    assert status_of(out)["restarts"] == 1


def test_init_from_carries_the_weights_and_the_optimizers_state(model, out, tmp_path):
    """With no dropout, a new run's steps are those that the old one would have gone on to."""

    def start(rows, **settings):
        g = sw.Graph(seed=0)
        w = g.parameter("w", (8, 4), sw.init.normal(0.5), dtype="float64")
        loss = ((g.input("x", (rows, 8), "float64") @ w - 1) ** 2).mean()
        g.save(tmp_path / f"{rows}.sw", loss)
        plan = sw.plan(loss, sw.optim.AdamW(0.1, (0.9, 0.95), weight_decay=0), precision="fp64")
        return sw.launch(plan, "cpu", **settings)

    x = FEEDS["x"]
    with start(12, out=out) as job:
        job.fit([{"x": x}], 3, progress=False)
    with start(12) as job:
        job.load(out)
        expected = [job.step({"x": x}).loss for _ in range(3)]
    # Twice the batch, of the same rows, has the same gradient.
    with start(24, init_from=out) as job:
        results = job.fit([{"x": np.tile(x, (2, 1))}], 3, progress=False)
    assert [result.step for result in results] == [1, 2, 3]
    np.testing.assert_allclose([result.loss for result in results], expected, rtol=1e-9)

    np.save(tmp_path / "twice.npy", np.tile(x, (2, 1)))
    words = ["train", "--model", tmp_path / "24.sw", "--data", f"x={tmp_path / 'twice.npy'}"]
    words += ["--precision", "fp64", "--lr", 0.1, "--weight-decay", 0, "--clip-norm", 0]
    words += ["--steps", 3, "--devices", 2, "--init-from", out]
    shardwright(*words, "--out", tmp_path / "new")
    losses = [loss for _, loss, _ in figures_of(tmp_path / "new")]
    np.testing.assert_allclose(losses, expected, rtol=1e-9)
    printed = model.run(tmp_path / "other", "--init-from", out, status=2)
    assert '"w' in printed and not (tmp_path / "other").exists()
