"""A setting that would have no effect is refused in a call, and dropped from a stored graph."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as f

import shardwright as sw
from shardwright import ops

FEEDS = {
    "x": np.random.default_rng(0).normal(size=(2, 4, 3, 5)),
    "soft": np.random.default_rng(1).dirichlet(np.ones(5), (2, 4, 3)),
    "ids": np.arange(24).reshape(2, 4, 3) % 5,
}
# Each is called with `ops`, and with PyTorch's functions, on a graph's inputs or on tensors.
CALLS = {
    "align_corners": lambda m, x, _: m.interpolate(x, (5, 7), mode="nearest", align_corners=True),
    "antialias": lambda m, x, _: m.interpolate(x, (2, 2), mode="area", antialias=True),
    "value": lambda m, x, _: m.pad(x, [1, 2, 0, 0], "reflect", 3.0),
    "ignore_index": lambda m, x, soft: m.cross_entropy(x, soft, ignore_index=0),
    "enable_gqa": lambda m, x, _: m.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], enable_gqa=False
    ),
}


def inputs():
    g = sw.Graph()
    return [g.input(name, value.shape, value.dtype) for name, value in FEEDS.items()]


@pytest.mark.parametrize("setting", CALLS)
def test_a_setting_with_no_effect_is_refused_as_in_pytorch(setting):
    with pytest.raises((ValueError, RuntimeError)):
        CALLS[setting](f, torch.tensor(FEEDS["x"]), torch.tensor(FEEDS["soft"]))
    with pytest.raises(ValueError, match=setting):
        CALLS[setting](ops, *inputs()[:2])


def test_a_mark_cannot_bring_such_a_setting_in():
    x, soft, _ = inputs()
    loss = ops.NLLLoss()
    y = loss(x, soft)
    loss.add_prim_attr("ignore_index", 1)
    with pytest.raises(sw.PlanError, match="ignore_index is 1"):
        sw.forward(y, FEEDS, device="cpu")


def test_a_stored_graph_with_such_settings_computes_what_it_did():
    """The file holds each of CALLS, as saved before they were refused.

    Its last two outputs are of one CrossEntropy, on "soft" and on "ids", which was then marked
    with add_prim_attr("ignore_index", 1).
    """
    graph = sw.load(Path(__file__).parent / "data/ignored-settings-v1.sw")
    x, soft, ids = map(torch.tensor, FEEDS.values())
    soft_loss = f.cross_entropy(x.flatten(0, 2), soft.flatten(0, 2))
    expected = [
        f.interpolate(x, (5, 7), mode="nearest"),
        f.interpolate(x, (2, 2), mode="area"),
        f.pad(x, [1, 2, 0, 0], "reflect"),
        soft_loss,
        f.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
        soft_loss,
        f.cross_entropy(x.flatten(0, 2), ids.flatten(), ignore_index=1),
    ]
    results = sw.forward(list(graph.outputs()), FEEDS, devices=2, device="cpu")
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
