"""Commands on pretend GPUs, through the real CUDA and NCCL modules."""

import pytest
from runs import ROOT

WRAPPER = ROOT / "build/bin/with-fake-gpus"


def on_fake_gpus(count):
    """The words to put before a command. The test skips in a build without CUDA."""
    if not WRAPPER.exists():
        pytest.skip("this build has no CUDA back end")
    return [str(WRAPPER), str(count)]


def logged(file, *start):
    """The other words of each line of a $FAKE_GPU_LOG that starts with these."""
    rows = map(str.split, file.read_text().splitlines())
    return [row[len(start) :] for row in rows if tuple(row[: len(start)]) == start]
