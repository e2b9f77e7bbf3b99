"""Users' reductions beside NumPy or CuPy, and a user's op beside PyTorch (docs/performance.md)."""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import shardwright as sw
from shardwright import te

SHAPES = [(4096, 4096), (256, 256, 256), (1 << 22, 4), (4, 1 << 22)]  # 64 MiB of float32 each.
ROUTINES = {
    "sum": (("in0", "a + b", "out0 = a", None), 0, "f->f"),
    "max": (("in0", "max(a, b)", "out0 = a", None), None, "f->f"),
    "prod": (("in0", "a * b", "out0 = a", None), 1, "f->f"),
    "all": (("in0", "a & b", "out0 = a", "bool"), "true", "f->?"),
}


def ratio(theirs: Callable[[], object], ours: Callable[[], object]) -> float:
    """Of their least times, taken in turns."""
    best = [np.inf, np.inf]
    for _ in range(9):
        for side, work in enumerate((theirs, ours)):
            began = time.perf_counter()
            work()
            best[side] = min(best[side], time.perf_counter() - began)
    return best[0] / best[1]


def compare_reduction(peer: Any, name: str, x: Any, axis: int | None) -> float:
    routine, identity, signature = ROUTINES[name]
    mine = sw.create_reduction_func(name, [signature], routine, identity)
    wait = peer.cuda.runtime.deviceSynchronize if peer is not np else lambda: None
    exact = getattr(peer, name)(x.astype("float64"), axis=axis)
    if not peer.allclose(peer.from_dlpack(mine(x, axis, keepdims=True)).squeeze(), exact, 1e-2):
        raise RuntimeError(f"{name} along {axis} is wrong")
    return ratio(lambda: (getattr(peer, name)(x, axis=axis), wait()), lambda: mine(x, axis))


def reductions(peer: Any) -> None:
    print(f"{peer.__name__}'s time over ours, along each axis and then over all")
    for shape in SHAPES:
        x = peer.asarray(np.exp(np.random.default_rng(0).normal(0, 1e-3, shape)).astype(np.float32))
        for name in ROUTINES:
            ratios = [compare_reduction(peer, name, x, axis) for axis in (*range(x.ndim), None)]
            print(f"  {name:5}{shape!s:17}", *(f"{each:6.2f}" for each in ratios))


def gated(library: Any, x: Any, gate: Any) -> Any:
    return (
        x * 0.5 * gate * (1 + library.tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate)))
    )


def fused_op() -> None:
    import torch

    x, gate = np.random.default_rng(0).normal(size=(2, 4096, 4096)).astype(np.float32)
    op = sw.register_op(
        "GeGLU", lambda a, b: te.compute(a.shape, lambda *at: gated(te, a[at], b[at]))
    )
    g = sw.Graph()
    loss = op()(g.parameter("x", x), g.parameter("gate", gate)).sum()
    tensors = torch.from_numpy(x), torch.from_numpy(gate)
    with sw.launch(sw.plan(loss), "cpu") as job:
        times = ratio(lambda: gated(torch, *tensors).sum(), lambda: job.evaluate({}))
    print(f"The sum of a GeGLU on a worker: PyTorch eager takes {times:.1f} times as long")

    a, b = te.placeholder(x.shape), te.placeholder(x.shape)
    y = te.compute(x.shape, lambda *at: gated(te, a[at], b[at]))
    function = te.build(te.lower(te.create_schedule(y), [a, b, y]))
    times = ratio(lambda: gated(torch, *tensors), lambda: function(x, gate, np.empty_like(x)))
    print(f"A GeGLU into a new array: {times:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="only the reductions, beside CuPy")
    if parser.parse_args().gpu:
        reductions(importlib.import_module("cupy"))
    else:
        reductions(np)
        fused_op()


if __name__ == "__main__":
    main()
