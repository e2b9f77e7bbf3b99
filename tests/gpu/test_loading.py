"""NVIDIA's libraries are found where they are only pip packages, as PyTorch's are."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpus import on_fake_gpus
from runs import PROGRAM, ROOT, Command, figures_of, shardwright

MODULE = ROOT / "build/lib/libshardwright_cuda.so"
DOCTOR = ["doctor", "--device", "cuda", "--devices", 1, "--json"]
TINY = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 1, "vocab_size": 256}
TINY |= {"n_positions": 16, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


@pytest.fixture
def packages():
    """pip's `nvidia` folder, if it has the release of CUDA that the build has."""
    on_fake_gpus(1)
    runtime = re.search(rb"libcudart\.so\.\d+", MODULE.read_bytes())[0].decode()
    spec = importlib.util.find_spec("nvidia")
    for folder in map(Path, spec.submodule_search_locations if spec else []):
        if any(folder.glob(f"*/lib/{runtime}")):
            return folder
    pytest.skip(f"no pip package has {runtime}")


@pytest.fixture
def no_toolkit(packages):
    """Words that run a command on a fake GPU, with the system's copies of the libraries hidden."""
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    known += subprocess.check_output(["ldd", *MODULE.parent.glob("libshardwright_*")], text=True)
    found = re.findall(r"=> (/\S*/lib(?:cudart|cublas|cudnn|nccl|nvrtc)\S*)", known)
    folders = {Path(file).resolve().parent for file in found}
    if os.geteuid() != 0 or any((folder / "libc.so.6").exists() for folder in folders):
        pytest.skip("hiding the Toolkit takes root, and a folder of its own")
    hidden = [folder for folder in folders if not folder.is_relative_to(packages)]
    mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden)
    return ["unshare", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh", *on_fake_gpus(1)]


@pytest.fixture
def moved(tmp_path):
    """The command and its modules away from the checkout's Python, as in the bundle."""
    (tmp_path / "moved/bin").mkdir(parents=True)
    shutil.copytree(MODULE.parent, tmp_path / "moved/lib")
    return shutil.copy(PROGRAM, tmp_path / "moved/bin")


def python_with(folder, tmp_path):
    """A Python that has no packages but those of this folder."""
    script = tmp_path / "python3"
    script.write_text(f"#!/bin/sh\nPYTHONPATH='{folder}' exec '{sys.executable}' -S \"$@\"\n")
    script.chmod(0o755)
    return script


def libraries_in(printed):
    facts = json.loads(printed)["hosts"][0]["facts"]
    return {
        name.partition(".")[0]: Path(fact.partition("at ")[2])
        for name, fact in facts.items()
        if name.startswith("lib")
    }


def old_cudnn(folder):
    """A release that must not be used. Its graph library ends any process that loads it."""
    folder.mkdir()
    for name, code in [
        ("libcudnn", "int cudnnGetVersion(void) { return 91002; }"),
        ("libcudnn_graph", "__attribute__((constructor)) void end(void) { __builtin_trap(); }"),
    ]:
        command = ["cc", "-shared", f"-Wl,-soname,{name}.so.9", "-xc", "-"]
        subprocess.run(
            [*command, "-o", folder / f"{name}.so.9.10.2"], input=code.encode(), check=True
        )
        (folder / f"{name}.so.9").symlink_to(f"{name}.so.9.10.2")
    return folder


def test_a_job_trains_on_pip_packages_beside_an_old_cudnn(no_toolkit, tmp_path):
    """With an empty cache, NVRTC needs its builtins. Attention needs cuDNN's other parts."""
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    words = ["train", "--model", tmp_path / "config.json", "--data", ROOT / "README.md"]
    words += ["--global-batch", 1, "--seq", 16, "--steps", 1, "--precision", "bf16-mixed"]
    env = {"LD_LIBRARY_PATH": old_cudnn(tmp_path / "old"), "SHARDWRIGHT_CACHE": tmp_path / "cache"}
    printed = shardwright(*words, "--out", tmp_path / "gpu", within=no_toolkit, env=env)
    assert "on 1 cuda device" in printed
    # Small random weights give each of the 256 tokens about the same odds.
    assert figures_of(tmp_path / "gpu")[0][1] == pytest.approx(5.545, abs=0.1)


def test_the_layout_of_cuda_12_has_a_folder_for_each(no_toolkit, packages, moved, tmp_path):
    folders = {"libcudart": "cuda_runtime", "libnvrtc": "cuda_nvrtc", "libnvJitLink": "nvjitlink"}
    folders |= {f"lib{name}": name for name in ("cublas", "cudnn", "cusolver", "cusparse", "nccl")}
    for prefix, package in folders.items():
        folder = tmp_path / "site/nvidia" / package / "lib"
        folder.mkdir(parents=True)
        for file in packages.glob(f"*/lib/{prefix}*"):
            (folder / file.name).symlink_to(file)
    env = {"SHARDWRIGHT_PYTHON": python_with(tmp_path / "site", tmp_path)}
    with Command(moved, *DOCTOR, within=no_toolkit, env=env) as doctor:
        found = libraries_in(doctor.finish())
    for name, package in (folders | {"libcublasLt": "cublas"}).items():
        assert found[name].parent == tmp_path / "site/nvidia" / package / "lib"


def test_a_failure_names_the_library_and_the_places(no_toolkit, packages, moved, tmp_path):
    (tmp_path / "site/nvidia").mkdir(parents=True)
    for package in packages.iterdir():
        if package.name != "cudnn":
            (tmp_path / "site/nvidia" / package.name).symlink_to(package)
    python_with(tmp_path / "site", tmp_path)
    env = {"LD_LIBRARY_PATH": old_cudnn(tmp_path / "old"), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    with Command(moved, *DOCTOR, within=no_toolkit, env=env | {"SHARDWRIGHT_PYTHON": ""}) as doctor:
        (problem,) = json.loads(doctor.finish(1))["hosts"][0]["problems"]
    assert "found no usable libcudnn.so.9" in problem
    assert f"{tmp_path}/old/libcudnn.so.9 is cuDNN 9.10.2, and 9.15.1 or later is needed" in problem
    for place in (tmp_path / "old", tmp_path / "moved/lib", tmp_path / "site", "ldconfig"):
        assert str(place) in problem.partition("Looked in")[2]


SCRIPT = """
import re, sys
import numpy as np
import shardwright as sw

def libraries(process):
    maps = open(f"/proc/{process}/maps").read()
    return sorted(set(re.findall(r"/\\S*/lib(?:cudart|cublasLt|cudnn|nvrtc)\\.so\\S*", maps)))

x = sw.Graph().input("x", (4,))
feeds = {"x": np.arange(4)}
"""


def test_python_takes_the_copies_that_pytorch_needs(packages):
    """The Toolkit's are there too, and whichever is loaded first is the one that PyTorch gets."""
    code = f"""{SCRIPT}
assert sw.forward(x + x, feeds).tolist() == [0, 2, 4, 6]
print(*libraries("self"))
"""
    with Command(sys.executable, "-c", code, within=on_fake_gpus(1)) as script:
        files = script.finish().split()
    assert len(files) == 4
    assert all(Path(file).is_relative_to(packages.resolve()) for file in files)


def test_workers_get_the_packages_of_their_script(no_toolkit, packages, tmp_path):
    """The script adds a folder to its path, so that no Python which a worker could ask has it."""
    for file in packages.glob("*/lib/lib*"):
        link = tmp_path / "site/nvidia" / file.relative_to(packages)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    code = f"""import sys; sys.path.insert(0, "{tmp_path}/site")
{SCRIPT}
with sw.launch(sw.plan(x + x), log_directory="{tmp_path}") as job:
    assert job.evaluate(feeds)[0].tolist() == [0, 2, 4, 6]
"""
    with Command(sys.executable, "-c", code, within=no_toolkit) as script:
        script.finish()
    (log,) = tmp_path.glob("rank-*.log")
    assert f"at {tmp_path}/site/nvidia/cudnn/lib/libcudnn.so.9" in log.read_text()


def test_an_old_cudnn_that_is_already_loaded_is_named(tmp_path):
    old = old_cudnn(tmp_path / "old") / "libcudnn.so.9"
    code = f"import ctypes; ctypes.CDLL('{old}')\n{SCRIPT}\nsw.forward(x + x, feeds)"
    with Command(sys.executable, "-c", code, within=on_fake_gpus(1)) as script:
        printed = script.finish(1)
    assert f"{old} is cuDNN 9.10.2" in printed
    assert "already loaded" in printed


def test_every_call_that_needs_a_driver_has_its_stand_in():
    """Any other would reach the real library, which has no GPU, and fail with no word of why."""
    on_fake_gpus(1)

    def symbols(file, which):
        listed = subprocess.check_output(["nm", "--dynamic", which, file], text=True)
        return {line.split()[-1].partition("@")[0] for line in listed.splitlines()}

    need_no_driver = {"cudaGetErrorString", "ncclGetErrorString"}
    # cuDNN's front end has these for features that we do not use.
    unused = {"cudaEventCreate", "cudaGetDriverEntryPointByVersion", "cudaLibraryLoadData"}
    defined = symbols(ROOT / "build/tests/fake_gpu/lib/libcuda.so.1", "--defined-only")
    for module in ("cuda", "nccl", "cusolver"):
        needed = symbols(ROOT / f"build/lib/libshardwright_{module}.so", "--undefined-only")
        calls = {name for name in needed if name.startswith(("cuda", "nccl", "cusolver"))}
        assert calls
        assert calls - defined <= need_no_driver | unused
