"""The stand-ins can fail: each fault is planted in a copy of a module, and turns a test red."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest
import test_fine_tune
from chat import FineTune
from fake_gpus import on_fake_gpus
from runs import ROOT, Command

BUILD = ROOT / "build"


def training(installation):
    job = FineTune(installation, program=installation / "bin/shardwright")
    test_fine_tune.test_a_layout_trains_as_the_cpu_does(job, installation / "run", "dp=2")


def matmuls(installation):
    words = [installation / "bin/cuda_test", "--gtest_filter=LibraryCall.MatMul*"]
    with Command(*words, within=on_fake_gpus(1)) as command:
        assert "SKIPPED" not in command.finish()


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: object
    symptom: str


WRONG_NUMBERS = "Not equal to tolerance|not finite"
FAULTS = {
    "no event before a collective": Fault(
        "comm/nccl/communicator.cc",
        "cudaStreamWaitEvent(stream_.get(), ready_.get(), 0)",
        "cudaSuccess",
        training,
        WRONG_NUMBERS,
    ),
    "no wait for a collective": Fault(
        "comm/nccl/communicator.cc",
        "    awaited_ = ticket;\n",
        "    return;\n",
        training,
        WRONG_NUMBERS,
    ),
    "no wait after ncclGroupEnd": Fault(
        "comm/nccl/session.cc",
        "    check(ncclGroupEnd());\n  });\n  settle(number);\n",
        "    check(ncclGroupEnd());\n  });\n",
        training,
        "a call of NCCL is still in progress",
    ),
    "a swapped transpose": Fault(
        "kernels/cuda/cublas.cc",
        "CUBLASLT_MATMUL_DESC_TRANSA, operation_on(call.inputs[1])",
        "CUBLASLT_MATMUL_DESC_TRANSA, operation_on(call.inputs[0])",
        training,
        "the sizes do not match",
    ),
    "a wrong leading dimension": Fault(
        "kernels/cuda/cublas.cc",
        "std::max(view.strides[outer], view.shape[inner])",
        "view.shape[inner]",
        matmuls,
        "relative_error",
    ),
    "a wrong attention stride": Fault(
        "kernels/cuda/cudnn_sdpa.cc",
        "{strides[0], strides[2], strides[1], 1}",
        "{strides[0], strides[2] * shape[1], strides[2], 1}",
        training,
        WRONG_NUMBERS,
    ),
    "a pageable copy inside a capture": Fault(
        "kernels/cuda/recording.cc",
        "    launches();\n",
        "    static int host = 0, copy = 0;\n"
        "    cudaMemcpyAsync(&copy, &host, 4, cudaMemcpyHostToHost, stream);\n    launches();\n",
        training,
        "a copy of pageable memory inside a capture",
    ),
    "a workspace that is too small": Fault(
        "kernels/cuda/cublas.cc",
        "gpu.reserve_scratch(kWorkspaceBytes);",
        "gpu.reserve_scratch(kWorkspaceBytes / 2);",
        training,
        "cuBLASLt's workspace",
    ),
    "a host read of device memory": Fault(
        "kernels/cuda/device.cc",
        "std::memcpy(to.data() + at, piece.data(), piece.size());",
        "std::memcpy(to.data() + at, from + at, piece.size());",
        training,
        "the host touched device memory",
    ),
}


@pytest.fixture
def installation(tmp_path):
    on_fake_gpus(1)
    (tmp_path / "bin").mkdir()
    for program in ("shardwright", "cuda_test"):
        shutil.copy(BUILD / "bin" / program, tmp_path / "bin")
    shutil.copytree(BUILD / "lib", tmp_path / "lib")
    return tmp_path


def plant(fault, installation):
    """Compiles the changed file, and links its module again, with the build's own commands."""
    source = ROOT / fault.file
    text = source.read_text()
    assert text.count(fault.right) == 1, "the code that the fault replaces has changed"
    changed = installation / source.name
    changed.write_text(text.replace(fault.right, fault.wrong))

    entries = json.loads((BUILD / "compile_commands.json").read_text())
    compile_ = next(entry["command"] for entry in entries if entry["file"] == str(source))
    module = f"lib/libshardwright_{source.parent.name}.so"
    link = subprocess.check_output(["ninja", "-t", "commands", "-s", module], cwd=BUILD, text=True)
    moves = {
        str(source): changed,
        re.search(r" -o (\S+)", compile_)[1]: installation / "changed.o",
        module: installation / module,
    }
    for command in (compile_, link):
        words = [str(moves.get(word, word)) for word in command.split()]
        subprocess.run(" ".join(words), shell=True, cwd=BUILD, check=True)


@pytest.mark.parametrize("test", [training, matmuls])
def test_with_no_fault_the_test_passes(installation, test):
    test(installation)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_turns_it_red(installation, name):
    fault = FAULTS[name]
    plant(fault, installation)
    with pytest.raises((AssertionError, RuntimeError)) as failure:
        fault.test(installation)
    logs = [log.read_text() for log in installation.glob("run/logs/*")]
    assert re.search(fault.symptom, "\n".join([str(failure.value), *logs]))
