"""The C++ tests that need a GPU and are too slow for CI, on fake ones."""

import subprocess

import pytest
from fake_gpus import on_fake_gpus
from runs import ROOT

CASES = [
    ("cuda_test", "Step.*/Gpu:RefusedStep.*"),
    ("cuda_test", "ScatterAdd.*/Gpu:ManyIds.*"),
    ("cuda_test", "TemplateText.*/Gpu:EveryType.*/Gpu:PresetKernels.LlamaMini/Gpu"),
    ("cuda_test", "Ops.*/Gpu"),
    ("cuda_test", "Attention*.Sweep*/Gpu"),
    ("launcher_test", "GpuWorkers.AKilledOneEndsTheJob:GpuWorkers.Repeat*"),
]


@pytest.mark.parametrize(("program", "cases"), CASES)
def test_on_a_fake_gpu(program, cases):
    command = [*on_fake_gpus(1), ROOT / "build/bin" / program, f"--gtest_filter={cases}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[       OK ]" in done.stdout and "SKIPPED" not in done.stdout
