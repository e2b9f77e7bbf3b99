"""Profiles a step, and sets each memory-bound kernel beside the bandwidth of a plain copy.

python bench/bandwidth.py gpt2-124m --device cuda
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from ours import Trainer
from workloads import WORKLOADS

LARGE_BYTES = 64 << 20


def copy_bandwidth(device: str) -> float:
    """Bytes read and written a second, by PyTorch's copy of a GiB."""
    source = torch.ones(1 << 28, device=device)
    target = source.clone()
    best, copies = float("inf"), 10
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        best = min(best, time.perf_counter() - start)
    return float(2 * copies * source.nbytes / best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
        trainer = Trainer(WORKLOADS[options.workload], options.device, Path(folder))
        run = trainer.train(12, "--profile")
        rows = json.loads((run.out / "profile.json").read_text())
    print(run.output)
    copy = copy_bandwidth(options.device)
    if options.json:
        options.json.write_text(json.dumps({"copy_bytes_per_s": copy, "kernels": rows}))
    step_ms = sum(row["ms"] for row in rows)
    print(f"A copy moves {copy / 1e9:.0f} GB/s.\n{'kernel':50}{'of the step':>12}{'of a copy':>12}")
    rest_ms = 0.0
    for row in (row for row in rows if row["matrix_flops"] == 0):
        if row["bytes"] < LARGE_BYTES * row["calls"]:
            rest_ms += row["ms"]
            continue
        share = row["bytes"] / (row["ms"] / 1e3) / copy
        print(f"{row['name']:50.48}{row['ms'] / step_ms:12.1%}{share:12.0%}")
    print(f"{'those that move under 64 MiB':50}{rest_ms / step_ms:12.1%}")


if __name__ == "__main__":
    main()
