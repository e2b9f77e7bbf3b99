"""Jobs on three network namespaces."""

import contextlib
import json
import re
import signal
import sys

import pytest
from hosts import HEAD
from runs import (
    PROGRAM,
    SMALL_GPT,
    Command,
    checkpoints_of,
    figures_of,
    shardwright,
    status_of,
    steps_of,
    wait_until,
)
from small import as_task, matches, resumed, script


def nothing_is_left(hosts):
    wait_until(lambda: not hosts.processes(), "every process to end", 12)


@pytest.mark.parametrize(
    ("parallel", "is_encrypted"),
    [("dp=3", True), pytest.param("tp=2,pp=2", False, marks=pytest.mark.long)],
)
def test_a_hostfile_job_matches_one_device(hosts, tmp_path, parallel, is_encrypted):
    hosts.hostfile.write_bytes(
        b"\xef\xbb\xbf# all three\r\nnode1\r\n\r\nnode2 slots=1\r\nnode3:1\r\n"
    )
    train = ["train", *SMALL_GPT, "--precision", "fp64", "--steps", 4]
    out = hosts.shared / "run"
    flags = ["--hostfile", hosts.hostfile, "--parallel", parallel, "--out", out]
    flags += [] if is_encrypted else ["--no-tls"]
    shardwright(*train, *flags, within=hosts.on(HEAD))
    assert hosts.seen(out / "tls.crt").exists() == is_encrypted
    shardwright(*train, "--out", tmp_path / "alone")
    matches(figures_of(hosts.seen(out)), figures_of(tmp_path / "alone"))
    workers = status_of(out, hosts.on(HEAD))["workers"]
    assert sorted({worker["host"] for worker in workers}) == hosts.nodes
    assert all(worker["address"].startswith(hosts.address(worker["host"])) for worker in workers)
    nothing_is_left(hosts)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.long), signal.SIGKILL]
)
def test_remote_workers_go_with_their_launcher(hosts, model, number):
    out = hosts.shared / "run"
    flags = ["--hostfile", hosts.hostfile, "--metrics-port", 9464]
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        job.wait_for(lambda: steps_of(hosts.seen(out)), "a step")
        token = json.loads(hosts.seen(out / "job.json").read_text())["token"]
        assert not any(token in command for command in hosts.processes().values())
        assert "3 rank(s)" in shardwright("trace", out, within=hosts.on("node2"))
        assert "Saved step" in shardwright("save", out, within=hosts.on("node3"))
        assert "running" in shardwright("top", out, within=hosts.on("node1"))
        scrape = f"""
import ssl, socket
trust = ssl.create_default_context(cafile="{out}/tls.crt")
link = trust.wrap_socket(socket.create_connection(("{HEAD}", 9464)), server_hostname="shardwright")
link.sendall(b"GET /metrics HTTP/1.1\\r\\nAuthorization: Bearer {token}\\r\\n\\r\\n")
print(link.makefile().read())
"""
        assert 'host="node3"' in hosts.run("node1", sys.executable, "-c", scrape)
        job.process.send_signal(number)
        job.finish(75 if number == signal.SIGTERM else -number)
    nothing_is_left(hosts)


def test_a_cut_link_is_named_and_its_worker_leaves(hosts, model):
    out = hosts.shared / "run"
    flags = ["--hostfile", hosts.hostfile, "--hang-timeout", 3, "--start-timeout", 30]
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        job.wait_for(lambda: steps_of(hosts.seen(out)), "a step")
        hosts.set_link("node2", up=False)
        printed = job.finish(1)
    assert re.search(r"rank 1 \(pid \d+ on node2\) is frozen or unreachable", printed)
    workers = lambda: [each for each in hosts.processes().values() if " worker " in each]  # noqa: E731
    wait_until(lambda: not workers(), "the worker beyond the cut to leave", 12)


@pytest.mark.long
def test_a_spare_host_takes_the_place_of_a_lost_one(hosts, model):
    out = hosts.shared / "run"
    flags = ["--hostfile", hosts.hostfile, "--hang-timeout", 3, "--start-timeout", 30]
    flags += ["--devices", 2, "--restarts", 2, "--save-every", 20]
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        job.wait_for(lambda: checkpoints_of(hosts.seen(out)), "a checkpoint")
        hosts.set_link("node1", up=False)
        resumed(job)
        workers = status_of(out, hosts.on(HEAD))["workers"]
        assert [worker["host"] for worker in workers] == ["node2", "node3"]
        shardwright("stop", out, within=hosts.on(HEAD))
    matches(figures_of(hosts.seen(out)), model.alone(steps_of(hosts.seen(out))))


def test_ranks_that_answer_but_cannot_reach_each_other(hosts, model):
    out = hosts.shared / "run"
    flags = ["--hostfile", hosts.hostfile, "--hang-timeout", 3, "--start-timeout", 30]
    with model.start(out, *flags, within=hosts.on(HEAD)) as job:
        job.wait_for(lambda: steps_of(hosts.seen(out)), "a step")
        for peer in ("node1", "node3"):
            hosts.run("node2", "ip", "route", "add", "blackhole", hosts.address(peer))
        printed = job.finish(1)
    assert "no rank has made progress for 3 seconds" in printed
    assert "waiting in all_reduce" in printed


