"""Times Shardwright's training step beside each of PyTorch's modes, in turns.

    python bench/run.py                        # the two mini models on the CPU
    python bench/run.py --devices 2            # two workers, against DDP
    python bench/run.py padded convnext        # real workloads, against `transformers`
    python bench/run.py --device cuda          # the three larger workloads
    python bench/run.py --device cuda --llm-c path/to/train_gpt2cu

docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import tempfile
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from contender import Contender, gpu_used_bytes, running
from ours import PROGRAMS
from real_work import MODES
from real_workloads import REAL_WORKLOADS
from sides import LLM_C, OURS, PresetSides, RealSides
from workloads import WORKLOADS

STEP = "step, ms"
WARM_UP_STEPS = 6  # The first, and five more.
DEFAULT_WORKLOADS = {
    "cpu": ["gpt2-mini", "llama-mini"],
    "cuda": ["gpt2-124m", "gpt2-124m-b4", "llama-1b"],
}

Table = dict[str, dict[str, float]]  # For each contender, its figures.


class Contest:
    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.options = options
        self.sides = (RealSides if name in REAL_WORKLOADS else PresetSides)(name, options, folder)
        self.idle_gpu_bytes = gpu_used_bytes() if options.device == "cuda" else None
        self.peers = self.sides.peers()
        sides = [options.only] if options.only else [OURS, *self.peers]
        self.table: Table = {side: {} for side in sides}
        self.turns: dict[str, list[list[float]]] = {side: [] for side in self.table}
        self.folder = folder

    def start(self, side: str) -> AbstractContextManager[Contender]:
        metrics = Path(tempfile.mkdtemp(dir=self.folder), "metrics.jsonl")
        environment = {
            "SHARDWRIGHT_CACHE": str(self.folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / side),
            "TMPDIR": str(self.folder),
        }
        if side != OURS and self.options.devices > 1:
            threads = max(1, len(os.sched_getaffinity(0)) // self.options.devices)
            environment |= {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
        return running(self.sides.command(side, metrics), environment, metrics)

    def start_cold(self, side: str) -> None:
        with self.start(side) as contender:
            contender.warm_up(1, None)
            self.table[side]["first step, empty cache, s"] = contender.first_step_s

    def take_turns(self, sides: list[str]) -> None:
        with ExitStack() as stack:
            contenders = {}
            for side in sides:
                contenders[side] = stack.enter_context(self.start(side))
                contenders[side].warm_up(WARM_UP_STEPS, self.idle_gpu_bytes)
            for _ in range(self.options.turns):
                for side, contender in contenders.items():
                    self.turns[side].append(contender.take_turn(self.options.steps))
        for side, contender in contenders.items():
            figures = self.table[side]
            figures["first step, warm cache, s"] = contender.first_step_s
            figures["peak host memory, MiB"] = contender.host_bytes / 2**20
            if self.idle_gpu_bytes is not None:
                figures["peak GPU memory, MiB"] = contender.gpu_bytes / 2**20
            figures[STEP] = statistics.median(ms for turn in self.turns[side] for ms in turn)

    def run(self) -> Table:
        sides = list(self.table)
        for side in sides:
            self.start_cold(side)
        # A GPU has no room for them all at once.
        for group in [sides] if self.idle_gpu_bytes is None else [[side] for side in sides]:
            self.take_turns(group)
        self.show()
        return self.table

    def run_alone(self, side: str) -> None:
        """Writes its figures after each start, since its caller may run out of time."""
        for measure in (partial(self.start_cold, side), partial(self.take_turns, [side])):
            measure()
            if side == OURS:
                planned = self.sides.planned_bytes()
                self.table[side]["the plan and reserve, MiB"] = planned / 2**20
            self.options.json.write_text(json.dumps(self.table[side], indent=2) + "\n")

    def show(self) -> None:
        table = self.table
        fastest = min(self.peers, key=lambda peer: table[peer][STEP])
        print(f"\n{self.name} on {self.options.devices} {self.options.device}".ljust(29), end="")
        print(*(f"{side:>16}" for side in table), f"  {fastest} / ours", sep="")
        for label, ours in table[OURS].items():
            figures = "".join(f"{column[label]:16.1f}" for column in table.values())
            print(f"{label:28}{figures}{table[fastest][label] / ours:10.2f}")
        if self.idle_gpu_bytes is not None:
            planned = self.sides.planned_bytes() / 2**20
            print(f"{'the plan and reserve, MiB':28}{planned:16.1f}")
        pairs = zip(self.turns[fastest], self.turns[OURS], strict=True)
        ratios = sorted(statistics.median(peer) / statistics.median(ours) for peer, ours in pairs)
        print("the step's ratio by turn:", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = [*WORKLOADS, *REAL_WORKLOADS]
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--devices", type=int, default=1, help="data-parallel workers [1]")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="PyTorch's [all that apply]")
    parser.add_argument("--llm-c", type=Path, help="llm.c's train_gpt2cu, as one more peer")
    parser.add_argument("--turns", type=int, default=15, help="of each side [15]")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a turn [3]")
    parser.add_argument("--json", type=Path, help="also write the figures here, for chart.py")
    parser.add_argument(
        "--only",
        choices=[OURS, LLM_C, *MODES],
        help="time one side of one workload, into --json",
    )
    options = parser.parse_args()
    if options.only and not (len(options.workloads) == 1 and options.json):
        parser.error("--only takes one workload, and --json")
    if options.only == LLM_C and not options.llm_c:
        parser.error("--only llm.c needs --llm-c")

    options.workloads = options.workloads or DEFAULT_WORKLOADS[options.device]
    for name in options.workloads:
        if name not in known:
            parser.error(f"there is no workload {name}; there are {', '.join(known)}")
        if name in REAL_WORKLOADS and options.devices > 1:
            parser.error(f"{name} runs on one device")
    if min(options.steps, options.turns, options.devices) < 1:
        parser.error("--steps, --turns and --devices must be at least 1")
    if options.llm_c and (options.devices > 1 or not os.access(options.llm_c, os.X_OK)):
        parser.error("--llm-c takes a program, and one device")
    if not (PROGRAMS / "shardwright").is_file():
        parser.error(f"{PROGRAMS / 'shardwright'} is missing; run make")
    return options


def main() -> None:
    options = parse_options()
    tables = {}
    for name in options.workloads:
        with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
            if options.only:
                Contest(name, options, Path(folder)).run_alone(options.only)
                return
            title = f"{name}, {options.devices} {options.device.upper()} worker"
            tables[title + "s" * (options.devices > 1)] = Contest(name, options, Path(folder)).run()
        if options.json:
            options.json.write_text(json.dumps(tables, indent=2) + "\n")


if __name__ == "__main__":
    main()
