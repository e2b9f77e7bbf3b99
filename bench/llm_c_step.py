"""Runs llm.c's GPT-2 124M on random tokens, and writes a line of metrics with each step.

    python llm_c_step.py gpt2-124m path/to/train_gpt2cu --metrics metrics.jsonl

The program is llm.c's own, built with cuDNN. It recomputes nothing, which is its fastest setting.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

PRESET = "gpt2-124m"
VOCABULARY = 50257  # It pads that to the preset's 50,304 itself.
STEP_LINE = re.compile(r"step +\d+/\d+ \|.*\| ([\d.]+) ms \|")


def write_tokens(path: Path, count: int) -> None:
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, count
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=count).astype("<u2")
    path.write_bytes(header.tobytes() + tokens.tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[k for k, w in WORKLOADS.items() if w.preset == PRESET])
    parser.add_argument("program", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--metrics", type=Path, required=True)
    args = parser.parse_args()

    w, data = WORKLOADS[args.workload], args.metrics.with_name("tokens.bin")
    write_tokens(data, 1 << 22)
    flags = {"-e": "d12", "-i": data, "-j": data, "-b": w.batch, "-t": w.seq, "-x": args.steps}
    # It always validates before the first step, so that is cut to one batch.
    flags |= {"-c": 0.1, "-r": 0, "-s": 0, "-v": args.steps, "-m": 1}
    command = ["stdbuf", "-oL", str(args.program.resolve())]
    command += [str(word) for flag in flags.items() for word in flag]
    others = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if step := STEP_LINE.match(line):
                with args.metrics.open("a") as file:
                    print(json.dumps({"step_ms": float(step[1])}), file=file)
            else:
                others.append(line)
    if process.returncode != 0:
        raise SystemExit(f"{''.join(others[-20:])}llm.c ended with status {process.returncode}")


if __name__ == "__main__":
    main()
