import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))

from hosts import Hosts, can_make_hosts
from small import Model


@pytest.fixture
def as_root():
    if not can_make_hosts():
        pytest.skip("making namespaces needs root")


@pytest.fixture
def hosts(as_root, tmp_path):
    with Hosts(tmp_path, 3) as made:
        yield made


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
