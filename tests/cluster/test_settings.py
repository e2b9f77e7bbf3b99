"""The optimizer that the command makes, and the settings that a resume keeps."""

import shutil

import numpy as np
import pytest
from make_runs_v1 import FOLDER, LLAMA, ROWS, TOKENS, fit, normed_loss
from runs import checkpoints_of, figures_of, metrics_of, shardwright
from safetensors.numpy import load_file
from small import matches

import shardwright as sw
from shardwright import ops

SIZES = ["--seq", 12, "--global-batch", 4]


def train(out, *flags, **options):
    return shardwright("train", "--device", "cpu", "--out", out, *flags, **options)


def resume(out, *flags, **options):
    return shardwright("train", "--out", out, "--resume", *flags, **options)


def rates_of(out):
    return [line["lr"] for line in metrics_of(out)]


def saved(loss, folder):
    loss.graph.save(folder / "graph.sw", [loss])
    return ["--model", folder / "graph.sw", "--data", ROWS, "--precision", "fp64"]


def cut_back(out, step):
    for later in checkpoints_of(out):
        if later > step:
            shutil.rmtree(out / f"checkpoints/step-{later:08}")


def test_only_weights_decay_unless_all_are_to(tmp_path):
    """With no gradient to speak of, a step multiplies what decays by 1 - lr * weight_decay."""
    g = sw.Graph()
    shapes = {"a.weight": (6, 6), "b.weight": (6,), "a.bias": (6,), "norm[0]": (2, 3)}
    shapes |= {"norm0": (3, 1), "shift": (1, 1, 3), "temperature": (), "table": (2, 3)}
    p = {name: g.parameter(name, s, sw.init.ones(), dtype="float64") for name, s in shapes.items()}
    h = (g.input("x", (4, 6), "float64") @ p["a.weight"] + p["a.bias"]) * p["b.weight"]
    h = ops.LayerNorm(normalized_shape=(2, 3))(h.reshape(4, 2, 3) + p["table"], p["norm[0]"])
    loss = (((h + p["shift"]) @ p["norm0"] * p["temperature"]) ** 2).mean()
    flags = [*saved(loss, tmp_path), "--steps", 2, "--lr", 0.5, "--clip-norm", 1e-30]
    for more, decayed in ([], {"a.weight", "norm0", "table"}), (["--decay-all"], set(shapes)):
        out = tmp_path / f"run{len(more)}"
        train(out, *flags, *more)
        with sw.launch(sw.plan(loss, precision="fp64"), "cpu") as job:
            job.load(out, weights_only=True)
            for name, value in job.parameters().items():
                np.testing.assert_allclose(value, 0.95**2 if name in decayed else 1, err_msg=name)


def test_a_pretrained_model_keeps_its_gains_and_biases(out, tmp_path):
    flags = ["--model", LLAMA, "--data", TOKENS, *SIZES, "--steps", 1, "--clip-norm", 1e-30]
    printed = train(out, *flags, "--weight-decay", 5000)
    assert "2e-05 (the default for pretrained weights), constant" in printed
    assert "weight decay 5000 of all but norms' gains and biases" in printed
    shardwright("export", out, tmp_path / "tuned", "--dtype", "fp32")
    train(tmp_path / "still", *flags, "--lr", 0)
    shardwright("export", tmp_path / "still", tmp_path / "first", "--dtype", "fp32")
    first = load_file(tmp_path / "first/model.safetensors")
    for name, value in load_file(tmp_path / "tuned/model.safetensors").items():
        is_spared = "norm" in name or name.endswith("bias")
        np.testing.assert_allclose(value, first[name] * (1 if is_spared else 0.9), 1e-6, 1e-12)


