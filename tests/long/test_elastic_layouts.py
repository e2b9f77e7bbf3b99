"""The layout that a model takes on the hosts that remain."""

import re

import pytest
from hosts import HEAD, Hosts, can_make_hosts
from make_runs_v1 import LLAMA, TOKENS
from runs import figures_of, shardwright
from small import matches

JOB = ["train", "--model", LLAMA, "--data", TOKENS, "--seq", 12, "--global-batch", 6]
JOB += ["--device", "cpu", "--precision", "fp64", "--epochs", 1, "--lr-schedule", "cosine"]


@pytest.mark.skipif(not can_make_hosts(), reason="making namespaces needs root")
@pytest.mark.parametrize(
    ("parallel", "expected"),
    [("dp=3,pp=-1,zero=1", "dp=2,tp=1,pp=2,.*zero=1"), ("dp=2,tp=3", "(?!.*tp=3)")],
)
def test_the_layout_stays_if_it_divides_and_is_else_searched(tmp_path, parallel, expected):
    with Hosts(tmp_path, 3) as hosts:
        hosts.hostfile.write_text("".join(f"{name} slots=2\n" for name in hosts.nodes))
        hosts.set_link("node1", up=False)
        out = hosts.shared / "run"
        flags = ["--hostfile", hosts.hostfile, "--min-devices", 4, "--start-timeout", 60]
        flags += ["--parallel", parallel, "--out", out]
        printed = shardwright(*JOB, *flags, within=hosts.on(HEAD))
        assert re.search(f"Going on with .* on 4 cpu devices .*: {expected}", printed), printed
        shardwright(*JOB, "--out", tmp_path / "alone")
        matches(figures_of(hosts.seen(out)), figures_of(tmp_path / "alone"))
