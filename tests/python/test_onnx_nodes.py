"""ONNX's own node tests, and the signatures that are generated from its package."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from onnx_cases import debian_cases, judge, newest_cases

SOURCE = Path(__file__).parents[2] / "models/onnx"
# The first kind repeat other cases. The last counts the part of a window that ceil_mode puts past
# the padding, which ONNX Runtime and PyTorch do not.
LEFT_OUT = re.compile("expanded|dilations_large_count_include_pad_is_1_ceil_mode_is_True")


def test_a_sample_of_debians_cases_pass_or_are_refused():
    cases = list(debian_cases())[::4]
    passed, _, wrong = judge(cases)
    assert wrong == {}
    assert len(passed) >= 0.85 * len(cases)


@pytest.mark.long
def test_debians_cases_pass_or_are_refused():
    passed, _, wrong = judge(debian_cases())
    assert wrong == {}
    assert len(passed) >= 817


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_the_cases_of_the_latest_opsets_pass_or_are_refused(tmp_path):
    cases = newest_cases(tmp_path)
    passed, _, wrong = judge(case for case in cases if not LEFT_OUT.search(case.name))
    assert wrong == {}
    assert len(passed) >= 1161


def test_the_signatures_are_those_of_the_package():
    made = subprocess.check_output([sys.executable, SOURCE / "make_schemas.py"], text=True)
    assert made == (SOURCE / "schemas.inc").read_text()
