import copy

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import nn


def weights(y):
    parameters = y.graph.parameters()
    return {p.name: value for p, value in zip(parameters, sw.forward(parameters), strict=True)}


def test_layers_compute_their_definitions():
    ids = np.array([[0, 3, 1], [2, 2, 4]])
    model = nn.Sequential(
        embed=nn.Embedding(5, 4),
        norm=nn.LayerNorm(4),
        up=nn.Linear(4, 6),
        act=nn.ReLU(),
        rms=nn.RMSNorm(6),
    )
    y = model(sw.Graph().input("ids", (2, 3), "int64"))
    w = weights(y)
    assert list(w) == [name for name, _ in model.named_parameters()]
    assert list(w) == [
        "embed.weight",
        "norm.weight",
        "norm.bias",
        "up.weight",
        "up.bias",
        "rms.weight",
    ]
    x = w["embed.weight"][ids]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    x = np.maximum(x @ w["up.weight"].T + w["up.bias"], 0)
    close(sw.forward(y, {"ids": ids}), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5), 1e-5)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_computes_its_definition(masked):
    x, seen = normal(2, 5, 8), np.tri(5, dtype=bool)
    layer = nn.Attention(8, 4, 2, causal=not masked, bias=False)
    y = layer(sw.Graph().input("x", x.shape, "float64"), mask=seen if masked else None)
    w = weights(y)
    q, k, v = ((x @ w[f"{name}.weight"].T).reshape(2, 5, -1, 2) for name in "qkv")
    scores = np.exp(np.einsum("bshd,bthd->bhst", q, k.repeat(2, 2)) / np.sqrt(2)) * seen
    mixed = np.einsum("bhst,bthd->bshd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 2))
    y.graph.primitives("mix")[0].shard(
        ((1, 1, 4, 1), (1, 1, 2, 1), (1, 1, 2, 1), (1, 1))[: 3 + masked]
    )
    close(sw.forward(y, {"x": x}, devices=4), mixed.reshape(x.shape) @ w["out.weight"].T)


def test_marks_hold_for_a_whole_layer():
    block = nn.Sequential(
        up=nn.Linear(8, 64), act=nn.GELU(), drop=nn.Dropout(0.1), down=nn.Linear(64, 8)
    )
    model = nn.Sequential(blocks=nn.Sequential(copy.deepcopy(block) for _ in range(6)))
    loss = model(sw.Graph().input("x", (128, 8))).square().mean()
    for i, layer in enumerate(model.blocks):
        layer.set_stage(i // 3)
        layer.up.shard(((1, 1), (2, 1)))
    kept = sw.plan(loss, sw.optim.SGD(), devices=4)
    assert [bool(kept.boxes("blocks.3.down.bias", rank)) for rank in range(4)] == [
        False,
        False,
        True,
        True,
    ]
    assert kept.boxes("blocks.0.up.weight", 1) == [(slice(32, 64), slice(0, 8))]
    assert len(loss.graph.primitives("blocks.*.up")) == 6
    for layer in model.blocks:
        layer.recompute()
    lean = sw.plan(loss, sw.optim.SGD(), devices=4)
    assert lean.peak_bytes < kept.peak_bytes
    assert lean.verify({"x": normal(128, 8)})


def test_tied_and_frozen_parameters():
    model = nn.Sequential(
        embed=nn.Embedding(5, 4), mid=nn.Linear(4, 4).freeze(), head=nn.Linear(4, 5, bias=False)
    )
    model.head.weight = model.embed.weight
    loss = model(sw.Graph().input("ids", 3, "int32")).sum()
    with sw.launch(sw.plan(loss, sw.optim.SGD()), "cpu") as job:
        assert set(job.parameters()) == {"embed.weight", "mid.weight", "mid.bias"}
        assert set(job.gradients({"ids": [0, 1, 2]})) == {"embed.weight"}


def test_batch_norm_sees_the_whole_batch_and_keeps_statistics():
    x = normal(6, 3) * 2 + 1
    y = nn.BatchNorm(3, momentum=0.5)(sw.Graph().input("x", x.shape))
    with sw.launch(sw.plan([(y**3).sum(), y], sw.optim.SGD(0), devices=3), "cpu") as job:
        close(
            job.step({"x": x}, fetch=y).fetched[0], (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), 1e-5
        )
        mean, variance = x.mean(0) / 2, (1 + x.var(0, ddof=1)) / 2
        close(job.parameter("running_var"), variance, 1e-5)
        close(job.evaluate({"x": x}, y), (x - mean) / np.sqrt(variance + 1e-5), 1e-5)
    with pytest.raises(sw.PlanError, match=r"BatchNorm.*whole batch"):
        sw.plan((nn.BatchNorm(3)(y) ** 3).sum(), sw.optim.SGD(), num_micro_batches=2)
