"""A model so small that a job starts at once, and what the tests ask of any job."""

import os
import re
import time
from pathlib import Path

import numpy as np
from runs import ENDLESS, PROGRAM, ROOT, Command, figures_of, shardwright, status_of, steps_of

import shardwright as sw
from shardwright import ops

BUILT = ROOT / "build/tests/cluster"
# Slurm, MUNGE and Prometheus, which `make test` unpacks.
UNPACKED = ROOT / "build/unpacked/usr"


def loss_of(width=16, name="up", stages=1):
    g = sw.Graph(seed=1)
    x = g.input("x", (12, 8), "float64")
    w1 = g.parameter("w1", (8, width), sw.init.normal(0.5), dtype="float64")
    w2 = g.parameter("w2", (width, 4), sw.init.normal(0.5), dtype="float64")
    hidden = ops.dropout(
        ops.gelu(ops.MatMul().set_prim_instance_name(name).set_stage(0)(x, w1)), 0.2
    )
    y = ops.MatMul().set_stage(stages - 1)(hidden, w2)
    return ((y - g.input("y", (12, 4), "float64")) ** 2).mean()


class Model:
    """Its data has 30 samples, so the second epoch begins within step 3 and ends with step 5."""

    def __init__(self, folder, **options):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        loss = loss_of(**options)
        loss.graph.save(folder / "model.sw", [loss])
        random = np.random.default_rng(0)
        self.files = {"x": folder / "x.npy", "y": folder / "y.npy"}
        np.save(self.files["x"], random.normal(size=(30, 8)))
        np.save(self.files["y"], random.normal(size=(30, 4)))
        self.train = ["train", "--model", folder / "model.sw", "--device", "cpu"]
        # Any list is batch-parallel. The search would spare so small a model all communication.
        self.train += ["--parallel", "recompute=none", "--precision", "fp64", "--data"]
        self.train += [f"{name}={file}" for name, file in self.files.items()]

    def run(self, out, *flags, **options):
        return shardwright(*self.train, "--out", out, *flags, **options)

    def start(self, out, *flags, **options):
        return Command(PROGRAM, *self.train, "--out", out, *ENDLESS, *flags, **options)

    def alone(self, steps, *flags):
        """The figures of an undisturbed run, by default on one device."""
        out = self.folder / f"alone-{time.monotonic_ns()}"
        self.run(out, "--steps", steps, *flags)
        return figures_of(out)


def matches(figures, expected):
    assert len(figures) == len(expected) > 0
    np.testing.assert_allclose(figures, expected, rtol=1e-9)


def running(job, out, steps=1):
    """The status, once the job has done that many steps more."""
    before = steps_of(out)
    job.wait_for(lambda: steps_of(out) >= before + steps, "a step")
    return status_of(out)


def resumed(job, times=1):
    """The step from which the job has resumed."""
    found = lambda: re.findall(r"Resuming after step (\d+)", job.output)[times - 1 :]  # noqa: E731
    return int(job.wait_for(found, "its resuming")[0])


def fault(folder, at, action, **more):
    settings = {f"FAULT_{name.upper()}": value for name, value in more.items()}
    return settings | {
        "LD_PRELOAD": BUILT / "libtest_faults.so",
        "FAULT_AT": at,
        "FAULT_ACTION": action,
        "FAULT_COUNTER": folder / f"counter-{time.monotonic_ns()}",
    }


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def script(path, text):
    path.write_text("#!/bin/sh\n" + text)
    path.chmod(0o755)
    return path


def as_task(number, count, launch="a"):
    """The variables of a pod of an indexed Job."""
    return {
        "JOB_COMPLETION_INDEX": number,
        "SHARDWRIGHT_TASKS": count,
        "SHARDWRIGHT_LAUNCH": launch,
    }


def mpirun(count):
    flags = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    return [
        "mpirun",
        *(["--allow-run-as-root"] if os.getuid() == 0 else []),
        *flags,
        "-n",
        str(count),
    ]
