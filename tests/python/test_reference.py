import re
import subprocess
import sys
from pathlib import Path

from shardwright import _core

ROOT = Path(__file__).parents[2]


def test_the_reference_page_is_current():
    script = ROOT / "python/make_reference.py"
    made = subprocess.run(
        [sys.executable, "-P", script], check=True, capture_output=True, text=True
    )
    assert (ROOT / "docs/ops.md").read_text() == made.stdout, "Run make docs"


def test_cpp_has_every_class():
    text = "".join(header.read_text() for header in ROOT.glob("core/ops/*.h"))
    names = set(re.findall(r"^(?:struct |SHARDWRIGHT_\w+\()(\w+)", text, re.MULTILINE))
    names |= {
        f"{name}Scalar" for name in re.findall(r"^SHARDWRIGHT_BINARY\((\w+)", text, re.MULTILINE)
    }
    assert {found.name for found in _core.classes()} <= names


def test_the_import_leaves_numpy_for_later():
    script = "import sys, shardwright; print({'numpy', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