def test_the_rate_suits_the_weights(tmp_path):
    def given(name, gain=None, width=3, lora=lambda loss: loss):
        g = sw.Graph()
        x = g.input("x", (4, 6), "float64")
        x = x if gain is None else ops.rms_norm(x, g.parameter("gain", (6,), gain))
        (tmp_path / name).mkdir()
        loss = ((x @ g.parameter("w", (6, width), np.eye(6, width))) ** 2).mean()
        return saved(lora(loss), tmp_path / name)

    jobs = [
        (1e-3, ["--model", LLAMA / "config.json", "--data", TOKENS, *SIZES]),
        (1e-3, given("small")),
        (2e-5, given("large", width=170_000)),
        (1e-3, given("untrained", np.ones(6))),
        (2e-5, given("trained", np.linspace(0.9, 1.1, 6))),
        (2e-4, [*given("adapted"), "--lora-rank", 1]),
        (2e-4, given("with-adapters", lora=sw.LoRA(1))),
    ]
    for number, (rate, flags) in enumerate(jobs):
        train(tmp_path / str(number), *flags, "--steps", 1)
        assert rates_of(tmp_path / str(number)) == [rate]


def test_epochs_stand_for_steps(model, out, tmp_path):
    schedule = ["--lr-schedule", "linear", "--warmup-steps", 1]
    printed = model.run(out, "--epochs", 1.5, *schedule, "--devices", 2)
    # 1.5 passes over 30 samples are 3.75 batches of 12.
    np.testing.assert_allclose(rates_of(out), [1e-3, 1e-3, 2e-3 / 3, 1e-3 / 3])
    assert "Steps: 4, or 1.6 epochs of 30 samples" in printed
    assert "a 1-step warm-up, then a linear decay to 0 by the end of step 4" in printed
    assert "Layout: 2 data-parallel replicas" in printed
    assert "not both" in model.run(tmp_path / "both", "--epochs", 1, "--steps", 2, status=2)
    (tmp_path / "job.toml").write_text("steps = 50")
    model.run(out, "--resume", "--config", tmp_path / "job.toml", "--epochs", 2)
    assert len(rates_of(out)) == 5


def test_a_resume_needs_no_other_flag(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TOKENS, "ids.npy")
    flags = ["--model", LLAMA, "--data", "ids.npy", "--val-data", "ids.npy", "--eval-every", 3]
    flags += [*SIZES, "--seed", 3, "--steps", 5, "--save-every", 2, "--parallel", "dp=2,pp=2"]
    flags += ["--lr-schedule", "cosine", "--warmup-steps", 1, "--clip-norm", 0.3]
    flags += ["--weight-decay", 0.4, "--precision", "fp64", "--dropout", 0.1, "--lora-rank", 2]
    flags += ["--lora-alpha", 3, "--lora-dropout", 0.2, "--lora-targets", "q_proj,up_proj"]
    train(out, *flags)
    keys = ("step", "loss", "grad_norm", "lr", "val_loss")
    expected = [[line.get(key) for key in keys] for line in metrics_of(out)]
    cut_back(out, 2)
    monkeypatch.chdir(out)
    printed = resume(out)
    assert [[line.get(key) for key in keys] for line in metrics_of(out)] == expected
    assert checkpoints_of(out) == [2, 4, 5]
    assert "Layout: 2 data-parallel replicas, each a pipeline of 2 stages" in printed
    assert "warning:" not in printed
    for change in (["--seq", 8], ["--global-batch", 2], ["--seed", 4], ["--lora-alpha", 4]):
        assert "--init-from" in resume(out, *change, status=2)


def test_a_change_is_a_warning_with_both_values(model, out, tmp_path):
    model.run(out, "--steps", 1, "--lr", 0.01)
    assert "warning:" not in resume(out, "--steps", 2)
    (tmp_path / "job.toml").write_text('lr_schedule = "linear"')
    printed = resume(out, "--steps", 3, "--config", tmp_path / "job.toml")
    assert "it has lr_schedule=constant, and this job has lr_schedule=linear" in printed
    printed = resume(out, "--steps", 5, "--devices", 2)
    assert "it has schedule_steps=3, and this job has schedule_steps=5" in printed
    assert "stretched" in printed
    assert printed.count("warning:") == 1
    np.testing.assert_allclose(rates_of(out), [0.01, 0.01, 0.01 / 3, 0.004, 0.002])
    assert "no checkpoint that names one" in resume(tmp_path / "none", status=2)


