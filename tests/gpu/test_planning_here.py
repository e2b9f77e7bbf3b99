"""A job with no --cluster is planned for this host's GPU, and runs as its plan counts."""

import json
import sys

from fake_gpus import logged, on_fake_gpus
from planning import write_config
from runs import TEXT, Command, figures_of, shardwright

SMALL_A100 = {"FAKE_GPU_MODEL": "a100", "FAKE_GPU_MEMORY_MIB": 3072}
WIDE_HEADS = """
import shardwright as sw

q = sw.Graph().parameter("q", (1, 128, 1, 256), init=sw.init.normal(1))
loss = sw.ops.attention(q, q, q).mean()
plan = sw.plan(loss, sw.optim.SGD(), device="cuda", precision="bf16-mixed")
print(*(path.why for path in plan.slow_paths))
"""


def tiny_gpt(folder, width=32, heads=2):
    config = write_config(
        folder, model_type="gpt2", n_layer=1, n_embd=width, n_head=heads, vocab_size=256
    )
    return ["--model", config, "--seq", 8, "--dropout", 0]


def plan(*words, env=None):
    return json.loads(shardwright("plan", *words, "--json", within=on_fake_gpus(1), env=env))


def test_heads_that_the_gpu_has_no_gradient_for_are_a_slow_path(tmp_path):
    job = tiny_gpt(tmp_path, width=256, heads=1)
    assert plan(*job)["slow_paths"] == []
    assert "up to 128" in plan(*job, env=SMALL_A100)["slow_paths"][0]["why"]
    assert plan(*job, "--cluster", "h100:1x1", env=SMALL_A100)["slow_paths"] == []
    for env, warns in [({}, False), (SMALL_A100, True)]:
        with Command(sys.executable, "-c", WIDE_HEADS, within=on_fake_gpus(1), env=env) as script:
            assert ("up to 128" in script.finish()) == warns


def test_a_job_that_the_gpu_cannot_hold_is_refused(tmp_path, out):
    # Its 200 million weights take 16 bytes each.
    job = [*tiny_gpt(tmp_path, width=4096, heads=32), "--parallel", "dp=1"]
    assert plan(*job)["fits"]
    job += ["--data", TEXT, "--out", out]
    refusal = shardwright("train", *job, status=2, within=on_fake_gpus(1), env=SMALL_A100)
    assert "A100" in refusal
    assert "has 3.0 GiB" in refusal


def test_the_planned_graphs_are_recorded_and_separate_buffers_change_nothing(tmp_path):
    job = [*tiny_gpt(tmp_path), "--global-batch", 10, "--parallel", "num_micro_batches=10"]

    def train(name, **env):
        words = [*job, "--data", TEXT, "--steps", 3, "--out", tmp_path / name]
        shardwright("train", *words, within=on_fake_gpus(1), env=env)
        return figures_of(tmp_path / name)

    log = tmp_path / "log"
    assert train("together", FAKE_GPU_LOG=log) == train("apart", SHARDWRIGHT_SEPARATE_BUFFERS=1)
    planned = plan(*job)["cuda_graphs"]
    nodes = [int(count) for (count,) in logged(log, "graph", "instantiate")]
    assert len(nodes) == planned["count"]
    # The reserve has 16 KiB for a launch, and a node takes about 10 KB.
    assert planned["launches"] <= sum(nodes) <= 1.6 * planned["launches"]
