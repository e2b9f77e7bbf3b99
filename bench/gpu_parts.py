"""The parts of bench/gpu.sh. They need only Python's own library, unless they say so."""

import json
import math
import os
import re
import shutil
import statistics
import sys
import sysconfig
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from contender import GPU_POLL_SECONDS, gpu_used_bytes
from gpu_cases import HERE, PROGRAMS, Bench, Case, CaseError
from gpu_results import Json

SHARDWRIGHT = PROGRAMS / "shardwright"
WORKLOADS = ["gpt2-124m", "gpt2-124m-b4", "llama-1b"]
REAL_WORKLOADS = ["gpt2-hf", "sft", "lora"]
OURS = "Shardwright"
STEP = "step, ms"
# The likeliest to be the fastest come first, and the slowest to compile last.
PEERS = ["default", "reduce-overhead", "eager", "max-autotune"]
# What stands for any model on a fake GPU, which computes on the CPU.
TINY = {
    "model_type": "gpt2",
    "n_layer": 1,
    "n_embd": 32,
    "n_head": 2,
    "n_positions": 16,
    "vocab_size": 256,
    **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0),
}


def job_flags(case: Case, model: str) -> list[object]:
    """A job on real text: the source of Python's own library, with a byte to a token."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(map(Path.read_bytes, sources))
    (case.folder / "tokens.bin").write_bytes(array("H", iter(text)).tobytes())
    flags: list[object] = ["--device", "cuda", "--data", case.folder / "tokens.bin"]
    if not case.bench.results.is_fake:
        return [*flags, "--model", model]
    (case.folder / "config.json").write_text(json.dumps(TINY))
    return [*flags, "--model", case.folder / "config.json", "--global-batch", 2, "--seq", 16]


def train_briefly(case: Case) -> None:
    out = case.folder / "run"
    flags = [*job_flags(case, "gpt2-124m"), "--steps", 20, "--warmup-steps", 5, "--out", out]
    try:
        case.run(SHARDWRIGHT, "train", *flags)
    finally:
        metrics = out / "metrics.jsonl"
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        steps = [json.loads(line) for line in lines]
        case.figures["losses"] = losses = [step["loss"] for step in steps]
        if len(steps) > 5 and not case.bench.results.is_fake:
            for figure in ("step_ms", "tokens_per_s"):
                case.figures[figure] = statistics.median(step[figure] for step in steps[5:])
    if not losses[-1] < losses[0]:
        raise CaseError(f"the loss went from {losses[0]} to {losses[-1]}")


def path_of(fact: str) -> Path:
    """Of a library that `shardwright doctor` lists, as in "9.19.0 at /usr/lib/libcudnn.so.9"."""
    return Path(fact.partition("at ")[2])


def save_properties(case: Case) -> None:
    results, facts = case.bench.results, case.bench.facts
    cudnn = [path_of(fact) for name, fact in facts.items() if name.startswith("libcudnn.")]
    if not cudnn:
        raise CaseError("cuDNN does not load")
    if results.is_fake:
        raise CaseError("a stand-in has no properties of its own", "skipped")
    file = results.path.with_name(f"{results.path.stem}-properties.json")
    case.run(sys.executable, HERE / "gpu_properties.py", *cudnn, file)
    case.figures["properties"] = json.loads(file.read_text())


def first(bench: Bench) -> None:
    bench.case("properties", save_properties, 20)
    bench.case("train", train_briefly)


def test_environment(bench: Bench) -> dict[str, str]:
    """Some test programs link NVIDIA's libraries, so they are told where a worker found them."""
    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    folders += [str(path_of(v).parent) for k, v in bench.facts.items() if k.startswith("lib")]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, dict.fromkeys(folders)))}


def list_tests(bench: Bench, program: str, pattern: str) -> list[str]:
    command = [PROGRAMS / program, "--gtest_list_tests", f"--gtest_filter={pattern}"]
    listing = Case(bench, "listing", 30).run(*command, environment=test_environment(bench))
    tests, suite = [], ""
    for line in listing.splitlines():
        if found := re.match(r"(\S+\.)(\s|$)", line):
            suite = found[1]
        elif suite and line.startswith("  "):
            tests.append(suite + line.split()[0])
    if not tests:
        raise CaseError(f"{program} has no test that matches {pattern}")
    return tests


