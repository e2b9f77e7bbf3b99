"""20,000 cases of tests/parallel/property_test.cc, none of which `make test` runs."""

import os
import subprocess

import pytest
from runs import ROOT

CASES = {
    "RandomGraphsWithRandomMarksMatchOneDevice": 4000,
    "SoDoTheyAtEachLevelOfZero": 1600,
    "SoDoTheyUnderEachSchedule": 1000,
    "SoDoTheirPlansForGpus": 1400,
    "SoDoThePlansThatTheSearchPicksUnderRandomMemoryLimits": 60,
    "EveryElementTypeGivesExactlyWhatOneDeviceDoes": 10000,
    "ReplicasStayIdenticalOnDevicesThatRoundDifferently": 1940,
}


@pytest.mark.parametrize("name", CASES)
def test_how_a_job_is_spread_never_changes_what_it_computes(name):
    first = 200_000_000 + 100_000 * list(CASES).index(name)
    done = subprocess.run(
        [ROOT / "build/bin/parallel_test", f"--gtest_filter=Property.{name}"],
        env=os.environ
        | {"SHARDWRIGHT_FIRST_CASE": str(first), "SHARDWRIGHT_CASES": str(CASES[name])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[       OK ]" in done.stdout
