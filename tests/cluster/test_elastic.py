"""Jobs that go on without a host, and take it back."""

import collections
import contextlib
import os
import signal
from pathlib import Path

import pytest
from hosts import HEAD
from runs import checkpoints_of, figures_of, shardwright, status_of, steps_of
from small import as_task, matches, resumed

ELASTIC = ["--save-every", 20, "--keep-last", 2, "--start-timeout", 60]


def workers_after_a_checkpoint(job, hosts, out):
    """Those of a job that has just started or resumed."""
    before = max(checkpoints_of(hosts.seen(out)), default=0)
    job.wait_for(lambda: max(checkpoints_of(hosts.seen(out)), default=0) > before, "a checkpoint")
    return status_of(out, hosts.on(HEAD))["workers"]


def census(workers):
    return collections.Counter(worker["host"] for worker in workers)


@pytest.mark.long
def test_a_job_loses_a_host_for_good(hosts, model):
    """With no restart to spend, and long before the hang timeout."""
    hosts.hostfile.write_text("".join(f"{name} slots=2\n" for name in hosts.nodes))
    out = hosts.shared / "run"
    flags = [*ELASTIC, "--hostfile", hosts.hostfile, "--min-devices", 4, "--hang-timeout", 10**6]
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        assert len(workers_after_a_checkpoint(job, hosts, out)) == 6
        hosts.set_link("node2", up=False)
        resumed(job)
        assert census(workers_after_a_checkpoint(job, hosts, out)) == {"node1": 2, "node3": 2}
        shardwright("stop", out, within=hosts.on(HEAD))
        assert "the host node2 cannot be reached" in job.finish(75)
    matches(figures_of(hosts.seen(out)), model.alone(steps_of(hosts.seen(out))))


@pytest.mark.long
def test_a_job_starts_without_a_host_and_takes_it_back(hosts, model):
    out = hosts.shared / "run"
    flags = [*ELASTIC, "--hostfile", hosts.hostfile, "--min-devices", 2, "--restarts", 1]
    hosts.set_link("node1", up=False)
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        workers = workers_after_a_checkpoint(job, hosts, out)
        assert list(census(workers)) == ["node2", "node3"]
        hosts.set_link("node1", up=True)
        os.kill(workers[0]["pid"], signal.SIGKILL)
        resumed(job)
        assert list(census(workers_after_a_checkpoint(job, hosts, out))) == hosts.nodes
        shardwright("stop", out, within=hosts.on(HEAD))
        job.finish(75)
    matches(figures_of(hosts.seen(out)), model.alone(steps_of(hosts.seen(out))))


def test_pods_go_on_without_one_and_take_its_successor(hosts, model):
    out = hosts.shared / "run"
    flags = [*ELASTIC, "--resume", "--devices", 6, "--min-devices", 2, "--stop-status", 0]
    flags += ["--hang-timeout", 3]
    with contextlib.ExitStack() as stack:

        def pod(number):
            within = hosts.on(hosts.nodes[number])
            return stack.enter_context(
                model.start(out, *flags, within=within, env=as_task(number, 3))
            )

        first, second, third = map(pod, range(3))
        assert len(workers_after_a_checkpoint(first, hosts, out)) == 6
        second.process.kill()
        resumed(first)
        assert census(workers_after_a_checkpoint(first, hosts, out)) == {"node1": 2, "node3": 2}

        # A task watches for signals once it has joined.
        second = pod(1)
        second.wait_for(lambda: catches(second.process.pid, signal.SIGUSR1), "its joining")
        hosts.set_link("node3", up=False)
        resumed(first, 2)
        assert census(workers_after_a_checkpoint(first, hosts, out)) == {"node1": 2, "node2": 2}
        assert "has lost its coordinator" in third.finish(1)
        shardwright("stop", out, within=hosts.on(HEAD))
        second.finish()
        first.finish()
    matches(figures_of(hosts.seen(out)), model.alone(steps_of(hosts.seen(out))))


def catches(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1
