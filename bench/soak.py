"""Puts one job on three hosts through many faults, and compares it with one undisturbed device.

It needs root, for the hosts' namespaces. A killed coordinator is started again with --resume, as a
scheduler would. Every other fault is the job's own to survive.

The job saves by the clock, as by default, but every half second in place of every ten minutes. Its
model is a linear regression in float64. Layouts round differently, and a convex loss does not
amplify that, however many steps the soak takes.
"""

import argparse
import collections
import contextlib
import dataclasses
import os
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hosts import HEAD, Hosts
from runs import (
    ENDLESS,
    PROGRAM,
    Command,
    checkpoints_of,
    figures_of,
    shardwright,
    status_of,
    wait_until,
)
from safetensors.numpy import load_file

import shardwright as sw

RANK_FAULTS = ("kill", "freeze", "cut link", "lost host")
KINDS = (*RANK_FAULTS, "kill coordinator", "full disk", "bad batch")
SAVE_MINUTES = 0.5 / 60
BATCH, FEATURES, TARGETS, SAMPLES = 12, 256, 512, 600
TOLERANCE = 1e-9


def write_job(folder: Path, seed: int) -> list[object]:
    """The words that train it. One sample is not finite, so each epoch has one bad batch."""
    g = sw.Graph(seed=seed)
    x = sw.ops.dropout(g.input("x", (BATCH, FEATURES), "float64"), 0.1)
    w = g.parameter("w", (FEATURES, TARGETS), sw.init.normal(0.02), dtype="float64")
    loss = ((x @ w - g.input("y", (BATCH, TARGETS), "float64")) ** 2).mean()
    g.save(folder / "model.sw", [loss])
    numbers = np.random.default_rng(seed)
    features = numbers.normal(size=(SAMPLES, FEATURES))
    features[numbers.integers(SAMPLES)] = 1e200  # Its square overflows.
    np.save(folder / "x.npy", features)
    np.save(folder / "y.npy", numbers.normal(size=(SAMPLES, TARGETS)))
    words: list[object] = ["train", "--model", folder / "model.sw", "--device", "cpu"]
    words += ["--precision", "fp64", "--parallel", "recompute=none", "--lr", 1e-4]
    return [*words, "--skip-bad-steps", 2, "--data", f"x={folder}/x.npy", f"y={folder}/y.npy"]


def weights_of(out: Path) -> np.ndarray:
    """Those of the last checkpoint, put together from the ranks' boxes."""
    weights = np.full((FEATURES, TARGETS), np.nan)
    for file in max(out.glob("checkpoints/step-*")).glob("*.safetensors"):
        for key, piece in load_file(file).items():
            if box := re.fullmatch(r"w\[(\d+):(\d+),(\d+):(\d+)\]", key):
                top, bottom, left, right = map(int, box.groups())
                weights[top:bottom, left:right] = piece
    return weights


def are_close(ours: np.ndarray, expected: np.ndarray, scale: np.ndarray | float) -> bool:
    return ours.shape == expected.shape and bool(np.all(abs(ours - expected) <= TOLERANCE * scale))


@dataclasses.dataclass
class Result:
    faults: collections.Counter[str]
    during_saves: int
    steps: int
    skipped_steps: int
    same_figures: bool
    same_checkpoint: bool
    lost_checkpoints: int
    misnamed: int
    wrong_sizes: int
    leftovers: list[str]

    @property
    def passed(self) -> bool:
        harm = self.lost_checkpoints or self.misnamed or self.wrong_sizes or self.leftovers
        return self.same_figures and self.same_checkpoint and not harm


