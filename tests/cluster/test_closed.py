"""What a local job needs of its host, and what it leaves open there."""

import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
from runs import Command, figures_of
from small import matches, running

PLAN = """
import shardwright as sw
loss, = sw.load("{folder}/model.sw").outputs()
plan = sw.plan(loss, sw.optim.AdamW(), devices=2, device="cpu")
data = sw.data.arrays({{"x": "{folder}/x.npy", "y": "{folder}/y.npy"}})
"""
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


def family_of(pid):
    children = " ".join(file.read_text() for file in Path(f"/proc/{pid}").glob("task/*/children"))
    return [pid, *(each for child in children.split() for each in family_of(int(child)))]


def listening_addresses(pid):
    """As the kernel writes them."""
    files = {
        os.path.realpath(file).rpartition("/")[2] for file in Path(f"/proc/{pid}/fd").iterdir()
    }
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files}


@pytest.mark.parametrize("front", ["command", "script"])
def test_a_local_job_needs_no_mpirun_and_keeps_to_loopback(model, out, tmp_path, front):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("cc", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    within = ["prlimit", f"--nofile=256:{hard}", "env", f"PATH={tools}"]
    code = PLAN.format(folder=model.folder)
    code += f"sw.launch(plan, out='{out}', metrics_port=0).fit(data, 10**9, progress=False)"
    with (
        model.start(out, "--devices", 2, "--metrics-port", 0, within=within)
        if front == "command"
        else Command(sys.executable, "-c", code, within=within)
    ) as job:
        workers = [worker["pid"] for worker in running(job, out)["workers"]]
        family = family_of(job.process.pid)
        assert len(family) == 4
        for pid in family:
            assert set() < listening_addresses(pid) <= LOOPBACK
            assert resource.prlimit(pid, resource.RLIMIT_NOFILE)[0] == min(hard, 1 << 20)
        for pid in workers:
            assert b"\0NCCL_SOCKET_IFNAME=lo\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    assert not (out / "tls.crt").exists()


def test_a_cache_that_others_can_write_is_not_used(model, out, tmp_path):
    cache = tmp_path / "open"
    cache.mkdir()
    cache.chmod(0o777)
    env = {"SHARDWRIGHT_CACHE": cache, "XDG_CACHE_HOME": tmp_path / "own"}
    printed = model.run(out, "--steps", 1, env=env)
    assert printed.count(f"warning: {cache} can be written by other users") == 1
    assert list(cache.iterdir()) == []
    assert list(tmp_path.glob("own/shardwright/*/*.so")) != []


def test_a_job_runs_with_no_home_and_no_safe_folder(as_root, model, out, tmp_path):
    """As in a container whose temporary folders are open to all, and not sticky."""
    usual, temporary = Path(f"/tmp/shardwright-cache-{os.geteuid()}"), tmp_path / "temporary"
    usual.mkdir(0o700, exist_ok=True)
    temporary.mkdir()
    temporary.chmod(0o777)
    steps = f'mount -t tmpfs -o mode=777 x {usual} && "$@" && find {usual} {temporary} -mindepth 1'
    unset = [f"--unset={name}" for name in ("HOME", "XDG_CACHE_HOME", "SHARDWRIGHT_CACHE")]
    within = ["unshare", "--mount", "sh", "-c", steps, "sh", "env", *unset, f"TMPDIR={temporary}"]
    printed = model.run(out, "--steps", 2, "--devices", 2, within=within)
    assert printed.splitlines()[-1].startswith("Done")
    matches(figures_of(out), model.alone(2))


def test_a_forked_child_runs_its_own_job_or_is_told_why_not(model):
    code = (
        PLAN.format(folder=model.folder)
        + """
import os

def launch_in_child():
    if os.fork() == 0:
        try:
            with sw.launch(plan) as own:
                own.fit(data, 1, progress=False)
            print("ran", flush=True)
        except sw.Error as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

launch_in_child()
with sw.launch(plan) as job:
    launch_in_child()
    job.fit(data, 1, progress=False)
launch_in_child()
"""
    )
    with Command(sys.executable, "-W", "ignore", "-c", code) as script:
        before, during, after = script.finish().splitlines()
    assert before == "ran"
    assert "was forked" in during
    assert after in (before, during)
