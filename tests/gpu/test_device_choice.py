"""On a host with a GPU, no job runs on the CPU unless it asks for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpus import on_fake_gpus
from runs import TEXT, Command, shardwright
from small import mpirun

JOB = ["--model", "gpt2-mini", "--data", TEXT, "--global-batch", 2, "--seq", 8]
BROKEN_DRIVER = """
int cuInit(unsigned flags) { return 803; }
int cuGetErrorString(int status, const char** text) { *text = "versions differ"; return 0; }
"""
SCRIPT = """
import numpy as np
import shardwright as sw

x = sw.Graph().input("x", (4,))
feeds = {"x": np.arange(4)}

def attempt(work):
    try:
        print(work())
    except (ValueError, sw.Error) as error:
        print(type(error).__name__, error)
"""


def python(code, **options):
    with Command(sys.executable, "-c", SCRIPT + code, **options) as script:
        return script.finish().splitlines()


def planned_device(**options):
    return json.loads(shardwright("plan", *JOB, "--json", **options))["device"]


@pytest.fixture
def broken_driver(tmp_path):
    on_fake_gpus(1)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=BROKEN_DRIVER.encode(), check=True)
    return {"LD_LIBRARY_PATH": tmp_path}


def test_too_few_gpus_are_refused(out):
    cause = "needs 2 GPUs on this host, but this process sees 1"
    one = on_fake_gpus(1)
    assert cause in shardwright("train", *JOB, "--devices", 2, "--out", out, status=2, within=one)
    assert not out.exists()
    for command in ("doctor", "calibrate"):
        assert cause in shardwright(command, "--devices", 2, status=2, within=one)
    code = """
plan = sw.plan(x + x, devices=2)
print(plan.device)
attempt(lambda: sw.launch(plan))
attempt(lambda: sw.forward(x + x, feeds, devices=2))
attempt(lambda: sw.forward(x + x, feeds, devices=2, device="cpu"))
attempt(lambda: sw.launch(plan, "cpu"))
"""
    device, launch, forward, *on_cpu = python(code, within=one)
    assert device == "cuda"
    assert launch == forward
    assert launch.startswith("ValueError")
    assert cause in launch
    assert on_cpu == ["[0. 2. 4. 6.]", "<Job of 2 cpu worker(s)>"]


def test_a_broken_driver_is_a_failure_that_may_pass(broken_driver, out):
    cause = "NVIDIA GPU that cannot be used: the NVIDIA driver gives error 803 (versions differ)"
    assert cause in shardwright("train", *JOB, "--out", out, status=1, env=broken_driver)
    assert planned_device(env=broken_driver) == "cuda"
    code = """
attempt(lambda: sw.launch(sw.plan(x + x)))
attempt(lambda: sw.forward(x + x, feeds))
print(sw.linalg.inv(np.array([[0.5]])))
"""
    launch, forward, eager = python(code, env=broken_driver)
    assert launch == forward
    assert launch.startswith(f"Error this host has an {cause}")
    assert eager == "[[2.]]"
    # Each task exits with 1, and not with the 2 of bad input.
    words = ["train", *JOB, "--device", "cuda", "--out", out]
    assert cause in shardwright(*words, status=1, within=mpirun(2), env=broken_driver)


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hiding_every_gpu_asks_for_the_cpu(broken_driver, hidden):
    env = {"CUDA_VISIBLE_DEVICES": hidden}
    assert planned_device(env=env | broken_driver) == "cpu"
    code = "attempt(lambda: sw.launch(sw.plan(x + x)))"
    assert python(code, within=on_fake_gpus(1), env=env) == ["<Job of 1 cpu worker(s)>"]


@pytest.mark.parametrize(("kind", "device"), [("0x030200", "cuda"), ("0x068000", "cpu")])
def test_the_bus_shows_a_gpu_that_has_no_driver(tmp_path, kind, device):
    """The second class is that of a bridge, such as an NVSwitch."""
    if os.geteuid() != 0 or Path("/dev/nvidiactl").exists():
        pytest.skip("it takes root, on a host with no GPU")
    card = tmp_path / "0000:18:00.0"
    card.mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text(kind + "\n")
    mount = f'mount --bind {tmp_path} /sys/bus/pci/devices && exec "$@"'
    assert planned_device(within=["unshare", "--mount", "sh", "-c", mount, "sh"]) == device


def test_a_worker_with_a_gpu_refuses_a_coordinators_default(out):
    """Only the second task has a GPU, as a node has and its login host has not."""
    if planned_device() == "cuda":
        pytest.skip("this host has a GPU")
    wrap = f'test $OMPI_COMM_WORLD_RANK = 0 || set -- {" ".join(on_fake_gpus(1))} "$@"; exec "$@"'
    within = [*mpirun(2), "sh", "-c", wrap, "sh"]
    printed = shardwright("train", *JOB, "--out", out, status=1, within=within)
    assert "rank 1" in printed
    assert "has an NVIDIA GPU, but the job was planned for the CPU" in printed
    assert "--device cuda" in printed


@pytest.mark.parametrize("under_scheduler", [False, True])
def test_a_deterministic_job_has_no_nvls(tmp_path, under_scheduler):
    def environments(deterministic):
        log = tmp_path / f"{deterministic}.log"
        code = f"""
plan = sw.plan(x + x, devices=2, deterministic={deterministic})
sw.launch(plan, out="{tmp_path}/{deterministic}").close()
"""
        within = [*(mpirun(2) if under_scheduler else []), *on_fake_gpus(2)]
        env = {"FAKE_GPU_LOG": log, "NCCL_ALGO": "Tree,NVLSTree", "NCCL_NVLS_ENABLE": 1}
        python(code, within=within, env=env)
        return {line for line in log.read_text().splitlines() if "nccl environment" in line}

    assert environments(True) == {"nccl environment NCCL_ALGO=Tree,NVLSTree NCCL_NVLS_ENABLE=0"}
    if not under_scheduler:
        assert environments(False) == {
            "nccl environment NCCL_ALGO=Tree,NVLSTree NCCL_NVLS_ENABLE=1"
        }
