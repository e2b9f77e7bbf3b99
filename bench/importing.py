"""Imported models beside PyTorch eager and ONNX Runtime. docs/performance.md has the method."""

import argparse
import importlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from runs import ROOT

import shardwright as sw

ROUNDS, STEPS = 5, 3
# In a process of its own, which holds nothing else.
LOAD = """
import re, sys, time, numpy, {package}
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, began = peak(), time.monotonic()
model = {load}
print(time.monotonic() - began, 1024 * (peak() - before))
"""


def step_ms(step: Callable[[], object]) -> list[float]:
    """The first is not timed: it meets cold caches, and the other side's spinning threads."""
    times = []
    for _ in range(1 + STEPS):
        began = time.monotonic()
        step()
        times.append(1000 * (time.monotonic() - began))
    return times[1:]


def race(name: str, example: Any, module: Any, feeds: Any) -> None:
    plan = sw.plan(example.imported(module, feeds)[1], sw.optim.AdamW(1e-5))
    optimizer = torch.optim.AdamW(module.train().parameters(), 1e-5, fused=True)
    tensors = {key: torch.from_numpy(value) for key, value in feeds.items()}

    def eager() -> None:
        optimizer.zero_grad()
        example.in_torch(module, tensors)[1].backward()
        optimizer.step()

    ours, theirs = [], []
    with sw.launch(plan, "cpu") as job:
        for _ in range(ROUNDS):
            ours += step_ms(lambda: job.step(feeds))
            theirs += step_ms(eager)
    our_ms, their_ms = statistics.median(ours), statistics.median(theirs)
    print(f"{name}: {our_ms:.0f} ms; PyTorch {their_ms:.0f} ms, {their_ms / our_ms:.2f} times ours")


def load_onnx(feeds: Any) -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    dims = {"batch_size": 8, "sequence_length": 128}
    for package, load in (
        ("shardwright", f"shardwright.onnx.load(sys.argv[1], dims={dims})"),
        ("onnxruntime", "onnxruntime.InferenceSession(sys.argv[1])"),
    ):
        script = LOAD.format(package=package, load=load)
        seconds, size = subprocess.check_output([sys.executable, "-c", script, path]).split()
        ratio = int(size) / Path(path).stat().st_size
        print(f"{package} loads it in {float(seconds):.2f} s and {ratio:.2f} times the file's size")
    model = sw.onnx.load(path, dims=dims)
    feeds = {one.name: feeds[one.name] for one in model.inputs}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    computed = sw.forward(model.outputs[0], feeds, device="cpu")
    print(f"The outputs differ by {abs(computed - expected).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["resnet", "bert", "onnx"])
    only = parser.parse_args().only
    sys.path.append(str(ROOT / "examples/imported"))
    resnet, bert = map(importlib.import_module, ("resnet", "bert"))
    if only in (None, "resnet"):
        feeds = resnet.batches(1, 16, 224)[0]
        race("ResNet-18", resnet, resnet.published(), feeds)
    if only in (None, "bert"):
        for dropout in (0, 0.1):
            module = bert.bert(dropout=dropout)
            feeds = bert.batches(1, 16, 128, module.config)[0]
            race(f"BERT, dropout {dropout}", bert, module, feeds)
    if only in (None, "onnx"):
        load_onnx(bert.batches(1, 8, 128, bert.bert().config)[0])


if __name__ == "__main__":
    main()
