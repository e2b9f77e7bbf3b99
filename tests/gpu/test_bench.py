"""The mechanics of bench/gpu.sh."""

import json
import sys
import time

import pytest
from fake_gpus import on_fake_gpus
from gpu_cases import Bench
from gpu_parts import PARTS
from gpu_results import Results
from runs import ROOT, Command, wait_until
from small import is_running

SCRIPT = ROOT / "bench/gpu.sh"


def gpu_sh(*words, status=0, within=(), **env):
    with Command(SCRIPT, *words, within=within, env={"PYTHON": sys.executable} | env) as script:
        return script.finish(status)


def statuses(results):
    return {
        (part, case): result["status"]
        for part, cases in results["parts"].items()
        for case, result in cases.items()
    }


def test_on_a_fake_gpu_it_runs_and_records_no_time(tmp_path):
    printed = gpu_sh(tmp_path, "first:train", "speed", within=on_fake_gpus(1))
    assert printed.startswith("FAKE GPU")
    for fact in ("CUDA driver", "libcudnn.so.9", "libnccl.so.2", "PyTorch", "compute-sanitizer"):
        assert fact in printed
    gpu_sh(tmp_path, "kernels:CompiledCall.Copy/*", within=on_fake_gpus(1))

    (file,) = tmp_path.glob("fake-*.json")
    results = json.loads(file.read_text())
    assert results["fake"]
    assert statuses(results) == {
        ("first", "train"): "passed",
        ("kernels", "CompiledCall.Copy/Gpu"): "passed",
        **{(part, "all"): "skipped" for part in PARTS if part.startswith("speed")},
    }
    train = results["parts"]["first"]["train"]
    assert train.keys() == {"status", "date", "losses"}
    assert len(train["losses"]) == 20
    log = (tmp_path / "gpu.log").read_text()
    assert "(fake)" in log
    assert not any(f"{digit} ms" in log for digit in range(10))

    keep = [sys.executable, ROOT / "bench/gpu_results.py", file, "--into", tmp_path / "kept"]
    with Command(*keep) as command:
        assert "from a fake GPU" in command.finish(2)


def test_it_refuses_a_host_with_no_gpu_and_an_unknown_part(tmp_path):
    assert "No GPU can be used" in gpu_sh(tmp_path, status=2, CUDA_VISIBLE_DEVICES="")
    assert "there is no part sped" in gpu_sh(tmp_path, "sped", status=2)
    assert list(tmp_path.iterdir()) == []


def test_no_part_may_take_over_eight_minutes():
    assert max(part.seconds for part in PARTS.values()) <= 480
    assert next(iter(PARTS.values())).seconds <= 120


def test_a_crash_or_a_hang_costs_only_its_own_case(tmp_path):
    def hang(case):
        case.figures["so far"] = 3
        # The descendant is paused, and in a session of its own, as a supervisor may be.
        inner = f"echo $$ >{tmp_path}/pid; kill -STOP $$"
        pid = tmp_path / "pid"

        def run_out_of_time():
            if pid.exists() and pid.read_text():
                raise TimeoutError

        with pytest.raises(TimeoutError):
            case.run("sh", "-c", f"setsid sh -c '{inner}' & wait", watch=run_out_of_time)
        case.deadline = time.monotonic() + 0.2
        case.run("sleep", "600")

    bench = Bench(Results.open(tmp_path, "Some GPU"), {}, tmp_path)
    bench.begin("part", "*", time.monotonic() + 600)
    bench.case("crash", lambda case: case.run("sh", "-c", "echo last words; kill -SEGV $$"))
    bench.case("hang", hang)
    bench.case("sound", lambda case: case.run("true"))
    bench.begin("part", "*", time.monotonic())
    for name in ("sound", "late"):
        bench.case(name, lambda case: case.run("true"))

    results = json.loads((tmp_path / "some-gpu.json").read_text())
    assert list(statuses(results).values()) == ["failed", "timed out", "passed", "not run"]
    assert "signal 11, after:\nlast words" in results["parts"]["part"]["crash"]["why"]
    assert results["parts"]["part"]["hang"]["so far"] == 3
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not is_running(pid), "the descendant to end", 10)


def test_kept_results_have_the_latest_of_each_case(tmp_path):
    def call(name, date, **cases):
        results = Results.open(tmp_path / name, "Some GPU")
        for case, status in cases.items():
            results.add("part", case, {"status": status, "date": date})
        return results.path

    files = [
        call("second", "2027-02", a="passed", b="not run", c="not run"),
        call("first", "2027-01", a="failed", b="failed", c="passed", d="passed"),
    ]
    with Command(sys.executable, ROOT / "bench/gpu_results.py", *files, "--into", tmp_path) as keep:
        keep.finish()
    kept = statuses(json.loads((tmp_path / "some-gpu.json").read_text()))
    assert list(kept.values()) == ["passed", "failed", "passed", "passed"]
    assert {file.name for file in tmp_path.iterdir()} == {"first", "second", "some-gpu.json"}
