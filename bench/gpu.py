"""Runs the checks and benchmarks that need a GPU, each part within a time limit.

    bench/gpu.sh FOLDER                       # every part, the most telling first
    bench/gpu.sh FOLDER first kernels --seconds 570
    bench/gpu.sh FOLDER 'kernels:Step.*'      # only the cases that match
    python bench/gpu_results.py FOLDER/GPU.json    # keeps the results in bench/results/

FOLDER gets GPU.json, which later calls add to, GPU-properties.json and gpu.log. Both kinds of
output are written as each case ends. $LLM_C, if set, names llm.c's train_gpt2cu as one more peer.
The status is 1 if a case did not pass, and 2 if there is no GPU.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from gpu_cases import PROGRAMS, Bench, CaseError, run_process
from gpu_parts import GROUPS, PARTS, Part
from gpu_results import Results

ASK_TORCH = """
import numpy, torch
print(f"{torch.__version__} at {torch.__path__[0]}, which sees {torch.cuda.device_count()} GPU(s)")
"""


def output_of(*command: object) -> str:
    status, output = run_process(command, {}, 60)
    lines = output.strip().splitlines() or [""]
    return lines[-1] if status == 0 else f"none: {lines[-1] if status else 'no answer'}"


def examine_host() -> dict[str, str]:
    """What a worker finds and loads. Exits if it finds no GPU, where all tests would be skipped."""
    command = [PROGRAMS / "shardwright", "doctor", "--device", "cuda", "--devices", 1, "--json"]
    _, output = run_process(command, {}, 90)
    try:
        findings, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
        facts: dict[str, str] = findings["hosts"][0]["facts"]
    except (ValueError, IndexError):
        print(f"No GPU can be used here.\n{output}", file=sys.stderr)
        raise SystemExit(2) from None
    facts["Python"] = f"{platform.python_version()} at {sys.executable}"
    sanitizer = shutil.which("compute-sanitizer")
    facts["compute-sanitizer"] = (
        f"{output_of(sanitizer, '--version')} at {sanitizer}" if sanitizer else "none on PATH"
    )
    facts["nvidia-smi"] = shutil.which("nvidia-smi") or "none on PATH"
    return facts


def describe_torch(is_needed: bool) -> str:
    """Importing it takes seconds, so that waits for a call that needs it."""
    if is_needed:
        return output_of(sys.executable, "-c", ASK_TORCH)
    code = "import importlib.metadata as m; print(m.version('torch') + ', not imported')"
    return output_of(sys.executable, "-c", code)


def run_part(bench: Bench, name: str, part: Part, pattern: str, deadline: float) -> None:
    bench.begin(name, pattern, min(deadline, time.monotonic() + part.seconds))
    if bench.results.is_fake and part.only_measures:
        bench.record("all", {"status": "skipped", "why": "a stand-in has no speed to measure"})
        return
    try:
        part.run(bench)
    except CaseError as error:
        bench.record("setting up", {"status": error.status, "why": str(error)})
    if not bench.cases_run:
        bench.record("setting up", {"status": "failed", "why": f"no case matches {pattern}"})


def parse_options() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    """Also each part that is asked for, with its pattern of cases."""
    listing = [f"  {name:20}{part.seconds:4} s  {part.about}" for name, part in PARTS.items()]
    listing += [f"  {name:28}{' '.join(members)}" for name, members in GROUPS.items()]
    parser = argparse.ArgumentParser(
        "bench/gpu.sh",
        description=__doc__,
        epilog="\n".join(["parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART[:CASES]")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a limit for them all")
    options = parser.parse_intermixed_args()
    if not options.seconds > 0:
        parser.error("--seconds takes more than 0")
    wanted = []
    for word in options.parts or PARTS:
        name, _, pattern = word.partition(":")
        if name not in PARTS | GROUPS:
            parser.error(f"there is no part {name}; there are {', '.join(PARTS | GROUPS)}")
        wanted += [(member, pattern or "*") for member in GROUPS.get(name, [name])]
    return options, wanted


def main() -> int:
    options, wanted = parse_options()
    deadline = time.monotonic() + options.seconds
    # It then ends as on Ctrl-C, which leaves no process behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Where NVIDIA's libraries are only pip packages, they are this Python's.
    os.environ.setdefault("SHARDWRIGHT_PYTHON", sys.executable)

    facts: dict[str, Any] = examine_host()
    gpu = re.sub(r"^\d+ x |, .*", "", facts["GPUs"])
    try:
        results = Results.open(options.folder, gpu)
    except (OSError, ValueError) as error:
        print(f"bench/gpu.sh: {error}", file=sys.stderr)
        return 2
    needs_torch = any(PARTS[name].needs_torch for name, _ in wanted)
    facts["PyTorch"] = describe_torch(needs_torch and not results.is_fake)
    results.set_host(facts)

    with tempfile.TemporaryDirectory(prefix="shardwright-gpu-") as scratch:
        bench = Bench(results, facts, Path(scratch))
        if results.is_fake:
            bench.say("FAKE GPU: this only tries the script, at a tiny size. No time is recorded.")
        for name, value in facts.items():
            bench.say(f"{name:20}{value}")
        for name, pattern in wanted:
            run_part(bench, name, PARTS[name], pattern, deadline)
    bench.say(f"{bench.failures} case(s) did not pass. The results are in {results.path}")
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
