"""The real cuDNN compiles the attention kernels of every preset, which CI only asks it about."""

import os
import subprocess

from fake_gpus import on_fake_gpus
from runs import ROOT


def test_every_preset_compiles_for_an_h100():
    program = [ROOT / "build/bin/cudnn_test", "--gtest_filter=Acceptance.OfEveryPreset"]
    done = subprocess.run(
        [*on_fake_gpus(1), *program],
        env=os.environ | {"FAKE_GPU_CUDNN_COMPILE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[  PASSED  ] 1 test" in done.stdout
