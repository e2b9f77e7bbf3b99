import os
import re
import signal

import numpy as np
import pytest
from runs import checkpoints_of, figures_of, shardwright, status_of, wait_until
from small import fault, is_running, loss_of, resumed, running, script
from soak import soak

import shardwright as sw

QUICK = ["--devices", 3, "--hang-timeout", 3, "--start-timeout", 20]
VERDICTS = {"kill": "died", "stop": "is frozen or unreachable"}


def compiler(tmp_path, before):
    """Variables that make every worker compile, and rank 1's compiler do this first."""
    text = f'if [ "$SHARDWRIGHT_RANK" = 1 ] && mkdir {tmp_path}/once 2>&-; then {before}; fi\n'
    return {"SHARDWRIGHT_CC": script(tmp_path / "cc", text + 'exec cc "$@"\n')}


@pytest.mark.parametrize("action", VERDICTS)
def test_a_rank_lost_in_a_step_is_named_with_where_the_others_wait(model, out, action):
    with model.start(out, *QUICK) as job:
        pids = [worker["pid"] for worker in running(job, out)["workers"]]
        os.kill(pids[1], signal.Signals["SIG" + action.upper()])
        printed = job.finish(1)
    assert re.search(rf"error: rank 1 \(pid {pids[1]} on \S+\) {VERDICTS[action]}", printed)
    assert re.search(r'\n  ranks? 0.*: waiting in all_reduce "[^"]+", in step \d+', printed)
    assert not any(map(is_running, pids))
    assert status_of(out)["state"] == "failed"


@pytest.mark.parametrize("action", ["kill", pytest.param("stop", marks=pytest.mark.long)])
@pytest.mark.parametrize("moment", ["compiling", "saving"])
def test_a_restart_gives_the_same_bits(model, out, tmp_path, action, moment):
    env = fault(tmp_path, "save", action, rank=1, number=12)
    if moment == "compiling":
        env = compiler(tmp_path, f"kill -{action.upper()} $PPID")
    flags = ["--steps", 9, "--save-every", 2, "--keep-last", 1, "--restarts", 1]
    printed = model.run(out, *QUICK, *flags, env=env)
    assert re.search(rf"warning: rank 1 .* {VERDICTS[action]}", printed)
    assert status_of(out)["restarts"] == 1
    assert figures_of(out) == model.alone(9, "--devices", 3)


@pytest.mark.parametrize("action", ["kill", pytest.param("stop", marks=pytest.mark.long)])
def test_a_rank_lost_before_it_says_hello_is_named(model, out, tmp_path, action):
    env = fault(tmp_path, "start", action, rank=1, number=1)
    printed = model.run(out, "--devices", 3, "--hang-timeout", 2, status=1, env=env)
    assert "Not heard from: rank 1." in printed
    assert ("rank 1 was killed by signal 9" in printed) == (action == "kill")


def test_restarts_run_out(model, out):
    with model.start(out, "--devices", 2, "--restarts", 1, "--save-every", 100) as job:
        job.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        os.kill(running(job, out)["workers"][0]["pid"], signal.SIGKILL)
        assert resumed(job) >= 100
        os.kill(running(job, out)["workers"][1]["pid"], signal.SIGKILL)
        assert "error: rank 1" in job.finish(1)


def test_a_loss_that_is_not_finite_is_neither_saved_nor_restarted(model, out):
    printed = model.run(out, "--lr", 1e300, "--restarts", 3, "--save-every", 1, status=1)
    assert "not finite at step 2" in printed
    assert "Restart" not in printed
    assert checkpoints_of(out) == [1]


def test_a_slow_compile_or_save_trips_nothing(model, out, tmp_path):
    env = compiler(tmp_path, "sleep 5") | fault(tmp_path, "save", "slow", seconds=0.7)
    assert "warning" not in model.run(out, *QUICK, "--steps", 2, env=env)


@pytest.mark.long
def test_a_slow_save_outlasts_a_signal(model, out, tmp_path):
    with model.start(out, env=fault(tmp_path, "save", "late", seconds=9)) as job:
        running(job, out)
        job.process.terminate()
        job.finish(75)
    assert checkpoints_of(out) == [len(figures_of(out))]


def test_a_suspended_job_goes_on_unless_it_has_a_timeout(model, out, tmp_path):
    with model.start(out) as patient, model.start(tmp_path / "b", "--hang-timeout", 2) as hasty:
        running(patient, out)
        (worker,) = running(hasty, tmp_path / "b")["workers"]
        for job in (patient, hasty):
            job.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not is_running(worker["pid"]), "the worker to leave", 12)
        patient.process.send_signal(signal.SIGCONT)
        running(patient, out, 10)


def test_two_jobs_cannot_write_one_out(model, out):
    with model.start(out, "--resume") as job:
        running(job, out)
        assert "still running" in model.run(out, "--resume", status=2)
        (out / "job.json").rename(out / "hidden")
        assert "still running" in model.run(out, "--resume", status=2)
        (out / "hidden").rename(out / "job.json")
        shardwright("stop", out)
        job.finish(75)


@pytest.mark.long
def test_a_frozen_worker_ends_a_call_that_is_sending_to_it():
    g = sw.Graph()
    loss = (g.input("x", (4096, 4096), "float64") * g.parameter("w", np.ones(1))).sum()
    feeds = {"x": np.ones((4096, 4096))}
    with sw.launch(sw.plan(loss, sw.optim.SGD()), "cpu", hang_timeout=2) as job:
        for _ in range(3):
            job.step(feeds)
        os.kill(job.worker_pids[0], signal.SIGSTOP)
        with pytest.raises(sw.Error, match=r"rank 0 .* is frozen"):
            job.step(feeds)
    with pytest.raises(ValueError, match="from 1 to"):
        sw.launch(sw.plan(loss_of(), sw.optim.SGD()), "cpu", hang_timeout=0)


@pytest.mark.long
def test_a_short_soak(as_root, tmp_path):
    result = soak(tmp_path, faults=7, seed=1)
    assert result.passed, result
    assert len(result.faults) == 7
