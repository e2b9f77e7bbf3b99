"""The command that trains a workload without end, for each side of a comparison."""

import argparse
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import llm_c_step
from ours import HERE, OPTIMIZER_FLAGS, PROGRAMS, Trainer, planned_bytes
from real_workloads import REAL_WORKLOADS
from workloads import WORKLOADS

OURS = "Shardwright"
LLM_C = "llm.c"
ENDLESS = 10**6
# reduce-overhead only adds CUDA graphs to the default mode.
DEFAULT_MODES = {
    "cpu": ["eager", "default", "max-autotune"],
    "cuda": ["eager", "default", "reduce-overhead", "max-autotune"],
}


class PresetSides:
    """`shardwright train` on a preset, beside the same model written for PyTorch."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.options = options
        self.trainer = Trainer(WORKLOADS[name], options.device, folder)

    def peers(self) -> list[str]:
        has_llm_c = self.options.llm_c and WORKLOADS[self.name].preset == llm_c_step.PRESET
        modes = self.options.modes or DEFAULT_MODES[self.options.device]
        return [*modes, LLM_C] if has_llm_c else modes

    def command(self, side: str, metrics: Path) -> list[str]:
        devices = self.options.devices
        if side == OURS:
            return self.trainer.command(metrics.parent, ENDLESS, "--devices", str(devices))
        command = [sys.executable]
        length = ["--steps", str(ENDLESS), "--metrics", str(metrics)]
        if side == LLM_C:
            return [*command, llm_c_step.__file__, self.name, str(self.options.llm_c), *length]
        if devices > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command += ["--nproc-per-node", str(devices)]
        command += [str(HERE / "torch_step.py"), self.name, "--device", self.options.device]
        return [*command, "--mode", side, *length]

    def planned_bytes(self) -> int:
        return self.trainer.planned_bytes(self.options.devices)


class RealSides:
    """Our graph of a real workload, beside the `transformers` model, on the same samples."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.workload = REAL_WORKLOADS[name]
        self.options = options
        self.folder = folder
        self.script = [sys.executable, str(HERE / "real_work.py"), name, "--device", options.device]

    @cached_property
    def flags(self) -> list[str]:
        """A bundle has no Python package to build a graph with, so it brings those for GPUs."""
        graph = HERE / "graphs" / f"{self.name}.graph"
        if not graph.exists():
            graph = self.folder / graph.name
            subprocess.check_call([*self.script, "--save", graph])
        data = self.workload.write_data(self.folder)
        return ["--model", str(graph), *data, "--device", self.options.device]

    def peers(self) -> list[str]:
        modes = list(DEFAULT_MODES[self.options.device])
        if self.workload.data == "images":
            modes.insert(1, "channels-last")
        # FlexAttention has no gradient on a CPU, and no dropout.
        if self.workload.is_packed and self.options.device == "cuda":
            modes.append("flex")
        return self.options.modes or modes

    def command(self, side: str, metrics: Path) -> list[str]:
        steps = ["--steps", str(ENDLESS)]
        if side != OURS:
            return [*self.script, "--mode", side, *steps, "--metrics", str(metrics)]
        command = [str(PROGRAMS / "shardwright"), "train", *self.flags, *OPTIMIZER_FLAGS]
        return [*command, *steps, "--out", str(metrics.parent)]

    def planned_bytes(self) -> int:
        return planned_bytes(1, *self.flags)
