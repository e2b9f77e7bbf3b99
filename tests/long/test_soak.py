import pytest
from hosts import can_make_hosts
from soak import KINDS, soak


def test_a_job_survives_200_faults(tmp_path):
    if not can_make_hosts():
        pytest.skip("making namespaces needs root")
    result = soak(tmp_path, faults=200, seed=0)
    assert result.passed, result
    assert set(result.faults) == set(KINDS)
    assert result.skipped_steps >= result.faults["bad batch"]
