"""What recovery, saving and monitoring cost on this host, each beside the same job undisturbed."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from clients import Client
from runs import (
    ENDLESS,
    PROGRAM,
    SMALL_GPT,
    Command,
    checkpoints_of,
    metrics_of,
    shardwright,
    status_of,
    steps_of,
)

FULL_SIZE = ["--global-batch", 8, "--seq", 256]


@contextlib.contextmanager
def training(out: Path, *flags: object) -> Iterator[Command]:
    words = ["train", *SMALL_GPT, "--devices", 2, *ENDLESS, "--out", out, *flags]
    with Command(PROGRAM, *words) as job:
        job.wait_for(lambda: steps_of(out) >= 3, "three steps")
        yield job


def processor_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock of all a process's threads.


def recovery(out: Path) -> None:
    noticed, going = [], []

    def kill(job: Command, number: int) -> None:
        pid = status_of(out)["workers"][number % 2]["pid"]
        killed = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        job.wait_for(lambda: job.output.count("Restart") > number, "the verdict")
        noticed.append(time.monotonic() - killed)
        job.wait_for(lambda: job.output.count("Resuming") > number, "the restart")
        steps = steps_of(out)
        job.wait_for(lambda: steps_of(out) > steps, "a step")
        going.append(time.monotonic() - killed)

    with training(out, *FULL_SIZE, "--save-every", 4, "--keep-last", 1, "--restarts", 99) as job:
        job.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        for number in range(10):
            kill(job, number)
    for what, times in (("is named", noticed), ("has been followed by a step", going)):
        median = statistics.median(times)
        print(f"A killed worker {what} after {median:.2f} s; the worst of 10, {max(times):.2f} s")


def saving(out: Path) -> None:
    with training(out, *FULL_SIZE, "--save-every", 6, "--keep-last", 1) as job:
        job.wait_for(lambda: steps_of(out) >= 126, "20 saves")
    # Each row is the steps from one save to the next.
    rows = np.array([line["step_ms"] for line in metrics_of(out)[6:126]]).reshape(-1, 6)
    calm = np.median(rows[:, 3:], axis=1)
    stall = (rows[:, :3].sum(axis=1) - 3 * calm) / calm
    print(
        f"A save adds {np.median(stall):.2f} steps of {np.median(calm):.0f} ms to the three after "
        f"it; the worst of 20, {stall.max():.2f}"
    )


def polling(out: Path) -> None:
    """A cost of 1% would be lost in the noise, so RPCs come 50 times a second and count a fifth."""

    def turn(poll: Callable[[], object], rate: int, pid: int) -> tuple[int, int, float, float]:
        """Gives the steps in 0.6 s of polls, and the coordinator's and this client's seconds."""
        first, began = steps_of(out), time.monotonic()
        server, client = processor_seconds(pid), time.process_time()
        for number in range(rate * 6 // 10):
            poll()
            time.sleep(max(began + (number + 1) / rate - time.monotonic(), 0))
        server, client = processor_seconds(pid) - server, time.process_time() - client
        return first + 1, steps_of(out), server, client

    with training(out, "--global-batch", 2, "--seq", 64) as job:
        worker = Client(out, status_of(out)["workers"][0]["address"])
        polls: dict[str, tuple[Callable[[], object], int]] = {
            "nothing": (lambda: None, 10),
            "the coordinator": (Client(out).method("GetStatus"), 50),
            "a worker": (worker.method("GetStatus"), 50),
            "with a new `status` process": (lambda: shardwright("status", out), 10),
        }
        turns: dict[str, list[tuple[int, int, float, float]]] = {name: [] for name in polls}
        dice = random.Random(0)
        for _ in range(80):
            for name in dice.sample(list(polls), len(polls)):
                turns[name].append(turn(*polls[name], job.process.pid))
    times = np.array([line["step_ms"] for line in metrics_of(out)])
    figures = {
        name: np.array([(times[first:last].mean(), *used) for first, last, *used in each])
        for name, each in turns.items()
    }
    calm = figures.pop("nothing")
    for name, polled in figures.items():
        extra = 100 * (polled - calm) * 10 / polls[name][1]
        steps = extra[:, 0] / calm[:, 0].mean()
        server, client = extra[:, 1:].mean(axis=0) / 0.6 / len(os.sched_getaffinity(0))
        print(
            f"Polling {name} ten times a second lengthens a step by {steps.mean():.1f}% ± "
            f"{steps.std(ddof=1) / np.sqrt(len(steps)):.1f}. Of the cores, the coordinator takes "
            f"{server:.2f}% more, and this client {client:.2f}%"
        )


def memory(out: Path) -> None:
    def sample(job: Command, step: int) -> None:
        job.wait_for(lambda: steps_of(out) >= step, f"step {step}")
        sizes = [worker["resident_bytes"] for worker in status_of(out)["workers"]]
        pages = int(Path(f"/proc/{job.process.pid}/statm").read_text().split()[1])
        shown = " and ".join(f"{size / 2**20:.1f}" for size in sizes)
        own = pages * os.sysconf("SC_PAGESIZE") / 2**20
        print(f"Step {step}: the workers hold {shown} MiB, and the coordinator {own:.1f}")

    with training(out, "--save-every", 100, "--keep-last", 1) as job:
        for step in range(250, 5251, 1000):
            sample(job, step)


def scale(out: Path) -> None:
    subprocess.run([PROGRAM.with_name("coordinator")], check=True)


def main() -> None:
    parts = {part.__name__: part for part in (recovery, saving, polling, memory, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder, "run"))


if __name__ == "__main__":
    main()
