"""Times what the Python layer adds: the import, building and planning, and a small step.

docs/performance.md has the method.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import shardwright as sw
from shardwright import ops

WIDTH = 64


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def import_seconds(module: str) -> float:
    """With the interpreter's own start."""
    return median_seconds(
        lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True), 9
    )


def build_and_plan(nodes: int, devices: int) -> sw.Plan:
    """A training step of a residual MLP, whose layers have two parameters and four ops each."""
    g = sw.Graph()
    x = g.input("x", (WIDTH, WIDTH))
    for layer in range(nodes // 6):
        weight = g.parameter(f"w{layer}", (WIDTH, WIDTH), sw.init.normal(0.02))
        x = x + ops.relu(x @ weight + g.parameter(f"b{layer}", (WIDTH,), 0.0))
    return sw.plan((x * x).mean(), sw.optim.AdamW(), devices=devices)


def planning_seconds(nodes: int, devices: int) -> float:
    """The median of three new processes. In one, only a small graph could reuse its memory."""
    work = partial(build_and_plan, nodes, devices)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return statistics.median(pool.map(median_seconds, [work] * 3, [1] * 3))


def step_seconds(devices: int) -> float:
    """All of a step that computes almost nothing, so it bounds what the call adds."""
    g = sw.Graph()
    loss = (g.input("x", (8, 4)) @ g.parameter("w", (4, 4), 1.0)).square().mean()
    feeds = {"x": np.ones((8, 4), np.float32)}
    with sw.launch(sw.plan(loss, sw.optim.SGD(), devices=devices), "cpu") as job:
        return median_seconds(lambda: job.step(feeds), 2000)


def main() -> None:
    ours, numpy = import_seconds("shardwright"), import_seconds("numpy")
    print(f"import: {ours:.3f} s, {ours / numpy:.2f} times NumPy's {numpy:.3f} s")
    for devices in (1, 2):
        print(f"job.step on {devices} worker(s): {step_seconds(devices) * 1000:.3f} ms", flush=True)
    for devices in (1, 8):
        small, large = planning_seconds(10_000, devices), planning_seconds(100_000, devices)
        print(
            f"build and plan for {devices} device(s): 10,000 nodes {small:.2f} s, "
            f"100,000 nodes {large:.1f} s, {large / small:.1f} times as long",
            flush=True,
        )


if __name__ == "__main__":
    main()