def test_a_new_run_starts_from_the_settings_of_its_source(model, out, tmp_path):
    model.run(out, "--steps", 2, "--lr", 0.01)
    printed = shardwright("train", "--init-from", out, "--out", tmp_path / "next", "--steps", 1)
    assert "0.01 (the checkpoint's)" in printed
    assert rates_of(tmp_path / "next") == [0.01]


def test_a_script_and_the_command_continue_each_other(out, tmp_path, capfd):
    groups = {"gain": {"weight_decay": 0, "lr": sw.lr.linear(0.2, steps=9)}}
    optimizer = sw.optim.SGD(
        sw.lr.cosine(0.1, steps=6, floor=0.01), 0.9, weight_decay=0.3, groups=groups
    )
    fit(tmp_path / "straight", 6, optimizer, clip_norm=0.5)
    fit(out, 2, optimizer, clip_norm=0.5)
    assert "warning:" not in resume(out, *saved(normed_loss(), tmp_path), "--device", "cpu")
    matches(figures_of(out), figures_of(tmp_path / "straight"))

    capfd.readouterr()
    fit(out, 7, optimizer, clip_norm=0.5)
    assert "warning:" not in capfd.readouterr().err
    fit(out, 8, sw.optim.SGD(sw.lr.cosine(0.1, steps=8, floor=0.01), 0.9, weight_decay=0.3))
    printed = capfd.readouterr().err
    assert "it has clip_norm=0.5, and this job has clip_norm=1" in printed
    assert "it has schedule_steps=6, and this job has schedule_steps=8" in printed
    assert "and this job has groups=[]" in printed
    with pytest.raises(ValueError, match="another batch size"):
        fit(out, 9, optimizer, batch=2)


def test_the_command_resumes_a_group_with_an_optimizer_of_its_own(out, tmp_path):
    own = {"optimizer": sw.optim.AdamW(0.02, betas=(0.5, 0.75)), "eps": 1e-3}
    optimizer = sw.optim.SGD(sw.lr.linear(0.1, steps=4), groups={"bias": own})
    fit(tmp_path / "straight", 4, optimizer)
    fit(out, 2, optimizer)
    assert "warning:" not in resume(out, *saved(normed_loss(), tmp_path), "--device", "cpu")
    matches(figures_of(out), figures_of(tmp_path / "straight"))


def test_a_run_of_version_one_keeps_its_rate_and_its_decay_of_norms(out):
    shutil.copytree(FOLDER / "command", out)
    expected = figures_of(out)
    printed = resume(out, "--model", LLAMA, "--data", TOKENS, "--device", "cpu", "--save-every", 5)
    assert "warning:" not in printed
    np.testing.assert_allclose(figures_of(out), expected, rtol=1e-5)
    cut_back(out, 5)
    printed = resume(out)
    assert "Resuming after step 5" in printed
    assert "weight decay 0.5 of every trained parameter" in printed
    np.testing.assert_allclose(figures_of(out), expected, rtol=1e-5)


@pytest.mark.parametrize("by_command", [False, True])
def test_a_scripts_run_of_version_one_goes_on_as_it_did(out, tmp_path, by_command):
    shutil.copytree(FOLDER / "python", out)
    expected = figures_of(out)
    if by_command:
        resume(out, *saved(normed_loss(), tmp_path), "--device", "cpu", "--steps", 5)
        resume(out, "--steps", 8)
    else:
        fit(out, 8)
    matches(figures_of(out), expected)
    assert checkpoints_of(out)[0] == 3


def test_a_resume_with_a_list_that_names_no_degree_keeps_its_devices(out):
    train(out, "--model", LLAMA, "--data", TOKENS, "--devices", 2, "--steps", 1)
    printed = resume(out, "--parallel", "zero=1", "--steps", 2)
    assert "Layout: 2 data-parallel replicas" in printed


def test_a_saved_plan_of_version_one_serves_the_new_optimizer(out):
    flags = ["--model", LLAMA, "--data", TOKENS, "--plan", FOLDER / "llama.plan", "--steps", 1]
    assert "of all but norms' gains and biases" in train(out, *flags)
    printed = resume(out, "--steps", 2)
    assert "Layout: 2 data-parallel replicas" in printed
    assert "warning:" not in printed
