"""Jobs whose tasks mpirun or Slurm starts."""

import json
import os
import re
import signal
import sys

import pytest
from hosts import HEAD, Hosts
from runs import (
    PROGRAM,
    ROOT,
    Command,
    checkpoints_of,
    figures_of,
    shardwright,
    status_of,
    steps_of,
    wait_until,
)
from small import UNPACKED, is_running, matches, mpirun, resumed, running

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/tmp-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES
"""


@pytest.fixture
def slurm(as_root, tmp_path):
    """The words that run a command in a two-node cluster, which has a network of its own."""
    if not UNPACKED.exists():
        pytest.skip("Slurm is not unpacked")
    with Hosts(tmp_path, 0) as hosts:
        hosts.run(HEAD, "hostname", "localhost")
        folder = hosts.shared
        for name in ("state", "spool-n1", "spool-n2", "tmp-n1", "tmp-n2"):
            hosts.seen(folder / name).mkdir()
        (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        hosts.seen(folder / "munge.key").write_bytes(os.urandom(128))
        path = f"PATH={PROGRAM.parent}:{UNPACKED}/bin:{UNPACKED}/sbin:{os.environ['PATH']}"
        within = [*hosts.on(HEAD), f"SLURM_CONF={tmp_path}/slurm.conf", path]
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = Command(
            "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files, within=within
        )
        munge.wait_for(hosts.seen(folder / "munge.socket").exists, "its socket")
        controller = Command("slurmctld", "-D", within=within)
        slurmd = ["slurmd", "-D", "-d", UNPACKED / "sbin/slurmstepd"]
        nodes = [Command(*slurmd, "-N", name, within=within) for name in ("n1", "n2")]
        with munge, controller, nodes[0], nodes[1]:
            controller.wait_for(
                lambda: run(within, "sinfo", "-h", "-o", "%D %T") == "2 idle\n", "nodes"
            )
            yield within


def run(within, *words):
    with Command(*words, within=within) as command:
        command.process.wait()
        return command.output


def test_slurm_with_a_requeue(slurm, model, out, tmp_path):
    with model.start(
        tmp_path / "plain", "--steps", 5, within=[*slurm, "srun", "-N2", "-n4", "--mpi=pmix"]
    ) as job:
        assert job.finish().count("Training") == 1
    matches(figures_of(tmp_path / "plain"), model.alone(5))
    assert len(status_of(tmp_path / "plain")["workers"]) == 4

    config = tmp_path / "job.toml"
    config.write_text("steps = 1_000_000_000\n")
    log = tmp_path / "slurm.log"
    flags = [*model.train[1:], "--out", out, "--config", config]
    number = run(
        slurm, "sbatch", "--parsable", "-o", log, ROOT / "deploy/train.sbatch", *flags
    ).strip()
    wait_until(lambda: steps_of(out), "a step")
    assert len(status_of(out, slurm)["workers"]) == 2
    run(slurm, "scancel", "--signal=USR1", number)
    (saved,) = wait_until(lambda: checkpoints_of(out), "the checkpoint")
    config.write_text(f"steps = {saved + 5}\n")
    wait_until(lambda: run(slurm, "squeue", "-h") == "", "the job to end")
    assert "Stopped by SIGUSR1" in log.read_text()
    assert f"Resuming after step {saved}" in log.read_text()
    shown = run(slurm, "scontrol", "show", "job", number)
    assert "JobState=COMPLETED" in shown
    assert "Restarts=1" in shown
    assert "Comment=[failures: 0]" in shown
    matches(figures_of(out), model.alone(saved + 5))

    # Slurm cancels by SIGTERM to every process.
    with model.start(out, "--resume", within=[*slurm, "srun", "-N2"]) as job:
        resumed(job)
        job.wait_for(lambda: steps_of(out) > saved + 5, "a step")
        run(slurm, "scancel", "--user=root")
        wait_until(lambda: status_of(out, slurm)["state"] != "running", "the job to end")
        assert status_of(out, slurm)["state"] == "stopped", job.output
    assert max(checkpoints_of(out)) == steps_of(out)

    # A request to stop is not undone by a requeue.
    wait_until(lambda: run(slurm, "squeue", "-h") == "", "the job to end")
    config.write_text("steps = 1_000_000_000\n")
    before = steps_of(out)
    number = run(
        slurm, "sbatch", "--parsable", "-o", log, ROOT / "deploy/train.sbatch", *flags
    ).strip()
    wait_until(lambda: steps_of(out) > before, "a step")
    shardwright("stop", out, within=slurm)
    show = lambda: run(slurm, "scontrol", "show", "job", number)  # noqa: E731
    wait_until(lambda: re.search("JobState=(COMPLETED|FAILED)|Restarts=1", show()), "its end")
    assert "JobState=COMPLETED" in show()
    assert "Restarts=0" in show()
    assert status_of(out, slurm)["state"] == "stopped"


def test_mpirun_restarts_a_worker_in_its_task(model, out):
    with model.start(out, "--restarts", 1, "--save-every", 50, within=mpirun(3)) as job:
        job.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        os.kill(running(job, out)["workers"][2]["pid"], signal.SIGKILL)
        resumed(job)
        pids = [worker["pid"] for worker in running(job, out)["workers"]]
        job.process.send_signal(signal.SIGUSR1)
        assert "warning: rank 2" in job.finish(75)
    wait_until(lambda: not any(map(is_running, pids)), "the workers to end", 10)
    matches(figures_of(out), model.alone(steps_of(out)))


def test_every_task_hears_of_bad_input(model, out):
    assert "3 tasks, but the job has 4" in model.run(
        out, "--devices", 4, status=2, within=mpirun(3)
    )
    assert not out.exists()
    model.run(out, "--steps", 1)
    assert "already holds a run" in model.run(out, status=2, within=mpirun(2))


def test_local_keeps_tasks_apart(model, tmp_path):
    words = [PROGRAM, *model.train, "--local", "--devices", 2, "--steps", 2, "--out"]
    with Command(
        "sh", "-c", f'exec "$@" {tmp_path}/$OMPI_COMM_WORLD_RANK', "sh", *words, within=mpirun(2)
    ) as job:
        job.finish()
    assert figures_of(tmp_path / "0") == figures_of(tmp_path / "1") != []


def test_a_script_with_no_out_stays_in_its_task(model):
    code = f"""
