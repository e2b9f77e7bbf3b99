"""Writes runs-v1/, and is run with a build of commit eddbd56 as the package `shardwright`.

Each run there has its metrics up to step 8, but only its checkpoint of step 3, as if it had been
killed. The tests resume them, and expect those metrics again.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import shardwright as sw
from shardwright import ops

FOLDER = Path(__file__).resolve().parent / "runs-v1"
LLAMA = FOLDER.parents[1] / "python/data/hf/llama"
TOKENS = FOLDER / "tokens.npy"
ROWS = FOLDER / "x.npy"


def normed_loss(batch=4):
    g = sw.Graph(seed=1)
    gain = g.parameter("gain", (6,), sw.init.ones(), dtype="float64")
    bias = g.parameter("bias", (6,), sw.init.normal(0.5), dtype="float64")
    w = g.parameter("w", (6, 3), sw.init.normal(0.5), dtype="float64")
    return ((ops.layer_norm(g.input("x", (batch, 6), "float64"), gain, bias) @ w) ** 2).mean()


def fit(out, steps, optimizer=None, batch=4, clip_norm=1, **settings):
    """Trains up to that step, by default with the optimizer that the command had then."""
    optimizer = optimizer or sw.optim.AdamW(1e-3, (0.9, 0.95), weight_decay=0.1)
    plan = sw.plan(normed_loss(batch), optimizer, clip_norm=clip_norm, precision="fp64")
    with sw.launch(plan, "cpu", out=out, resume=True, **settings) as job:
        job.fit(sw.data.arrays({"x": ROWS}), steps - job.steps_done, progress=False)
        job.checkpoint()


def command(folder, *words):
    program = Path(sw.__file__).parent / "bin/shardwright"
    subprocess.run([program, *map(str, words)], cwd=folder, check=True)


def main():
    FOLDER.mkdir()
    random = np.random.default_rng(0)
    np.save(TOKENS, random.integers(37, size=200).astype(np.uint8))
    np.save(ROWS, random.normal(size=(10, 6)))
    with tempfile.TemporaryDirectory() as temporary:
        made = Path(temporary)
        shutil.copytree(LLAMA, made / "llama")
        job = ["--model", "llama", "--device", "cpu", "--seq", 12, "--global-batch", 4]
        command(made, "plan", *job, "--parallel", "dp=2", "--save", FOLDER / "llama.plan")
        words = ["train", *job, "--data", TOKENS, "--seed", 5, "--steps", 8]
        words += ["--lr-schedule", "cosine", "--warmup-steps", 2, "--weight-decay", 0.5]
        command(made, *words, "--save-every", 3, "--out", "command")
        fit(made / "python", 8, save_every=3)
        for name in ("command", "python"):
            checkpoint = f"{name}/checkpoints/step-00000003"
            shutil.copytree(made / checkpoint, FOLDER / checkpoint)
            shutil.copy(made / name / "metrics.jsonl", FOLDER / name)


if __name__ == "__main__":
    main()
