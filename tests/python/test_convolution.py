"""Sizes that span the CPU kernels' blocks, and the layers, against PyTorch."""

import pytest
import torch
from common import close, normal

import shardwright as sw
from shardwright import nn

CASES = [
    ("Conv2d", (3, 40, 17, 19), (40, 36, 3), {"padding": 1}),
    ("Conv2d", (70, 32, 9, 10), (32, 48, 3), {"padding": (0, 2), "bias": False}),
    ("Conv2d", (2, 64, 12, 12), (64, 64, 3), {"padding": "same", "groups": 2}),
    ("Conv2d", (4, 6, 33, 30), (6, 8, 7), {"stride": 2, "padding": 3}),
    ("Conv2d", (2, 6, 9, 9), (6, 12, (2, 3)), {"padding": "same", "dilation": 3, "groups": 6}),
    ("Conv2d", (2, 31, 9, 19), (31, 31, 7), {"padding": 3, "groups": 31}),
    ("Conv2d", (2, 20, 8, 37), (20, 20, 3), {"stride": 2, "padding": 1, "groups": 20}),
    ("Conv2d", (2, 3, 20, 21), (3, 24, 4), {"stride": 4}),
    ("Conv1d", (1, 150, 600), (150, 20, 3), {"stride": 2, "dilation": 2, "padding": 3}),
    ("Conv3d", (2, 6, 4, 5, 11), (6, 9, 3), {"stride": (1, 2, 3), "padding": 2, "groups": 3}),
    ("Conv1d", (2, 300, 500), (300, 4, 1), {}),
    ("Conv3d", (2, 4, 7, 8, 9), (4, 6, (2, 3, 4)), {"stride": (2, 1, 3), "padding": 1}),
    ("ConvTranspose1d", (2, 4, 9), (4, 6, 3), {"stride": 3, "output_padding": 2, "groups": 2}),
    ("ConvTranspose2d", (4, 32, 10, 11), (32, 32, 3), {"padding": 1}),
    ("ConvTranspose3d", (2, 2, 3, 4, 5), (2, 4, 2), {"stride": 2}),
]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("layer", "shape", "sizes", "settings"), CASES)
def test_results_and_gradients(layer, shape, sizes, settings):
    g = sw.Graph()
    y = getattr(nn, layer)(*sizes, **settings)(g.parameter("x", normal(*shape)))
    dy = normal(*y.shape, seed=1)
    with sw.launch(sw.plan((y * dy).sum(), sw.optim.SGD(), precision="fp64"), "cpu") as job:
        result, gradients, weights = job.evaluate({}, y), job.gradients(), job.parameters()
    peer = getattr(torch.nn, layer)(*sizes, **settings).double()
    given = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    own = {name.split(".")[-1]: value for name, value in given.items() if name != "x"}
    expected = torch.func.functional_call(peer, own, given["x"], strict=True)
    expected.backward(torch.tensor(dy))
    close(result, expected.detach().numpy(), 1e-10)
    for name, value in given.items():
        close(gradients[name], value.grad.numpy(), 1e-10)


def test_winograd_rounds_little_in_float32():
    x, w = normal(2, 64, 16, 16).astype("float32"), normal(64, 64, 3, 3).astype("float32")
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1).numpy()
    got = sw.forward(sw.ops.conv2d(sw.Graph().constant(x), w, padding=1))
    assert abs(got - expected).max() < 1e-5 * abs(expected).max()


@pytest.mark.parametrize("counts", [((3, 1), (1, 1)), ((1, 3), (1, 3)), ((1, 1), (3, 1))])
@pytest.mark.parametrize("expansions", [None, {"dnn": "pure"}])
def test_the_batch_and_both_channels_can_be_sharded(counts, expansions):
    g = sw.Graph()
    conv = sw.ops.Conv(padding=1).shard(tuple((*pair, 1, 1) for pair in counts))
    y = conv(g.parameter("x", normal(4, 40, 12, 12)), g.parameter("w", normal(34, 40, 3, 3)))
    plan = sw.plan((y * y).mean(), sw.optim.SGD(), devices=3, expansions=expansions)
    assert plan.verify({}).error < 1e-12


def test_pools_and_bags():
    x, ids, table = normal(2, 3, 7, 45), [[0, 2, 2], [1, 4, 0]], normal(5, 3)
    g = sw.Graph()
    for layer, settings in (
        ("MaxPool", (3, 2, 1)),
        ("AvgPool", (5, 1, 2)),
        ("AdaptiveAvgPool", (3,)),
    ):
        expected = getattr(torch.nn, f"{layer}2d")(*settings)(torch.tensor(x))
        close(sw.forward(getattr(nn, layer)(*settings)(g.constant(x))), expected.numpy())
    bags = nn.EmbeddingBag(5, 3, mode="sum", init=table)(g.constant(ids))
    close(sw.forward(bags), table[ids].sum(1), 1e-6)
