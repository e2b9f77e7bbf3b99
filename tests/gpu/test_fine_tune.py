"""`prepare --chat`, `train --device cuda` and `export` on fake GPUs, against the CPU."""

import os
import signal

import numpy as np
import pytest
from chat import FineTune, expect_like
from fake_gpus import logged
from runs import ENDLESS, checkpoints_of, figures_of, shardwright, steps_of
from safetensors.numpy import load_file
from small import resumed, running


@pytest.fixture
def job(tmp_path):
    return FineTune(tmp_path)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("dp=2", marks=pytest.mark.long),
        pytest.param("tp=2", marks=pytest.mark.long),
        "pp=2,num_micro_batches=2",
        "dp=2,zero=3",
    ],
)
def test_a_layout_trains_as_the_cpu_does(job, out, layout):
    job.run(out, "--parallel", layout, "--steps", 4)
    reference = job.on_cpu(4)
    expect_like(out, reference)
    # The updates matter to the comparison: they move the loss by far more than it allows.
    assert figures_of(reference)[-1][1] < 0.9 * figures_of(reference)[0][1]
    # The second step records the CUDA graphs, and it and the two after it replay them.
    made, launched = (len(logged(job.log, "graph", event)) for event in ("instantiate", "launch"))
    assert launched >= 3 * made > 0
    assert len(logged(job.log, "nccl", "init")) == 2


def test_a_saved_run_resumes_in_another_layout_and_exports(job, out, tmp_path):
    job.run(out, "--parallel", "dp=2,zero=3", "--steps", 2)
    job.run(out, "--parallel", "tp=2", "--steps", 4, "--resume")
    reference = job.on_cpu(4)
    expect_like(out, reference)

    def change_in(run):
        folder = tmp_path / f"{run.name}-export"
        shardwright("export", run, folder)
        before, after = (load_file(each / "model.safetensors") for each in (job.model, folder))
        assert before.keys() == after.keys()
        return np.concatenate([(after[name] - before[name]).ravel() for name in before])

    # Adam's first steps follow a gradient's sign, which rounding flips where it is near zero.
    ours, expected = change_in(out), change_in(reference)
    assert np.linalg.norm(ours - expected) < 0.1 * np.linalg.norm(expected)


def test_a_killed_worker_is_replaced_and_changes_nothing(job, out):
    flags = ["--parallel", "dp=2", *ENDLESS, "--save-every", 2, "--restarts", 1]
    with job.start(out, *flags) as command:
        command.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        os.kill(running(command, out)["workers"][1]["pid"], signal.SIGKILL)
        resumed(command)
        running(command, out, 2)
        command.process.terminate()
        command.finish(75)
    undisturbed = out.with_name("undisturbed")
    job.run(undisturbed, "--parallel", "dp=2", "--steps", steps_of(out))
    assert figures_of(out) == figures_of(undisturbed)
