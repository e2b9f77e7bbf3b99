"""A training process, measured from outside, in the same way whoever's it is."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

POLL_SECONDS = 0.05
GPU_POLL_SECONDS = 1.0
# A pause spoils the time of the step that it falls in, and perhaps that of the next.
SPOILT_STEPS = 2


def family_of(root: int) -> list[int]:
    family = [root]
    for process in family:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            for children in Path("/proc", str(process)).glob("task/*/children"):
                family += map(int, children.read_text().split())
    return family


def resident_bytes(process: int) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        pages = int(Path("/proc", str(process), "statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")
    return 0


def gpu_used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split())) << 20


class Contender:
    """Its `metrics` file gains a line of JSON, with `step_ms`, as each step ends."""

    def __init__(self, process: subprocess.Popen[bytes], metrics: Path) -> None:
        self.process = process
        self.metrics = metrics
        self.began = time.monotonic()
        self.first_step_s = 0.0
        self.host_bytes = 0
        self.gpu_bytes = 0

    def lines(self) -> list[str]:
        if self.process.poll() is not None:
            raise SystemExit(f"{self.process.args!r} ended with status {self.process.returncode}")
        return self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []

    def signal(self, number: int) -> None:
        for process in family_of(self.process.pid):
            with suppress(ProcessLookupError):
                os.kill(process, number)

    def warm_up(self, steps: int, idle_gpu_bytes: int | None) -> None:
        """Notes the time to the first step and the peak memory, and then pauses."""
        next_gpu_poll = 0.0
        done = 0
        while done < steps:
            time.sleep(POLL_SECONDS)
            done, now = len(self.lines()), time.monotonic()
            if done > 0 and not self.first_step_s:
                self.first_step_s = now - self.began
            resident = sum(map(resident_bytes, family_of(self.process.pid)))
            self.host_bytes = max(self.host_bytes, resident)
            if idle_gpu_bytes is not None and (now >= next_gpu_poll or done >= steps):
                self.gpu_bytes = max(self.gpu_bytes, gpu_used_bytes() - idle_gpu_bytes)
                next_gpu_poll = now + GPU_POLL_SECONDS
        self.signal(signal.SIGSTOP)

    def take_turn(self, steps: int) -> list[float]:
        """Goes on for that many timed steps, and pauses again."""
        first = len(self.lines()) + SPOILT_STEPS
        self.signal(signal.SIGCONT)
        while len(lines := self.lines()) < first + steps:
            time.sleep(POLL_SECONDS)
        self.signal(signal.SIGSTOP)
        return [json.loads(line)["step_ms"] for line in lines[first : first + steps]]


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], metrics: Path
) -> Iterator[Contender]:
    with subprocess.Popen(
        command, env={**os.environ, **environment}, stdout=subprocess.DEVNULL
    ) as process:
        contender = Contender(process, metrics)
        try:
            yield contender
        finally:
            contender.signal(signal.SIGKILL)