def run_test(
    program: str,
    case: Case,
    within: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> None:
    """In a process of its own, since an illegal access spoils the GPU for the rest of a process."""
    command = [*within, PROGRAMS / program, f"--gtest_filter={case.name}", "--gtest_print_time=0"]
    output = case.run(*command, environment={**test_environment(case.bench), **(environment or {})})
    if "[  PASSED  ] 1 test" not in output:
        raise CaseError("the test skipped itself", "skipped")


def kernels(bench: Bench) -> None:
    tests = list_tests(bench, "cuda_test", "*Gpu*")
    # Most of their time goes to compiling, and to references on the CPU.
    at_once = min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
    bench.cases(dict.fromkeys(tests, partial(run_test, "cuda_test")), 240, at_once)


def workers(bench: Bench) -> None:
    for program, pattern in (("comm_test", "Nccl.*"), ("launcher_test", "*GpuWorkers*")):
        try:
            tests = list_tests(bench, program, pattern)
        except CaseError as error:
            bench.record("setting up", {"status": error.status, "why": str(error)})
            continue
        for test in tests:
            bench.case(test, partial(run_test, program), 180)


def kernels_in(cache: Path) -> list[str]:
    """A cubin has a section of this name for each of its kernels."""
    files = [file.read_bytes() for file in cache.rglob("*") if file.is_file()]
    names = {name for file in files for name in re.findall(rb"\.nv\.info\.(\w+)\0", file)}
    return sorted(name.decode() for name in names)


def sanitize(tool: str, case: Case) -> None:
    # With one allocation for each buffer, an overrun does not land in the next buffer.
    environment = {"SHARDWRIGHT_SEPARATE_BUFFERS": "1", "SHARDWRIGHT_CACHE": str(case.folder)}
    # A plain run compiles our kernels and times the algorithms, which the tool would make slow.
    run_test("cuda_test", case, environment=environment)
    within = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "20"]
    if tool == "racecheck":
        # NVIDIA's kernels would take most of the time, and are not ours to mend.
        case.figures["kernels"] = names = kernels_in(case.folder)
        if not names:
            raise CaseError("the test compiled no kernel to check")
        within += [word for name in names for word in ("--kernel-name", f"kne={name}")]
    else:
        # The libraries probe the driver with calls that may fail, and we check each of our own.
        within += ["--report-api-errors", "no"]
    run_test("cuda_test", case, within, environment)


def sanitizer(tool: str, bench: Bench) -> None:
    if not shutil.which("compute-sanitizer"):
        status = "skipped" if bench.results.is_fake else "failed"
        raise CaseError("compute-sanitizer is not on PATH", status)
    for test in list_tests(bench, "cuda_test", "Step.*InMixedPrecision/Gpu"):
        bench.case(test, partial(sanitize, tool), 120)


def run_script(case: Case, script: str, *words: object) -> None:
    """What it writes for --json becomes the case's figures, even if it does not finish."""
    file = case.folder / "figures.json"
    try:
        case.run(sys.executable, HERE / script, *words, "--device", "cuda", "--json", file)
    finally:
        if file.exists() and (text := file.read_text()):
            case.figures |= json.loads(text)


def time_side(workload: str, case: Case) -> None:
    llm_c = ["--llm-c", os.environ["LLM_C"]] if case.name == "llm.c" else []
    run_script(case, "run.py", workload, "--only", case.name, *llm_c)


def speed(workload: str, bench: Bench) -> None:
    peers = ["llm.c"] if os.environ.get("LLM_C") and workload.startswith("gpt2-124m") else []
    peers += ["flex"] if workload in ("sft", "lora") else []  # They are packed.
    steps = {}
    for side in [OURS, *peers, *PEERS]:
        figures = bench.case(side, partial(time_side, workload), 120 if side == OURS else 300)
        if STEP in figures:
            steps[side] = figures[STEP]
    # A ratio is only ever of figures from one call.
    if (ours := steps.pop(OURS, None)) and steps:
        ratios = {side: step / ours for side, step in steps.items()}
        bench.record("step of each peer over ours", {"status": "passed", "ratios": ratios})
        bench.say("    " + ", ".join(f"{side} {ratio:.2f}" for side, ratio in ratios.items()))


