"""The life of a job's NCCL communicators, on fake GPUs."""

import json
import os
import re
import signal

import pytest
from fake_gpus import logged, on_fake_gpus
from runs import ENDLESS, PROGRAM, Command, checkpoints_of, figures_of, steps_of, wait_until
from small import Model, is_running, matches, mpirun, resumed, running, script


class OnFourGpus:
    def __init__(self, folder):
        self.model = Model(folder, stages=2)
        self.log = folder / "gpu.log"

    def start(self, out, *flags, within=(), **env):
        words = [*self.model.train, "--device", "cuda", "--out", out, *ENDLESS, *flags]
        env["FAKE_GPU_LOG"] = self.log
        return Command(PROGRAM, *words, within=[*on_fake_gpus(4), *within], env=env)

    def events(self, kind):
        """The job, the rank and the GPU of each, for the communicators of whole jobs."""
        rows = logged(self.log, "nccl", kind)
        return [(job, int(rank), int(gpu)) for job, rank, gpu in rows if "." not in job]


@pytest.fixture
def gpus(tmp_path):
    return OnFourGpus(tmp_path / "gpus")


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)]
)
def test_start_abort_and_restart(gpus, model, out, fault):
    flags = ["--devices", 4, "--save-every", 5, "--restarts", 1, "--hang-timeout", 4]
    # A fake GPU compiles a kernel at its first launch, which would pass for a hang.
    with gpus.start(out.with_name("warm-up"), "--devices", 4, "--steps", 1) as job:
        job.finish()
    gpus.log.unlink()
    with gpus.start(out, *flags, "--start-timeout", 60) as job:
        job.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        status = running(job, out)
        assert max(worker["comm_wait_ms"] for worker in status["workers"]) > 0
        os.kill(status["workers"][1]["pid"], fault)
        resumed(job)
        running(job, out, 3)
        job.process.terminate()
        printed = job.finish(75)
    # If it is lost between a step and a save, the others have nothing to wait in.
    place = r"(waiting in (all_reduce|send)|.*, after step)"
    assert re.search(rf"warning: rank 1 .*\nThe others were:\n  ranks? 0.*: {place}", printed), (
        printed
    )
    first, second = dict.fromkeys(job for job, _, _ in gpus.events("init"))
    assert sorted(gpus.events("init")) == sorted(
        (job, rank, rank) for job in (first, second) for rank in range(4)
    )
    assert sorted(gpus.events("abort")) == [(first, rank, rank) for rank in (0, 2, 3)]
    assert sorted(gpus.events("destroy")) == [(second, rank, rank) for rank in range(4)]
    matches(figures_of(out), model.alone(steps_of(out)))


def test_an_abort_that_hangs_holds_nothing_up(gpus, out):
    with gpus.start(out.with_name("warm-up"), "--devices", 2, "--steps", 1) as job:
        job.finish()
    with gpus.start(out, "--devices", 2, "--hang-timeout", 2, FAKE_GPU_REFUSE="abort") as job:
        pids = [worker["pid"] for worker in running(job, out)["workers"]]
        job.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not any(map(is_running, pids)), "the workers to leave", 15)
    assert len(gpus.events("abort")) == 2


def test_each_task_uses_the_one_gpu_that_its_scheduler_leaves_visible(gpus, model, out, tmp_path):
    bind = 'CUDA_VISIBLE_DEVICES=$((3 - OMPI_COMM_WORLD_LOCAL_RANK)) exec "$@"'
    within = [*mpirun(4), script(tmp_path / "bind", bind)]
    with gpus.start(out, "--steps", 3, "--parallel", "dp=4,zero=3", within=within) as job:
        job.finish()
    assert sorted(row[1:] for row in gpus.events("init")) == [(rank, 3 - rank) for rank in range(4)]
    matches(figures_of(out), model.alone(3))


def test_doctor_sees_the_gpus():
    with Command(PROGRAM, "doctor", "--json", "--devices", 1, within=on_fake_gpus(4)) as doctor:
        facts = json.loads(doctor.finish())["hosts"][0]["facts"]
    assert re.fullmatch(r"4 x Fake H100 80GB HBM3, CUDA driver 1\d\.\d", facts["GPUs"])
    assert re.fullmatch(r"2\.\d+\.\d+", facts["NCCL"])