import shardwright as sw
loss, = sw.load("{model.folder}/model.sw").outputs()
print(sw.launch(sw.plan(loss, sw.optim.SGD(), devices=2), "cpu"))
"""
    with Command(sys.executable, "-c", code, within=mpirun(2)) as job:
        printed = job.finish()
    assert printed.count("<Job of 2 cpu") == 2
    assert printed.count("a job of its own") == 1


def test_doctor_under_mpirun(tmp_path):
    printed = shardwright(
        "doctor", "--device", "cpu", "--json", "--folder", tmp_path, within=mpirun(3)
    )
    findings = json.loads(printed)
    assert findings["ok"]
    assert findings["hosts"][0]["ranks"] == [0, 1, 2]
    assert findings["all_reduce_bytes_per_s"] > 0
    assert list(tmp_path.iterdir()) == []
    broken = shardwright("doctor", "--device", "cpu", status=1, env={"SHARDWRIGHT_CC": "/absent"})
    assert "has no usable C compiler" in broken


def test_a_script_under_mpirun_stops_and_resumes(model, out):
    code = f"""
import sys
import shardwright as sw
loss, = sw.load("{model.folder}/model.sw").outputs()
plan = sw.plan(loss, sw.optim.AdamW(1e-3, (0.9, 0.95), weight_decay=0.1), clip_norm=1, devices=2)
data = sw.data.arrays({ {name: str(file) for name, file in model.files.items()} })
with sw.launch(plan, "cpu", out="{out}", resume=True, save_every=4, keep_last=2) as job:
    print("launched at", job.steps_done, flush=True)
    job.fit(data, int(sys.argv[1]), progress=False)
    print(job.checkpoint())
"""
    with Command(sys.executable, "-c", code, 10**9, within=mpirun(2)) as job:
        running(job, out, 10)
        assert "Saved step" in shardwright("save", out)
        assert "2 rank(s)" in shardwright("trace", out)
        shardwright("stop", out)
        assert job.finish(75).count("launched at 0") == 1
    saved = steps_of(out)
    with Command(sys.executable, "-c", code, 3, within=mpirun(2)) as job:
        printed = job.finish()
    assert f"launched at {saved}" in printed
    assert f"step-{saved + 3:08}" in printed
    assert len(checkpoints_of(out)) == 2
    assert status_of(out)["state"] == "done"
    matches(figures_of(out), model.alone(saved + 3))