def calibrate(bench: Bench) -> None:
    def work(case: Case) -> None:
        file = case.folder / "cluster.toml"
        case.figures["report"] = case.run(SHARDWRIGHT, "calibrate", "--device", "cuda", "-o", file)
        case.figures["cluster_file"] = file.read_text()

    bench.case("calibrate", work)


def measure_reserve(model: str, parallel: str, case: Case) -> None:
    """Sets what the workers take on the GPU beyond their arenas beside what the plan keeps."""
    flags = [*job_flags(case, model), "--parallel", parallel]
    plan: Json = json.loads(case.run(SHARDWRIGHT, "plan", *flags, "--json"))
    arenas = sum(rank["arena_bytes"] for rank in plan["ranks"])
    case.figures |= {"arena_bytes": arenas, "planned_reserve_bytes": plan["reserve_bytes"]}
    is_real = not case.bench.results.is_fake
    used = [gpu_used_bytes()] if is_real else []
    next_look = 0.0 if is_real else math.inf

    def watch() -> None:
        nonlocal next_look
        if time.monotonic() >= next_look:
            used.append(gpu_used_bytes())
            next_look = time.monotonic() + GPU_POLL_SECONDS / 4

    # CUDA graphs are recorded in the second step, and NCCL's buffers come at its first collective.
    flags += ["--steps", 8, "--out", case.folder / "run"]
    case.run(SHARDWRIGHT, "train", *flags, environment={"SHARDWRIGHT_SHARE_GPUS": "1"}, watch=watch)
    if is_real:
        reserve = (max(used) - used[0] - arenas) // plan["devices"]
        case.figures["measured_reserve_bytes"] = reserve
        if not 0 < reserve <= plan["reserve_bytes"]:
            raise CaseError(
                f"a worker took {reserve >> 20} MiB beyond its arena, "
                f"and the plan keeps {plan['reserve_bytes'] >> 20} MiB"
            )


def reserve(bench: Bench) -> None:
    jobs = [("gpt2-124m", parallel) for parallel in ("dp=1", "micro_batch_size=1", "dp=2")]
    for model, parallel in [*jobs, ("llama-1b", "dp=1")]:
        bench.case(f"{model} {parallel}", partial(measure_reserve, model, parallel), 100)


def curve(bench: Bench) -> None:
    bench.case("gpt2-124m", lambda case: run_script(case, "curve.py", case.name))


def profile(bench: Bench) -> None:
    for workload in WORKLOADS:
        bench.case(workload, lambda case: run_script(case, "bandwidth.py", case.name), 150)


@dataclass(frozen=True)
class Part:
    run: Callable[[Bench], None]
    seconds: int
    about: str
    only_measures: bool = False
    needs_torch: bool = False


def beside_torch(run: Callable[[Bench], None], seconds: int, about: str) -> Part:
    return Part(run, seconds, about, only_measures=True, needs_torch=True)


# In the order of what a short time on a GPU is best spent on.
PARTS = {
    "first": Part(first, 120, "the device's properties, and 20 steps of gpt2-124m"),
    "kernels": Part(kernels, 480, "each kernel and op against its reference"),
    "workers": Part(workers, 480, "NCCL, layouts against one device, and failures"),
    **{
        f"speed-{name}": beside_torch(partial(speed, name), 480, "time and memory beside PyTorch")
        for name in WORKLOADS
    },
    **{
        f"real-{name}": beside_torch(partial(speed, name), 480, "the same, beside transformers")
        for name in REAL_WORKLOADS
    },
    "calibrate": Part(calibrate, 240, "the rates that the planner needs", only_measures=True),
    "reserve": Part(reserve, 300, "the memory that a worker takes beyond its arena"),
    "memcheck": Part(partial(sanitizer, "memcheck"), 240, "small steps under compute-sanitizer"),
    "racecheck": Part(partial(sanitizer, "racecheck"), 240, "the same, of our kernels alone"),
    "curve": beside_torch(curve, 300, "200 steps of gpt2-124m, within 1% of PyTorch's loss"),
    "profile": beside_torch(profile, 360, "each large kernel beside the bandwidth of a copy"),
}
GROUPS = {
    "speed": [f"speed-{name}" for name in WORKLOADS],
    "real": [f"real-{name}" for name in REAL_WORKLOADS],
    "sanitizer": ["memcheck", "racecheck"],
}
