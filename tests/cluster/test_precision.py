"""`--precision tf32` and `--optimizer-dtype bf16`, through plans, run folders and resumes."""

import json

import numpy as np
import pytest
from runs import TEXT, figures_of, shardwright
from safetensors import safe_open
from small import Model, loss_of

import shardwright as sw


def planned(*flags):
    sizes = ["--model", "gpt2-124m", "--cluster", "h100:1x1", "--parallel", "recompute=none"]
    return json.loads(shardwright("plan", *sizes, "--global-batch", 4, *flags, "--json"))


def state_types(out, step):
    types = set()
    for file in (out / f"checkpoints/step-{step:08}").glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            types |= {tensors.get_slice(key).get_dtype() for key in tensors.keys() if ":exp" in key}  # noqa: SIM118
    return types


def test_tf32_is_predicted_quicker_and_its_mfu_is_of_its_own_peak(tmp_path):
    exact = planned("--precision", "fp32")
    rounded = planned("--precision", "tf32", "--save", tmp_path / "plan")
    assert rounded["tokens_per_s"] > 2 * exact["tokens_per_s"]
    peaks = [each["tokens_per_s"] / each["mfu"] for each in (exact, rounded)]
    assert peaks[1] / peaks[0] == pytest.approx(494.5 / 67, rel=1e-3)
    again = json.loads(shardwright("plan", "--plan", tmp_path / "plan", "--json"))
    assert again["precision"] == "tf32"


def test_tf32_on_a_cpu_is_fp32_and_a_resume_keeps_it(tmp_path):
    job = ["--model", "gpt2-mini", "--data", TEXT, "--global-batch", 2, "--seq", 8]
    job += ["--device", "cpu"]
    shardwright("train", *job, "--out", tmp_path / "exact", "--steps", 2)
    shardwright("train", *job, "--out", tmp_path / "run", "--steps", 1, "--precision", "tf32")
    assert " in tf32" in shardwright("train", "--out", tmp_path / "run", "--resume", "--steps", 2)
    np.testing.assert_array_equal(figures_of(tmp_path / "run"), figures_of(tmp_path / "exact"))


def test_bf16_state_resumes_bit_for_bit_and_converts(tmp_path):
    model = Model(tmp_path / "model")
    expected = model.alone(6, "--optimizer-dtype", "bf16")
    out = tmp_path / "run"
    model.run(out, "--steps", 3, "--optimizer-dtype", "bf16")
    model.run(out, "--steps", 6, "--resume")
    np.testing.assert_array_equal(figures_of(out), expected)
    assert state_types(out, 6) == {"BF16"}

    printed = model.run(out, "--steps", 7, "--resume", "--optimizer-dtype", "fp32")
    assert "a setting has changed since the checkpoint: it has optimizer_dtype" in printed
    assert state_types(out, 7) == {"F64"}
    model.run(tmp_path / "next", "--steps", 1, "--init-from", out, "--optimizer-dtype", "bf16")
    assert state_types(tmp_path / "next", 1) == {"BF16"}


def test_bf16_state_saves_four_bytes_a_parameter():
    def peak(dtype):
        g = sw.Graph()
        loss = (g.input("x", (2, 1024)) @ g.parameter("w", (1024, 1024), sw.init.zeros())).sum()
        return sw.plan(loss, sw.optim.AdamW(), device="cpu", optimizer_dtype=dtype).peak_bytes

    assert peak("fp32") - peak("bf16") == pytest.approx(4 * 1024 * 1024, rel=0.001)
    with pytest.raises(ValueError, match=r"optimizer_dtype.*bf16"):
        sw.plan(loss_of(), sw.optim.AdamW(), optimizer_dtype="fp16")
