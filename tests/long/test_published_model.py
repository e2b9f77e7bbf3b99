"""A published model's fine-tuning on two fake GPUs. It downloads 270 MB, once."""

import numpy as np
import torch
from chat import FineTune, expect_like
from runs import shardwright
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_three_steps_match_the_cpu_and_the_export_loads(tmp_path):
    job = FineTune(tmp_path, MODEL, lr=2e-5)
    out = tmp_path / "run"
    job.run(out, "--devices", 2, "--steps", 3, seconds=1800)
    reference = job.on_cpu(3)
    expect_like(out, reference)

    def weights_of(model):
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return torch.nn.utils.parameters_to_vector(loaded.parameters()).detach().numpy()

    def change_in(run):
        folder = tmp_path / f"{run.name}-export"
        shardwright("export", run, folder, "--dtype", "fp32")
        return weights_of(folder) - weights_of(MODEL)

    # Adam's first steps follow a gradient's sign, which rounding flips where it is near zero.
    ours, expected = change_in(out), change_in(reference)
    assert np.linalg.norm(ours - expected) < 0.3 * np.linalg.norm(expected)
