"""A plan names its slow paths, with the node, the user's line, the cost and a remedy."""

import inspect
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from pretrained import run

import shardwright as sw
from shardwright import ops

BATCH, SEQ, HEADS, SIZE = 2, 1024, 4, 64
H100 = {"device": "cuda", "precision": "bf16-mixed"}


def layers(attend, count=3):
    g = sw.Graph()
    x = g.input("x", (BATCH, SEQ, HEADS, SIZE))
    for layer in range(count):
        x = attend(x @ g.parameter(f"w{layer}", (SIZE, SIZE), sw.init.normal(1)))
    return x.mean()


def slow_paths(loss, **options):
    return sw.plan(loss, sw.optim.SGD(), **options).slow_paths


def test_equal_layers_are_one_path_with_the_users_line():
    line = inspect.currentframe().f_lineno + 1
    loss = layers(lambda x: ops.attention(x, x, x, dropout_p=0.1))
    plan = sw.plan(loss, sw.optim.SGD(), **H100)
    (path,) = plan.slow_paths
    assert (path.kind, path.count) == ("blockwise_attention", 3)
    assert path.location == f"test_slow_paths.py:{line}"
    assert "dropout" in path.why
    assert "dropout to 0" in path.remedy
    fast = sw.plan(layers(lambda x: ops.attention(x, x, x)), sw.optim.SGD(), **H100)
    assert fast.slow_paths == []
    assert path.extra_seconds == pytest.approx(plan.step_seconds - fast.step_seconds, rel=0.2)
    assert str(path) in plan.explain()
    assert str(path) in str(plan)
    assert "<h2>Slow paths</h2>" in plan.to_html()
    assert not plan.warnings
    assert slow_paths(loss, device="cpu") == []


def test_float32_is_slow_only_on_a_gpu():
    loss = layers(ops.tanh)
    (path,) = slow_paths(loss, device="cuda")
    assert (path.kind, path.count) == ("float32_matmul", 3)
    assert path.extra_seconds > 0
    assert slow_paths(loss, device="cuda", precision="tf32") == []
    assert slow_paths(loss, device="cpu") == []


def test_a_dense_mask_costs_its_bytes_once():
    masks = {}

    def attend(x):
        if not masks:
            masks["fed"] = x.graph.input("mask", (BATCH, 1, SEQ, SEQ), "bool")
        return ops.attention(x, x, x, mask=masks["fed"])

    (path,) = slow_paths(layers(attend), device="cpu")
    assert (path.kind, path.count) == ("dense_attention_mask", 3)
    assert path.extra_bytes == BATCH * SEQ * SEQ


def test_a_softmax_that_is_not_recognised_costs_its_scores():
    def attend(x):
        x = x.transpose(1, 2)
        weights = ops.softmax(ops.sin(x @ x.transpose(2, 3)))
        return (weights @ x).transpose(1, 2)

    (path,) = slow_paths(layers(attend), device="cpu")
    assert (path.kind, path.count) == ("unrecognized_attention", 3)
    assert path.extra_bytes == 3 * BATCH * HEADS * SEQ * SEQ * 4


def test_a_frozen_weight_in_float32_is_named_under_mixed_precision():
    g = sw.Graph()
    x = g.input("x", (64, 512)) * g.parameter("scale", (512,), sw.init.ones())
    loss = (x @ g.parameter("w", np.ones((512, 512), np.float32), trainable=False)).square().mean()
    (path,) = slow_paths(loss, **H100)
    assert (path.kind, path.node, path.extra_bytes) == ("wide_frozen_weight", "w", 512 * 512 * 2)


def test_a_misaligned_matmul_is_named():
    g = sw.Graph()
    y = g.input("x", (33, 33)) @ g.parameter("w", (33, 33), sw.init.normal(1))
    (path,) = sw.plan(y, device="cuda", precision="tf32").slow_paths
    assert path.kind == "misaligned_matmul"
    assert "33 elements apart" in path.why


def test_the_command_lists_them():
    flags = ["plan", "--model", "gpt2-mini", "--device", "cuda", "--precision", "fp32"]
    paths = json.loads(run(*flags, "--json"))["slow_paths"]
    assert {path["kind"] for path in paths} == {"float32_matmul", "blockwise_attention"}
    text = run(*flags)
    for path in paths:
        assert path["extra_seconds"] > 0
        assert f'"{path["node"]}" and {path["count"] - 1} more like it: {path["why"]}' in text


def test_an_uneven_tensor_parallel_llama_has_none():
    flags = ["--model", "llama3-8b", "--cluster", "h100:1x8", "--devices", "6", "--seq", "8192"]
    flags += ["--parallel", "tp=6", "--global-batch", "1"]
    assert json.loads(run("plan", *flags, "--json"))["slow_paths"] == []


@pytest.mark.parametrize("name", ["gpt2-hf", "sft", "lora"])
def test_real_work_has_none_but_attentions_dropout(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "bench")])
    from real_workloads import REAL_WORKLOADS

    workload = REAL_WORKLOADS[name]
    (tmp_path / "config.json").write_text(json.dumps(workload.config))
    model = sw.models.from_pretrained(
        tmp_path / "config.json",
        batch=workload.batch,
        seq=workload.length,
        packed=workload.is_packed,
        lora=sw.LoRA(workload.lora_rank) if workload.lora_rank else None,
    )
    paths = sw.plan(model.loss, sw.optim.AdamW(), cluster="h100:1x1", **H100).slow_paths
    found = [(path.kind, "dropout" in path.why) for path in paths]
    assert found == ([("blockwise_attention", True)] if name == "gpt2-hf" else []), paths
