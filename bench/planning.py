"""The planner's speed, choices and predictions. docs/performance.md has the method."""

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runs import PROGRAM, TEXT

HERE = Path(__file__).parent
Answer = dict[str, Any]


def plan(*words: object) -> Answer:
    """The command's answer, with its own wall time and peak memory."""
    began = time.monotonic()
    process = subprocess.Popen(
        [PROGRAM, "plan", "--json", *map(str, words)], stdout=subprocess.PIPE
    )
    assert process.stdout is not None
    text = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"plan failed for {words}")
    answer: Answer = json.loads(text)
    return answer | {"wall": time.monotonic() - began, "resident": usage.ru_maxrss * 1024}


def write_config(folder: Path, **config: object) -> Path:
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    return path


def speed(folder: Path) -> None:
    def show(name: str, *words: object) -> float:
        answers = [plan(*words) for _ in range(3)]
        wall = float(statistics.median(answer["wall"] for answer in answers))
        memory = max(answer["resident"] for answer in answers) / 2**20
        print(f"{name:28} {wall:5.2f} s {memory:5.0f} MiB  {answers[0]['parallel']}")
        return wall

    for model, cluster in [("llama3-8b", "h100:8x8"), ("llama3-70b", "h100:128x8")]:
        show(f"{model} {cluster}", "--model", model, "--cluster", cluster)
    times = {}
    for layers in (8, 16, 32, 80, 160, 320):
        config = write_config(
            folder, model_type="llama", num_hidden_layers=layers, hidden_size=4096,
            num_attention_heads=32, num_key_value_heads=8, intermediate_size=14336,
            vocab_size=128256,
        )  # fmt: skip
        job = ["--cluster", "h100:8x8", "--global-batch", 128, "--seq", 8192]
        times[layers] = show(f"{layers} layers h100:8x8", "--model", config, *job)
    ratios = ", ".join(f"{times[10 * few] / times[few]:.1f}" for few in (8, 16, 32))
    print(f"Ten times the layers takes {ratios} times as long")


def recipes(_folder: Path) -> None:
    """Every dp x tp x pp, with the rest chosen by the search and with the plainest choices."""
    for model, kind, nodes, heads, layers in [
        ("gpt2-124m", "h100", 1, 12, 12),
        ("llama-1b", "a100", 2, 32, 16),
        ("llama3-8b", "h100", 8, 32, 32),
        ("llama3-70b", "h100", 128, 64, 80),
    ]:
        cluster = ["--model", model, "--cluster", f"{kind}:{nodes}x8"]
        auto = plan(*cluster)
        found = []
        for tp, pp in itertools.product([1, 2, 4, 8, 16], [1, 2, 4, 8, 16, 32]):
            if tp <= heads and pp <= layers and nodes * 8 % (tp * pp) == 0:
                degrees = ["--parallel", f"dp={nodes * 8 // tp // pp},tp={tp},pp={pp}"]
                found.append(plan(*cluster, *degrees))
                if kind == "h100":  # Which is what a GPU is taken to be.
                    found.append(plan("--model", model, "--device", "cuda", *degrees))
        fitting = [answer for answer in found if answer["fits"]]
        best = min(fitting, key=lambda answer: answer["step_seconds"])
        print(
            f"{model}: auto {auto['step_seconds']:.4f} s ({auto['parallel']}); the best of "
            f"{len(fitting)} recipes {best['step_seconds']:.4f} s ({best['parallel']})"
        )


def predict_run(folder: Path, run: dict[str, str]) -> Answer:
    config = write_config(
        folder, model_type="gpt2", n_layer=int(run["layers"]), n_embd=int(run["hidden"]),
        n_head=int(run["heads"]), vocab_size=int(run["vocab"]), n_positions=int(run["seq"]),
    )  # fmt: skip
    given = run | {"sp": run["sequence_parallel"]}
    keys = ["dp", "tp", "pp", "virtual", "micro_batch_size", "recompute", "sp"]
    return plan(
        "--model", config, "--cluster", f"{run['gpu']}:{int(run['gpus']) // 8}x8",
        "--global-batch", run["batch"], "--attention", run["attention"],
        "--parallel", ",".join(f"{key}={given[key]}" for key in keys if given[key]),
    )  # fmt: skip


