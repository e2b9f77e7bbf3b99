"""Times Shardwright's training step beside PyTorch's, on one device, in turns.

    python bench/run.py                                  # the two mini models on the CPU
    python bench/run.py gpt2-124m --device cuda          # also compares bf16's losses with fp32's

docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from watch import Watched, watch

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = 6  # The first, and five more.
TOKEN_COUNT = 1 << 22


@dataclass(frozen=True)
class Workload:
    vocabulary: int
    flags: Sequence[str]
    curve_flags: Sequence[str] = ()  # So that float32 fits in the memory that bfloat16 needs.


WORKLOADS = {
    "gpt2-mini": Workload(256, ["--model", "gpt2-mini"]),
    "llama-mini": Workload(256, ["--model", "llama-mini"]),
    "gpt2-124m": Workload(50304, ["--model", "gpt2-124m"]),
    "gpt2-124m-b4": Workload(50304, ["--model", "gpt2-124m", "--global-batch", "4"]),
    "llama-1b": Workload(128256, ["--model", "llama-1b"], ["--global-batch", "2"]),
}


@dataclass(frozen=True)
class Result:
    step_ms: float
    watched: Watched


def has_text(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


class Bench:
    """One workload, with its data and an empty kernel cache in `folder`."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.options = options
        self.folder = folder
        self.gpu: bool = options.device == "cuda"
        self.environment = {**os.environ, "SHARDWRIGHT_CACHE": str(folder / "cache")}

    def write_tokens(self, learnable: bool) -> Path:
        """Uniform tokens, or a walk over the vocabulary whose steps are mostly short."""
        random = np.random.default_rng(0)
        vocabulary = WORKLOADS[self.name].vocabulary
        if learnable:
            tokens = random.geometric(0.2, TOKEN_COUNT).cumsum() % min(vocabulary, 1024)
        else:
            tokens = random.integers(vocabulary, size=TOKEN_COUNT)
        path = self.folder / "tokens.npy"
        np.save(path, tokens.astype(np.int32))
        return path

    def train(self, data: Path, steps: int, *flags: str) -> tuple[list[dict[str, float]], Watched]:
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            metrics = Path(out, "metrics.jsonl")
            command = [str(self.options.command), "train", *WORKLOADS[self.name].flags, *flags]
            command += ["--device", self.options.device, "--devices", "1", "--lr", "3e-4"]
            command += ["--data", str(data), "--steps", str(steps), "--out", out]
            log = self.folder / "ours.log"
            watched = watch(command, self.environment, log, lambda: has_text(metrics), self.gpu)
            return [json.loads(line) for line in metrics.read_text().splitlines()], watched

    def ours(self) -> Result:
        data = self.write_tokens(learnable=False)
        metrics, watched = self.train(data, WARM_UP_STEPS + self.options.steps)
        return Result(statistics.median(m["step_ms"] for m in metrics[WARM_UP_STEPS:]), watched)

    def peer(self) -> Result:
        log = self.folder / "peer.log"
        command = [sys.executable, str(HERE / "torch_step.py"), self.name]
        command += ["--device", self.options.device, "--mode", self.options.mode]
        command += ["--steps", str(self.options.steps)]
        watched = watch(command, self.environment, log, lambda: has_text(log), self.gpu)
        return Result(json.loads(log.read_text().splitlines()[-1])["step_ms"], watched)

    def compare_speed(self) -> None:
        rounds = [(self.ours(), self.peer()) for _ in range(self.options.rounds)]
        columns = [summary(side, self.gpu) for side in zip(*rounds, strict=True)]
        print(f"\n{self.name + ' on ' + self.options.device:32}", end="")
        print(f"{'Shardwright':>12}{'PyTorch ' + self.options.mode:>24}{'ratio':>8}")
        for label, ours in columns[0].items():
            peer = columns[1][label]
            print(f"{label:32}{ours:12.1f}{peer:24.1f}{ours / peer:8.2f}")
        ratios = (f"{ours.step_ms / peer.step_ms:.2f}" for ours, peer in rounds)
        print("step ratio in each round:", ", ".join(ratios), flush=True)

    def compare_precisions(self) -> None:
        data = self.write_tokens(learnable=True)
        steps = self.options.curve_steps
        flags = [
            *WORKLOADS[self.name].curve_flags,
            "--warmup-steps",
            str(steps // 5),
            "--precision",
        ]
        narrow, wide = (
            [m["loss"] for m in self.train(data, steps, *flags, precision)[0]]
            for precision in ("bf16-mixed", "fp32")
        )
        print(f"\n{'loss at step':12}{'bf16-mixed':>12}{'fp32':>12}")
        for step in sorted({1, *range(steps, 0, -max(1, steps // 10))}):
            print(f"{step:12}{narrow[step - 1]:12.4f}{wide[step - 1]:12.4f}")
        gap = max(abs(a - b) / b for a, b in zip(narrow, wide, strict=True))
        print(f"largest relative difference: {gap:.2%}", flush=True)


def summary(results: Sequence[Result], gpu: bool) -> dict[str, float]:
    first_steps = [result.watched.first_step_s for result in results]
    rows = {
        "step, ms": statistics.median(result.step_ms for result in results),
        "first step, empty cache, s": first_steps[0],
    }
    if len(results) > 1:
        rows["first step, later runs, s"] = statistics.median(first_steps[1:])
    rows["peak host memory, MiB"] = max(result.watched.host_bytes for result in results) / 2**20
    if gpu:
        rows["peak GPU memory, MiB"] = max(result.watched.gpu_bytes for result in results) / 2**20
    return rows


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mode", default="eager", help="eager, or a mode of torch.compile")
    parser.add_argument("--steps", type=int, default=30, help="timed steps in a round [30]")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side [3]")
    parser.add_argument(
        "--curve-steps", type=int, help="of the bf16 and fp32 runs, or 0 [100 on cuda, else 0]"
    )
    in_bundle = HERE.parent / "bin/shardwright"
    built = in_bundle if in_bundle.exists() else HERE.parent / "build/bin/shardwright"
    parser.add_argument("--command", type=Path, default=built, help="the shardwright program")
    options = parser.parse_args()

    cuda = options.device == "cuda"
    options.workloads = options.workloads or (
        ["gpt2-124m"] if cuda else ["gpt2-mini", "llama-mini"]
    )
    if options.curve_steps is None:
        options.curve_steps = 100 if cuda else 0
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name}; there are {', '.join(WORKLOADS)}")
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if not options.command.is_file():
        parser.error(f"{options.command} is missing; run make")
    return options


def main() -> None:
    options = parse_options()
    for name in options.workloads:
        with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
            bench = Bench(name, options, Path(folder))
            bench.compare_speed()
            if options.curve_steps > 0:
                bench.compare_precisions()


if __name__ == "__main__":
    main()
