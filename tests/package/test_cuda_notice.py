"""A build that leaves CUDA out says so, or fails if it must have it."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NO_TOOLKIT = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"


@pytest.fixture
def configure(tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.25)", "project(Probe LANGUAGES NONE)"]
    (tmp_path / "CMakeLists.txt").write_text(
        "\n".join([*lines, f"include({ROOT}/cmake/cuda.cmake)"])
    )
    return ["cmake", "-G", "Ninja", "-S", str(tmp_path), "-B", str(tmp_path / "build")]


@pytest.mark.parametrize(
    ("option", "cause"), [(NO_TOOLKIT, "no CUDA Toolkit"), ("-DSHARDWRIGHT_CUDA=OFF", "is OFF")]
)
def test_make_shows_why(configure, option, cause):
    done = subprocess.run([*configure, option], capture_output=True, text=True, check=True)
    assert "This build has no CUDA back end" in done.stderr
    assert cause in done.stderr


def test_under_pip_it_goes_to_the_terminal(configure):
    terminal, device = pty.openpty()
    # As pip does, this hides both kinds of output.
    command = ["setsid", "--ctty", "--wait", *configure, NO_TOOLKIT, "-DSKBUILD=2"]
    subprocess.run(command, stdin=device, capture_output=True, check=True)
    os.close(device)
    assert b"This build has no CUDA back end" in os.read(terminal, 1000)
    os.close(terminal)


def test_the_image_cannot_be_built_without_it(configure):
    assert "ARG CUDA=REQUIRED" in (ROOT / "deploy/Dockerfile").read_text()
    command = [*configure, NO_TOOLKIT, "-DSHARDWRIGHT_CUDA=REQUIRED"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "is REQUIRED, but there is no CUDA Toolkit" in done.stderr