def published(folder: Path, name: str = "published_runs.csv") -> None:
    errors = []
    with (HERE / name).open() as file:
        for run in csv.DictReader(file):
            answer = predict_run(folder, run)
            errors.append(answer["step_seconds"] / float(run["step_seconds"]) - 1)
            print(
                f"{run['source']:17} {run['gpus']:>5} GPUs {run['step_seconds']:>7} s, predicted "
                f"{answer['step_seconds']:7.2f} s {errors[-1]:+6.1%}  {answer['parallel']}"
                + ("" if answer["fits"] else " (does not fit)")
            )
    sizes = list(map(abs, errors))
    print(f"{name}: mean error {statistics.mean(sizes):.1%}, worst {max(sizes):.1%}")


def further(folder: Path) -> None:
    published(folder, "published_runs_further.csv")


def train(folder: Path, *words: object) -> tuple[float, int]:
    """The median step in seconds, and the largest peak resident memory of a worker."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        out = Path(name) / "run"
        command = map(str, [PROGRAM, "train", "--data", TEXT, "--steps", "14", "--out", out])
        subprocess.run([*command, *map(str, words)], check=True, capture_output=True)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        workers = json.loads((out / "status.json").read_text())["workers"]
    seconds = float(statistics.median(step["step_ms"] for step in steps[3:])) / 1000
    return seconds, max(worker["peak_resident_bytes"] for worker in workers)


def here(folder: Path) -> None:
    """Each turn calibrates and then runs every layout, as a shared machine's speed drifts."""
    cluster = folder / "here.toml"
    plain = ",sp=0,zero=0,recompute=none"
    layouts = {
        2: [
            "auto", "dp=2,num_micro_batches=1" + plain, "dp=2,zero=3,num_micro_batches=4",
            "dp=2,recompute=full", "tp=2" + plain, "tp=2,sp=1", "cp=2",
            "pp=2,num_micro_batches=1,virtual=1", "pp=2,num_micro_batches=4,virtual=1",
            "pp=2,num_micro_batches=8,virtual=2", "pp=2,num_micro_batches=4,schedule=zero_bubble",
        ],
        4: ["auto", "dp=4" + plain, "dp=2,tp=2" + plain, "tp=4" + plain, "dp=2,pp=2", "pp=4"],
        1: ["auto"],
    }  # fmt: skip
    turns: dict[tuple[int, str], list[tuple[float, float, float]]] = {
        (devices, layout): [] for devices in layouts for layout in layouts[devices]
    }
    for _ in range(3):
        subprocess.run([PROGRAM, "calibrate", "--device", "cpu", "-o", cluster], check=True)
        for (devices, layout), figures in turns.items():
            job = ["--model", "gpt2-mini", "--cluster", cluster, "--devices", devices]
            answer = plan(*job, "--parallel", layout)
            seconds, peak = train(folder, *job, "--parallel", layout)
            planned = answer["peak_bytes"] + answer["reserve_bytes"]
            figures.append((seconds, answer["step_seconds"] / seconds - 1, peak / planned - 1))
    for devices, names in layouts.items():
        times = []
        for layout in names:
            steps, errors, memory = zip(*turns[devices, layout], strict=True)
            times.append(statistics.median(steps))
            print(
                f"{times[-1] * 1000:5.0f} ms, predicted {statistics.median(errors):+6.1%}; "
                f"memory {max(memory, key=abs):+6.1%}  {layout}"
            )
        print(f"On {devices}, auto takes {times[0] / min(times):.2f} of the fastest layout's time")


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        part.__name__: part for part in (speed, recipes, published, further, here)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().only:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
