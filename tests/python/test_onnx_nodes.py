"""ONNX's own node tests, and the signatures that are generated from its package."""

import subprocess
import sys
from pathlib import Path

import pytest
from onnx_cases import debian_cases, judge, newest_cases

SOURCE = Path(__file__).parents[2] / "models/onnx"


def test_debians_cases_pass_or_are_refused():
    passed, _, wrong = judge(debian_cases())
    assert wrong == {}
    assert len(passed) >= 810


@pytest.mark.filterwarnings("ignore")
def test_the_cases_of_the_latest_opsets_pass_or_are_refused(tmp_path):
    passed, _, wrong = judge(case for case in newest_cases(tmp_path) if "expanded" not in case.name)
    assert wrong == {}
    assert len(passed) >= 900


def test_the_signatures_are_those_of_the_package():
    made = subprocess.check_output([sys.executable, SOURCE / "make_schemas.py"], text=True)
    assert made == (SOURCE / "schemas.inc").read_text()