class Soak:
    def __init__(self, hosts: Hosts, train: list[object], seed: int) -> None:
        self.hosts = hosts
        self.head = hosts.on(HEAD)
        self.dice = random.Random(seed)
        self.out = hosts.shared / "run"
        self.seen = hosts.seen(self.out)
        self.train = train
        self.lost = self.misnamed = self.wrong_sizes = self.during_saves = 0

    def start(self, *more: object) -> Command:
        flags = ["--out", self.out, "--resume", "--restarts", 1000, "--hang-timeout", 3]
        flags += ["--hostfile", self.hosts.hostfile, "--start-timeout", 60, "--min-devices", 2]
        flags += ["--save-minutes", SAVE_MINUTES]
        return Command(PROGRAM, *self.train, *flags, *more, within=self.head)

    def saved(self) -> int:
        return max(checkpoints_of(self.seen), default=0)

    def is_saving(self) -> bool:
        try:
            return any(self.seen.glob("checkpoints/.draft-*/*"))
        except FileNotFoundError:  # The draft was committed meanwhile.
            return False

    def strike(self, job: Command, kind: str, *, during_save: bool) -> Command:
        """Returns the job, once it has saved a checkpoint that it did not have before."""
        worker = self.dice.choice(status_of(self.out, self.head)["workers"])
        time.sleep(self.dice.random() * 0.3)
        if during_save:
            job.wait_for(self.is_saving, "a save")
            self.during_saves += 1
        printed, saved = len(job.output), self.saved()

        if kind in ("kill", "freeze"):
            os.kill(worker["pid"], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        elif kind == "cut link":
            self.hosts.set_link(worker["host"], up=False)
            job.wait_for(lambda: "warning: rank" in job.output[printed:], "the verdict")
            time.sleep(self.dice.random() * 4)
            self.hosts.set_link(worker["host"], up=True)
            self.wait_until_reachable(worker["host"])
        elif kind == "lost host":
            self.hosts.set_link(worker["host"], up=False)
        elif kind == "bad batch":
            job.wait_for(lambda: "passed over" in job.output[printed:], "a bad batch")
        elif kind == "kill coordinator":
            job.__exit__()
            job, printed = self.start(*ENDLESS), 0
        else:
            self.fill_disk(job, printed)

        if kind not in ("full disk", "bad batch"):
            pattern = re.compile(r"Resuming after step (\d+)")
            resumed = job.wait_for(lambda: pattern.search(job.output, printed), "its resuming")
            self.lost += int(resumed[1]) < saved
        if kind in RANK_FAULTS:
            self.misnamed += f"warning: rank {worker['rank']} (pid " not in job.output[printed:]
        self.lost += self.saved() < saved
        saved = self.saved()
        job.wait_for(lambda: self.saved() > saved, "a new checkpoint")

        # A lost host comes back now, and the next restart must take it again.
        used = {each["host"] for each in status_of(self.out, self.head)["workers"]}
        if kind == "lost host":
            self.wrong_sizes += used != set(self.hosts.nodes) - {worker["host"]}
            self.hosts.set_link(worker["host"], up=True)
            self.wait_until_reachable(worker["host"])
        elif kind in ("kill", "freeze", "kill coordinator"):
            self.wrong_sizes += used != set(self.hosts.nodes)
        return job

    def wait_until_reachable(self, host: str) -> None:
        wait_until(lambda: self.hosts.answers(host), f"{host} to answer")

    def fill_disk(self, job: Command, printed: int) -> None:
        filler = self.hosts.seen(self.hosts.shared / "filler")
        with filler.open("wb", buffering=0) as file:

            def save_fails() -> bool:
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
                return "was not saved" in job.output[printed:]

            job.wait_for(save_fails, "a failed save")
        filler.unlink()

    def run(self, count: int) -> Result:
        kinds = [KINDS[number % len(KINDS)] for number in range(count)]
        self.dice.shuffle(kinds)
        job = self.start(*ENDLESS)
        try:
            job.wait_for(self.saved, "the first checkpoint")
            for number, kind in enumerate(kinds, 1):
                job = self.strike(job, kind, during_save=self.dice.random() < 0.4 or number == 1)
                print(f"{number:3} {kind:17} survived, at step {self.saved()}", flush=True)
            shardwright("stop", self.out, within=self.head)
            job.finish(75)
        finally:
            job.__exit__()
        steps = self.saved() + 4
        with self.start("--steps", steps) as job:
            job.finish()
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not self.hosts.processes(), "the processes to end", 10)
        leftovers = list(self.hosts.processes().values())
        leftovers += [
            path.name for path in self.seen.glob("checkpoints/*") if path.name[:5] != "step-"
        ]

        calm = self.hosts.shared / "calm"
        with Command(
            PROGRAM, *self.train, "--steps", steps, "--out", calm, within=self.head
        ) as job:
            job.process.wait()
            job.finish()
        calm = self.hosts.seen(calm)
        figures, expected = np.array(figures_of(self.seen)), np.array(figures_of(calm))
        weights = weights_of(calm)
        return Result(
            collections.Counter(kinds),
            self.during_saves,
            steps,
            steps - len(figures),
            are_close(figures, expected, abs(expected)),
            are_close(weights_of(self.seen), weights, abs(weights).max()),
            self.lost,
            self.misnamed,
            self.wrong_sizes,
            leftovers,
        )


def soak(folder: Path, faults: int, seed: int) -> Result:
    with Hosts(folder, 3, shared_bytes=200 << 20) as hosts:
        return Soak(hosts, write_job(folder, seed), seed).run(faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = soak(Path(folder), args.faults, args.seed)
    print(result, "passed" if result.passed else "FAILED", sep="\n")
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
