"""Starts and steps on large data, and on many files. docs/performance.md has the method."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from runs import ENDLESS, PROGRAM, Command, status_of, steps_of

import shardwright as sw
from shardwright import ops

STARTS = 5
STEPS = 2000


def save_model(path: Path) -> None:
    """So small that a step's time is mostly that of reading its 8 samples of 128 tokens."""
    g = sw.Graph()
    table = g.parameter("table", (256, 4), sw.init.normal(1))
    tokens, positions = (g.input(name, (8, 128), "int32") for name in ("tokens", "positions"))
    g.save(path, [(ops.embedding(tokens, table) * ops.embedding(positions, table)).mean()])


def sparse_file(folder: Path, size: int) -> list[Path]:
    with (folder / f"{size}.bin").open("wb") as file:
        file.truncate(size)
    return [folder / f"{size}.bin"]


def prepared_folders(folder: Path, count: int) -> list[Path]:
    """Each is a link to one of 10,000 tokens in 100 documents."""
    one = folder / "prepared"
    if not one.exists():
        one.mkdir()
        np.save(one / "tokens.npy", np.ones(10000, np.uint16))
        np.save(one / "documents.npy", np.arange(100) * 100)
        manifest = {"version": 1, "tokens": 10000, "documents": 100, "dtype": "<u2", "chat": False}
        tokenizer = {"name": "none", "size": 256, "hash": "0" * 16}
        (one / "prepared.json").write_text(json.dumps(manifest | {"tokenizer": tokenizer}))
    links = [folder / f"{count}-{number}" for number in range(count)]
    for link in links:
        link.symlink_to(one)
    return links


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run(config: Path, out: Path, steps: int = 0) -> tuple[float, float, float]:
    """Seconds to a new step, the command's processor time by then, and the worker's a step."""
    before, began = steps_of(out), time.monotonic()
    with Command(PROGRAM, "train", "--config", config, "--out", out, "--resume", *ENDLESS) as job:
        job.wait_for(lambda: steps_of(out) > before, "a step")
        seconds, busy = time.monotonic() - began, processor_seconds(job.process.pid)
        worker = status_of(out)["workers"][0]["pid"]
        first, used = steps_of(out), processor_seconds(worker)
        job.wait_for(lambda: steps_of(out) >= first + steps, "more steps")
        each = (processor_seconds(worker) - used) / max(steps_of(out) - first, 1)
        job.process.terminate()
        job.finish(75)
    return seconds, busy, each


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_model(folder / "model.sw")
        cases = {
            "One file of 100 MB": sparse_file(folder, 10**8),
            "One file of 100 GB": sparse_file(folder, 10**11),
            "100 prepared folders": prepared_folders(folder, 100),
            "100,000 prepared folders": prepared_folders(folder, 100_000),
        }
        print("| Data | First step, s | Processor, s | Resumed, s | A step, ms |")
        print("|---" * 5 + "|")
        for number, (name, paths) in enumerate(cases.items()):
            config = folder / "job.toml"
            model, data = json.dumps(str(folder / "model.sw")), json.dumps([*map(os.fspath, paths)])
            config.write_text(f'model = {model}\ndevice = "cpu"\ndata = {data}\n')
            outs = [folder / f"run-{number}-{n}" for n in range(STARTS if len(paths) < 1000 else 1)]
            start, busy, _ = np.median([run(config, out) for out in outs], axis=0)
            resume, _, step = np.median([run(config, out, STEPS) for out in outs], axis=0)
            row = f"{name} | {start:.2f} | {busy:.2f} | {resume:.2f} | {step * 1000:.2f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
