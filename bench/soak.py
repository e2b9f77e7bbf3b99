"""Puts one job on three hosts through many faults, and compares it with an undisturbed one.

It needs root, for the hosts' namespaces. A killed coordinator is started again with --resume, as a
scheduler would. Every other fault is the job's own to survive.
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

from hosts import HEAD, Hosts
from runs import (
    ENDLESS,
    PROGRAM,
    SMALL_GPT,
    Command,
    checkpoints_of,
    figures_of,
    last_checkpoint_bytes,
    shardwright,
    status_of,
    steps_of,
    wait_until,
)

KINDS = ("kill", "freeze", "cut link", "kill coordinator", "full disk")
SAVE_EVERY = 4


@dataclasses.dataclass
class Result:
    faults: collections.Counter[str]
    during_saves: int
    steps: int
    same_figures: bool
    same_checkpoint: bool
    lost_checkpoints: int
    misnamed: int
    leftovers: list[str]

    @property
    def passed(self) -> bool:
        harm = self.lost_checkpoints or self.misnamed or self.leftovers
        return self.same_figures and self.same_checkpoint and not harm


class Soak:
    def __init__(self, hosts: Hosts, seed: int) -> None:
        self.hosts = hosts
        self.head = hosts.on(HEAD)
        self.dice = random.Random(seed)
        self.out = hosts.shared / "run"
        self.seen = hosts.seen(self.out)
        self.train = ["train", *SMALL_GPT, "--hostfile", hosts.hostfile, "--start-timeout", 60]
        self.lost = self.misnamed = self.during_saves = 0

    def start(self, *more: object) -> Command:
        flags = ["--out", self.out, "--resume", "--restarts", 1000, "--hang-timeout", 3]
        flags += ["--save-every", SAVE_EVERY, "--keep-last", 1]
        return Command(PROGRAM, *self.train, *flags, *more, within=self.head)

    def saved(self) -> int:
        return max(checkpoints_of(self.seen), default=0)

    def strike(self, job: Command, kind: str, *, during_save: bool) -> Command:
        """Returns the job, once it has saved a checkpoint that it did not have before."""
        worker = self.dice.choice(status_of(self.out, self.head)["workers"])
        time.sleep(self.dice.random() * 0.3)
        if during_save:
            job.wait_for(lambda: list(self.seen.glob("checkpoints/.draft-*/*")), "a save")
            self.during_saves += 1
        printed, saved = len(job.output), self.saved()

        if kind in ("kill", "freeze"):
            os.kill(worker["pid"], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        elif kind == "cut link":
            self.hosts.set_link(worker["host"], up=False)
            job.wait_for(lambda: "Restart" in job.output[printed:], "the restart")
            time.sleep(self.dice.random() * 4)
            self.hosts.set_link(worker["host"], up=True)
        elif kind == "kill coordinator":
            job.__exit__()
            job, printed = self.start(*ENDLESS), 0
        else:
            self.fill_disk(job, printed)

        if kind != "full disk":
            pattern = re.compile(r"Resuming after step (\d+)")
            resumed = job.wait_for(lambda: pattern.search(job.output, printed), "its resuming")
            self.lost += int(resumed[1]) < saved
        if kind in KINDS[:3]:
            self.misnamed += f"warning: rank {worker['rank']} (pid " not in job.output[printed:]
        self.lost += self.saved() < saved
        saved = self.saved()
        job.wait_for(lambda: self.saved() > saved, "a new checkpoint")
        return job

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
                print(f"{number:3} {kind:17} survived, at step {steps_of(self.seen)}", flush=True)
            shardwright("stop", self.out, within=self.head)
            job.finish(75)
        finally:
            job.__exit__()
        steps = self.saved() + SAVE_EVERY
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
        return Result(
            collections.Counter(kinds),
            self.during_saves,
            steps,
            figures_of(self.seen) == figures_of(calm),
            last_checkpoint_bytes(self.seen) == last_checkpoint_bytes(calm),
            self.lost,
            self.misnamed,
            leftovers,
        )


def soak(folder: Path, faults: int, seed: int) -> Result:
    with Hosts(folder, 3, shared_bytes=200 << 20) as hosts:
        return Soak(hosts, seed).run(faults)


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
