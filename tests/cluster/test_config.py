"""--config, and the files under deploy/."""

import json

import kubernetes_validate
import pytest
import yaml
from runs import ROOT, Command, checkpoints_of, figures_of, shardwright, status_of


def test_a_file_holds_any_flag_and_the_command_line_wins(model, out, tmp_path):
    lines = [
        "\ufeff# A job.",
        f"Model = '{tmp_path}/model.sw'",
        f"data = ['x={model.files['x']}', 'y={model.files['y']}']",
        "",
        "steps = 1_000",
        "lr = 2e-2",
        "device = 'CPU'",
        "precision = 'fp64'",
        "parallel = { dp = 2, num_micro_batches = 3 }",
        "[run]",
        f"out = '{out}'",
        "save_every = 2",
        "keep-last = 2",
        "resume = true",
        "tls = false",
    ]
    config = tmp_path / "job.toml"
    config.write_bytes("\r\n".join(lines).encode())
    shardwright("train", "--steps", 5, "--config", config)
    assert figures_of(out) == model.alone(5, "--lr", 0.02, "--parallel", "dp=2,num_micro_batches=3")
    assert checkpoints_of(out) == [4, 5]
    assert not (out / "tls.crt").exists()
    shardwright("train", "--config", config, "--steps", 6, *model.train[-3:])
    assert status_of(out)["step"] == 6
    assert json.loads(shardwright("plan", "--config", config, "--json"))["devices"] == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("steps = ", "parsing"),
        ("stepz = 3", '"stepz" is not a flag'),
        ("config = 'job.toml'", "is not a flag"),
        ("steps = 0", "--steps takes a whole number"),
        ("steps = 1.5", "--steps takes a whole number"),
        ("steps = [1, 2]", "takes one value"),
        ("lr = nan", "--lr takes a finite number"),
        ("lr = 1979-05-27", "a value is a string"),
        ("resume = 'maybe'", "true or false"),
        ("memory = 'lots'", "--memory"),
        ("hang_timeout = 0", "from 1 to"),
        ("parallel = 'zp=2'", "zp"),
        ("model = 'gpt5'", "gpt5"),
        ("data = ['absent.txt']", "absent.txt"),
        ("a.b.c = 1", "a value is a string"),
        ("Seq = 9", "seq is also set"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "at most 1000 dots", id="deep key"),
        pytest.param("a = " + "[" * 100_000, "nested", id="deep list"),
    ],
)
def test_a_bad_line_is_named(tmp_path, out, line, cause):
    config = tmp_path / "job.toml"
    config.write_text(f"seq = 8\r\n\r\n{line}\r\n")
    model = [] if line.startswith("model") else ["--model", "gpt2-mini"]
    printed = shardwright("train", *model, "--config", config, "--out", out, status=2)
    assert f"{config}:3" in printed
    assert cause in printed
    assert printed.count("\n") == 1
    assert not out.exists()


def test_a_bad_hostfile_is_named(model, out, tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slot=2\n")
    assert "hosts:2: " in model.run(out, "--hostfile", tmp_path / "hosts", status=2)
    assert not out.exists()


def test_the_manifests_suit_kubernetes_and_the_command(tmp_path):
    service, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    for resource in (service, job):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["subdomain"] == service["metadata"]["name"]
    tasks = int(container["env"][0]["value"])
    assert tasks == job["spec"]["completions"] == job["spec"]["parallelism"]
    words = [
        str(ROOT / "deploy" / word) if word == "job.toml" else word for word in container["args"]
    ]
    devices = int(words[words.index("--devices") + 1])
    assert devices == tasks * container["resources"]["limits"]["nvidia.com/gpu"]
    assert words[words.index("--device") + 1] == "cuda"
    # A mount that is late gives status 2, like bad input, so no status may end the Job for good.
    assert {rule["action"] for rule in job["spec"]["podFailurePolicy"]["rules"]} == {"Ignore"}
    # Every flag is taken, and the job is planned, before its data is missed.
    assert "data/train.bin" in shardwright(*words, "--out", tmp_path / "run", status=2)


def test_the_sbatch_script_requeues_all_but_the_fourth_failure_in_a_row(tmp_path):
    """Slurm's commands are scripts here. test_tasks.py has a requeue under the real ones."""
    (tmp_path / "comment").write_text("mine")
    for name, script in {
        "srun": 'echo "$@"; exit $STATUS',
        "squeue": "cat $COMMENT",
        "scontrol": '[ $1 = update ] && printf %s "${3#Comment=}" >$COMMENT || echo $1',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def is_requeued(status):
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": 7, "STATUS": status}
        env["COMMENT"] = tmp_path / "comment"
        with Command("bash", ROOT / "deploy/train.sbatch", env=env) as script:
            printed = script.finish(status)
        assert "--device cuda" in printed
        return "requeue" in printed

    assert not is_requeued(0)
    assert all(map(is_requeued, [1, 2, 1, 75, 75, 1, 1, 2]))
    assert not is_requeued(1)
    assert (tmp_path / "comment").read_text().startswith("mine")
