"""The real command and NCCL module, on doubles of the GPU and of NVIDIA's libraries."""

import json
import os
import re
import shutil
import signal

import pytest
from runs import ENDLESS, PROGRAM, ROOT, Command, checkpoints_of, figures_of, steps_of, wait_until
from small import BUILT, Model, is_running, matches, mpirun, resumed, running


class Double:
    def __init__(self, folder):
        for name in ("bin", "lib", "wire"):
            (folder / name).mkdir(parents=True)
        self.program = shutil.copy(PROGRAM, folder / "bin")
        shutil.copy(ROOT / "build/lib/libshardwright.so", folder / "lib")
        (folder / "lib/libshardwright_nccl.so").symlink_to(
            ROOT / "build/lib/libshardwright_nccl.so"
        )
        (folder / "lib/libshardwright_cuda.so").symlink_to(BUILT / "libtest_gpu.so")
        self.env = {"LD_PRELOAD": BUILT / "libtest_nvidia.so", "DOUBLE_FOLDER": folder / "wire"}
        self.model = Model(folder, stages=2)

    def start(self, out, *flags, within=(), **env):
        words = [*self.model.train, "--device", "cuda", "--out", out, *ENDLESS, *flags]
        return Command(self.program, *words, within=within, env=self.env | env)

    def events(self, kind):
        """The job, the rank and the GPU of each, for the communicators of whole jobs."""
        rows = map(str.split, (self.env["DOUBLE_FOLDER"] / "log").read_text().splitlines())
        whole = [row for row in rows if row[0] == kind and "." not in row[1]]
        return [(job, int(rank), int(gpu)) for _, job, rank, gpu in whole]


@pytest.fixture
def double(tmp_path):
    if not (BUILT / "libtest_nvidia.so").exists():
        pytest.skip("this build has no NCCL module")
    return Double(tmp_path / "double")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_start_abort_and_restart(double, model, out, fault):
    flags = ["--devices", 4, "--save-every", 5, "--restarts", 1, "--hang-timeout", 4]
    with double.start(out, *flags, "--start-timeout", 60) as job:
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
    first, second = dict.fromkeys(job for job, _, _ in double.events("init"))
    assert sorted(double.events("init")) == sorted(
        (job, rank, rank) for job in (first, second) for rank in range(4)
    )
    assert sorted(double.events("abort")) == [(first, rank, rank) for rank in (0, 2, 3)]
    assert sorted(double.events("destroy")) == [(second, rank, rank) for rank in range(4)]
    matches(figures_of(out), model.alone(steps_of(out)))


def test_an_abort_that_hangs_holds_nothing_up(double, out):
    with double.start(out, "--devices", 2, "--hang-timeout", 2, DOUBLE_ABORT_HANGS=1) as job:
        pids = [worker["pid"] for worker in running(job, out)["workers"]]
        job.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not any(map(is_running, pids)), "the workers to leave", 15)
    assert len(double.events("abort")) == 2


def test_local_rank_three_with_one_gpu_visible(double, model, out):
    with double.start(
        out, "--steps", 3, "--parallel", "dp=4,zero=3", within=mpirun(4), CUDA_VISIBLE_DEVICES=3
    ) as job:
        job.finish()
    assert sorted(row[1:] for row in double.events("init")) == [(rank, 0) for rank in range(4)]
    matches(figures_of(out), model.alone(3))


def test_doctor_sees_the_gpus(double):
    # The double moves bytes through files, so only one worker is asked for.
    with Command(double.program, "doctor", "--json", "--devices", 1, env=double.env) as doctor:
        facts = json.loads(doctor.finish())["hosts"][0]["facts"]
    assert (facts["GPUs"], facts["NCCL"]) == ("4 x Double, CUDA driver 13.0", "2.0.1")
