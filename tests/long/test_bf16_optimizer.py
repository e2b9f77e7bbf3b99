"""On real text, optimizer state in bfloat16 trains as well as in float32."""

import json
from pydoc_data.topics import topics

import numpy as np
from runs import PROGRAM, Command, metrics_of

SMALL_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "vocab_size": 256,
    "max_position_embeddings": 64,
}


def test_200_steps_end_within_one_percent_of_fp32(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_LLAMA))
    manual = tmp_path / "manual.txt"
    manual.write_text("".join(text for _, text in sorted(topics.items())))
    flags = ["--model", tmp_path / "config.json", "--data", manual, "--device", "cpu"]
    flags += ["--seq", 64, "--global-batch", 16, "--steps", 200]
    # This is the default rate. At 3e-3, two fp32 runs whose rates differ by 0.1% end 1% apart.
    flags += ["--lr", 1e-3, "--lr-schedule", "cosine", "--warmup-steps", 20]
    losses = {}
    for dtype in "fp32", "bf16":
        out = tmp_path / dtype
        with Command(PROGRAM, "train", *flags, "--optimizer-dtype", dtype, "--out", out) as job:
            job.process.wait(600)
            job.finish()
        losses[dtype] = np.array([line["loss"] for line in metrics_of(out)])
        print(f"{dtype}: from {losses[dtype][0]:.4f} to {losses[dtype][-1]:.4f}")
    assert losses["fp32"][-1] < losses["fp32"][0] / 2
    assert not np.array_equal(losses["bf16"], losses["fp32"])
    np.testing.assert_allclose(losses["bf16"][-10:], losses["fp32"][-10:], rtol=0.01)
