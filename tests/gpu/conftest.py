import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "bench"), str(ROOT / "tests/cluster")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
