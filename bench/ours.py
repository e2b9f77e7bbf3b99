"""Runs `shardwright train` on a workload, as a user would."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from workloads import Workload

HERE = Path(__file__).resolve().parent
# In a bundle, or in a checkout.
PROGRAMS = HERE.parent / "bin" if (HERE.parent / "bin").is_dir() else HERE.parent / "build/bin"
LEARNING_RATE = 3e-4
# The peers' optimizers decay every parameter too.
OPTIMIZER_FLAGS = ["--lr", str(LEARNING_RATE), "--decay-all"]


def planned_bytes(devices: int, *flags: str) -> int:
    """The workers' arenas and reserves."""
    command = [str(PROGRAMS / "shardwright"), "plan", *flags, "--devices", str(devices), "--json"]
    plan = json.loads(subprocess.check_output(command))
    return int(devices * (plan["peak_bytes"] + plan["reserve_bytes"]))


@dataclass(frozen=True)
class Run:
    out: Path
    output: str
    losses: list[float]


class Trainer:
    """Keeps random tokens, its runs and a kernel cache, at first empty, in `folder`."""

    def __init__(self, workload: Workload, device: str, folder: Path) -> None:
        self.workload = workload
        self.device = device
        self.folder = folder
        self.environment = {"SHARDWRIGHT_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
        self.data = folder / "tokens.npy"
        np.save(self.data, np.random.default_rng(0).integers(workload.vocab, size=1 << 22))

    def new_out(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def model_flags(self) -> list[str]:
        batch = str(self.workload.batch)
        return ["--model", self.workload.preset, "--global-batch", batch, "--device", self.device]

    def planned_bytes(self, devices: int) -> int:
        return planned_bytes(devices, *self.model_flags())

    def command(self, out: Path, steps: int, *flags: str) -> list[str]:
        command = [str(PROGRAMS / "shardwright"), "train", *self.model_flags(), *OPTIMIZER_FLAGS]
        command += ["--data", str(self.data)]
        return [*command, "--steps", str(steps), "--out", str(out), *flags]

    def train(self, steps: int, *flags: str) -> Run:
        out = self.new_out()
        command = self.command(out, steps, *flags)
        output = subprocess.check_output(command, env=os.environ | self.environment, text=True)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        return Run(out, output, [json.loads(line)["loss"] for line in lines])
