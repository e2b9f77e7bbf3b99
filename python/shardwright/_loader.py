"""Loads the extension, and says what to install if a system library that it needs is missing."""

import importlib
import os.path
import sys

# The packages of the libraries themselves have other names in each release of a system.
_PACKAGES = (
    "gcc libfmt-dev libgrpc++-dev libopenblas-openmp-dev libopenmpi-dev libprotobuf-dev "
    "libxxhash-dev openmpi-bin"
)

try:
    _core = importlib.import_module("shardwright._core")
except ImportError as error:
    if "cannot open shared object file" not in str(error):
        raise
    raise ImportError(
        f"Shardwright needs a system library that is missing ({error}). On Debian or Ubuntu:\n"
        f"  sudo apt-get install {_PACKAGES}\n"
        "A wheel runs only on the release of the system that built it."
    ) from None

# NVIDIA's libraries may be pip packages of this Python. A name that is not UTF-8 cannot be passed.
_core.set_python_packages(
    [
        folder
        for folder in map(str, sys.path)
        if folder.startswith("/") and folder.isprintable() and os.path.isdir(f"{folder}/nvidia")  # noqa: PTH112
    ]
)
