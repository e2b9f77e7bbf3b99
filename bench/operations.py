"""What recovery, saving and monitoring cost on this host, each beside the same job undisturbed."""

import argparse
import contextlib
import os
import signal
import statistics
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

import shardwright as sw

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
    def turn(poll: Callable[[], object], pids: list[int]) -> tuple[float, float]:
        """The mean step over two seconds, and the share of the cores that `pids` took."""
        first, used, began = steps_of(out), sum(map(processor_seconds, pids)), time.monotonic()
        for number in range(20):
            poll()
            time.sleep(max(began + (number + 1) / 10 - time.monotonic(), 0))
        share = (sum(map(processor_seconds, pids)) - used) / (time.monotonic() - began)
        steps = [line["step_ms"] for line in metrics_of(out)[first + 1 :]]
        return statistics.mean(steps), share / len(os.sched_getaffinity(0))

    with training(out, *FULL_SIZE) as job:
        coordinator = Client(out)
        worker = Client(out, status_of(out)["workers"][0]["address"])
        polls: dict[str, Callable[[], object]] = {
            "nothing": lambda: None,
            "the coordinator": lambda: coordinator.call("GetStatus"),
            "a worker": lambda: worker.call("GetStatus"),
            "with a new `status` process": lambda: shardwright("status", out),
        }
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in polls}
        for number in range(20):
            for name in list(polls)[:: (-1) ** number]:
                turns[name].append(turn(polls[name], [job.process.pid]))
    calm = np.array(turns.pop("nothing"))
    for name, figures in turns.items():
        extra = 100 * (np.array(figures)[:, 0] / calm[:, 0] - 1)
        cores = 100 * np.mean(np.array(figures)[:, 1] - calm[:, 1])
        error = extra.std(ddof=1) / np.sqrt(len(extra))
        print(
            f"Polling {name} ten times a second lengthens a step by {extra.mean():.1f}% "
            f"± {error:.1f}, and the coordinator takes {cores:.2f}% more of the cores"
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
    """Real workers on a tiny graph. This process is their coordinator."""
    print("workers  start ms  idle ms/s  step ms  status ms   (the coordinator's processor time)")
    for count in (32, 64, 128, 256):
        g = sw.Graph()
        loss = (g.input("x", (count, 4)) * g.parameter("w", np.ones(4, "float32"))).sum()
        plan = sw.plan(loss, sw.optim.SGD(), devices=count)
        feeds = {"x": np.ones((count, 4), "float32")}
        marks = [time.process_time()]
        with sw.launch(plan, "cpu", out=out / str(count), start_timeout=600) as job:
            marks.append(time.process_time())
            time.sleep(5)
            marks.append(time.process_time())
            for _ in range(5):
                job.step(feeds)
            marks.append(time.process_time())
            for _ in range(5):
                assert len(status_of(out / str(count))["workers"]) == count
            marks.append(time.process_time())
        start, idle, step, status = np.diff(marks) * 1000 / [1, 5, 5, 5]
        print(f"{count:7} {start:9.0f} {idle:10.1f} {step:8.1f} {status:10.1f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (recovery, saving, polling, memory, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder, "run"))


if __name__ == "__main__":
    main()
