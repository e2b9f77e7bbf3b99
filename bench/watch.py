"""Runs a command, and measures it from outside, in the same way for every contender."""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.05
GPU_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Watched:
    first_step_s: float
    host_bytes: int
    gpu_bytes: int


def tree_resident_bytes(root: int) -> int:
    """Of a process and all below it. Pages that two of them share count twice."""
    total = 0
    pending = [root]
    while pending:
        process = Path("/proc", str(pending.pop()))
        try:
            for children in process.glob("task/*/children"):
                pending += map(int, children.read_text().split())
            status = (process / "status").read_text().splitlines()
        except (FileNotFoundError, ProcessLookupError):  # It has just ended.
            continue
        total += sum(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS:"))
    return total


def gpu_used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split())) << 20


def watch(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    has_stepped: Callable[[], bool],
    gpu: bool,
) -> Watched:
    """Sends the command's output to `log`, and its errors to ours. Exits if it fails."""
    idle_gpu_bytes = gpu_used_bytes() if gpu else 0
    host_bytes = gpu_bytes = 0
    first_step_s = None
    began = next_gpu_poll = time.monotonic()
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output) as run:
        while run.poll() is None:
            now = time.monotonic()
            if first_step_s is None and has_stepped():
                first_step_s = now - began
            host_bytes = max(host_bytes, tree_resident_bytes(run.pid))
            if gpu and now >= next_gpu_poll:
                gpu_bytes = max(gpu_bytes, gpu_used_bytes() - idle_gpu_bytes)
                next_gpu_poll = now + GPU_POLL_SECONDS
            time.sleep(POLL_SECONDS)
    if run.returncode != 0:
        raise SystemExit(f"{' '.join(command)} ended with status {run.returncode}")
    return Watched(first_step_s or time.monotonic() - began, host_bytes, gpu_bytes)
