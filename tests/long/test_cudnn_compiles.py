"""The real cuDNN compiles the attention kernels of every preset and kind of mask."""

import os
import subprocess

import pytest
from fake_gpus import on_fake_gpus
from runs import ROOT


@pytest.mark.parametrize("cases", ["Acceptance.OfEveryPreset", "*.Sweep*"])
def test_attention_compiles_for_an_h100(cases):
    program = [ROOT / "build/bin/cudnn_test", f"--gtest_filter={cases}"]
    done = subprocess.run(
        [*on_fake_gpus(1), *program],
        env=os.environ | {"FAKE_GPU_CUDNN_COMPILE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[       OK ]" in done.stdout and "SKIPPED" not in done.stdout