@pytest.mark.long
def test_a_bad_host_fails_the_start_with_its_cause(hosts, model, tmp_path):
    def error(name):
        flags = ["--hostfile", hosts.hostfile, "--restarts", 5]
        printed = model.run(hosts.shared / name, *flags, status=1, within=hosts.on(HEAD))
        assert "Restart" not in printed
        return printed.partition("error: ")[2]

    hosts.set_link("node2", up=False)
    assert re.fullmatch(r"the host node2 cannot be reached.*\n", error("a"))
    hosts.set_link("node2", up=True)

    hosts.run("node3", "mount", "-t", "tmpfs", "x", hosts.shared)
    assert re.fullmatch(r"the host node3 does not share the folder .*/b\n", error("b"))
    hosts.run("node3", "umount", hosts.shared)

    old = script(tmp_path / "old", '[ "$1" = --version ] && echo shardwright 0.1.0\n')
    hosts.run("node1", "mount", "--bind", old, PROGRAM)
    assert re.fullmatch(r"the host node1 runs Shardwright 0\.1\.0, and this .*\n", error("c"))
    nothing_is_left(hosts)


@pytest.mark.long
def test_doctor_names_the_odd_one_out(hosts, tmp_path):
    def doctor(status):
        flags = [
            "--hostfile",
            hosts.hostfile,
            "--folder",
            hosts.shared,
            "--device",
            "cpu",
            "--json",
        ]
        findings = json.loads(shardwright("doctor", *flags, status=status, within=hosts.on(HEAD)))
        return {host["host"]: host for host in findings["hosts"]}

    # Every link is shaped, so that the machine's load decides nothing.
    def shape(name, rate):
        limit = ["tbf", "rate", rate, "burst", "256kb", "latency", "200ms"]
        hosts.run(name, "tc", "qdisc", "replace", "dev", "eth0", "root", *limit)

    for name in hosts.nodes:
        shape(name, "80mbit" if name == "node2" else "800mbit")
    (tmp_path / "cpuinfo").write_text("model name\t: Abacus\n")
    hosts.run("node3", "mount", "--bind", tmp_path / "cpuinfo", "/proc/cpuinfo")
    hosts.hostfile.write_text("node1\nnode2\nnode3\nnowhere\n")
    found = doctor(1)
    assert found["node1"]["problems"] == []
    assert found["node1"]["facts"]["MPI"].startswith("Open MPI")
    assert found["node2"]["with_others_bytes_per_s"] < 80e6 / 8 * 1.2
    for name, problem in [
        ("node2", "is slow with other hosts"),
        ("node3", "differs in processor: Abacus"),
        ("nowhere", "cannot be reached"),
    ]:
        (only,) = found[name]["problems"]
        assert only.startswith(problem)
    assert list(hosts.seen(hosts.shared).iterdir()) == []
    nothing_is_left(hosts)


def test_pods_of_an_indexed_job(hosts, model):
    """Each is started by itself, in any order, and again when one is lost."""
    out = hosts.shared / "run"
    flags = ["--resume", "--devices", 6, "--save-every", 5, "--restarts", 9, "--port", 7070]

    def pods(stack, *more):
        return [
            stack.enter_context(
                model.start(out, *flags, *more, within=hosts.on(name), env=as_task(number, 3))
            )
            for number, name in reversed(list(enumerate(hosts.nodes)))
        ][::-1]

    with contextlib.ExitStack() as stack:
        first, second, third = pods(stack)
        first.wait_for(lambda: steps_of(hosts.seen(out)) > 11, "a checkpoint")
        workers = status_of(out, hosts.on(HEAD))["workers"]
        assert [worker["host"] for worker in workers] == sorted(hosts.nodes * 2)
        second.process.kill()
        assert "error: task 1 (on node2) has died" in first.finish(1)
        third.finish(1)
        nothing_is_left(hosts)

        steps = steps_of(hosts.seen(out)) + 3
        for pod in pods(stack, "--steps", steps):
            pod.finish()
    matches(figures_of(hosts.seen(out)), model.alone(steps))


def test_pods_that_do_not_share_their_out(hosts, model):
    hosts.run("node2", "mount", "-t", "tmpfs", "x", hosts.shared)
    flags = [hosts.shared / "run", "--start-timeout", 3]
    with (
        model.start(*flags, within=hosts.on("node1"), env=as_task(0, 2)) as first,
        model.start(*flags, within=hosts.on("node2"), env=as_task(1, 2)) as second,
    ):
        assert re.search(r"task 1 on node2 does not see .* must share --out", second.finish(1))
        assert re.search(
            r"did not join within 3 seconds: 1\. Every host must share", first.finish(1)
        )
    assert list(hosts.seen(hosts.shared).iterdir()) == []


def test_a_script_with_a_hostfile(hosts, model):
    out = hosts.shared / "run"
    code = f"""
import shardwright as sw
loss, = sw.load("{model.folder}/model.sw").outputs()
plan = sw.plan(loss, sw.optim.AdamW(1e-3, (0.9, 0.95), weight_decay=0.1), clip_norm=1, devices=3)
with sw.launch(plan, "cpu", out="{out}", hostfile="{hosts.hostfile}") as job:
    job.fit(sw.data.arrays({ {name: str(file) for name, file in model.files.items()} }), 5)
"""
    with Command(sys.executable, "-c", code, within=hosts.on(HEAD)) as job:
        job.finish()
    matches(figures_of(hosts.seen(out)), model.alone(5))
    assert hosts.seen(out / "tls.crt").exists()
    assert [worker["host"] for worker in status_of(hosts.seen(out))["workers"]] == hosts.nodes
