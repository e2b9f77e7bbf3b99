import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright import _core

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("script", "page"), [("reference", "ops"), ("operators", "operators")])
def test_the_generated_pages_are_current(script, page):
    command = [sys.executable, "-P", ROOT / f"python/make_{script}.py"]
    made = subprocess.check_output(command, text=True)
    assert (ROOT / f"docs/{page}.md").read_text() == made, "Run make docs"


def test_cpp_has_every_class():
    text = "".join(header.read_text() for header in ROOT.glob("core/ops/*.h"))
    names = set(re.findall(r"^(?:struct |SHARDWRIGHT_\w+\()(\w+)", text, re.MULTILINE))
    names |= {
        f"{name}Scalar" for name in re.findall(r"^SHARDWRIGHT_BINARY\((\w+)", text, re.MULTILINE)
    }
    assert {found.name for found in _core.classes()} <= names


def test_the_import_leaves_numpy_for_later():
    script = "import sys, shardwright; print({'numpy', 'torch', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
