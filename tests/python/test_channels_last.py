"""Networks whose activations lie channels-last, against PyTorch in float64."""

import pytest
import torch
from common import close, normal, sweep
from torch import nn
from torch.nn import functional as f

import shardwright as sw


class Blocks(nn.Module):
    """A block of each of MobileNet, ConvNeXt and a U-Net. Its last layer flattens an image."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.mobile = nn.Sequential(
            nn.Conv2d(8, 20, 1),
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(20, 20, 3, 2, groups=20),
            nn.GroupNorm(4, 20),
            nn.SiLU(),
            nn.Conv2d(20, 8, 1),
        )
        self.depthwise = nn.Conv2d(8, 8, 5, padding=2, groups=8, padding_mode="reflect")
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.up = nn.ConvTranspose2d(16, 4, 2, 2, groups=2)
        self.head = nn.Linear(4 * 4 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.mobile(x) + f.max_pool2d(x, 3, 2, 1)
        y = y + self.mlp(self.depthwise(y).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y = self.up(torch.cat([f.interpolate(y, scale_factor=2), x], 1))
        return self.head(f.avg_pool2d(y, 4).flatten(1)), y


class Sequence(nn.Module):
    """Convolutions over time between linear layers. With no batch norm, it can be pipelined."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.layers = nn.Sequential(
            nn.Conv1d(8, 8, 3, padding=1, groups=8),
            nn.Tanh(),
            nn.Conv1d(8, 16, 3, 2),
            nn.GroupNorm(2, 16),
            nn.Conv1d(16, 8, 1),
            nn.GELU(),
            nn.Conv1d(8, 8, 2, dilation=2),
        )

    def forward(self, x):
        y = self.layers(self.first(x).transpose(1, 2))
        return y.transpose(1, 2).softmax(-1), y


NETWORKS = {"blocks": (Blocks, (4, 3, 16, 16)), "sequence": (Sequence, (4, 21, 6))}
CASES = [
    "blocks dp=1",
    "blocks dp=3",
    "blocks tp=2",
    "blocks pp=2,num_micro_batches=1",
    "blocks dp=2,zero=3",
    "sequence dp=1",
    "sequence tp=2",
    "sequence tp=2,pp=2,num_micro_batches=2",
    "sequence pp=3,num_micro_batches=3",
    "sequence dp=2,recompute=full",
]
QUICK = ["blocks dp=1", "sequence tp=2,pp=2,num_micro_batches=2"]


@pytest.mark.parametrize("case", sweep(CASES, QUICK))
def test_results_and_gradients(case):
    name, parallel = case.split()
    kind, shape = NETWORKS[name]
    torch.manual_seed(0)
    module, x = kind().double(), torch.tensor(normal(*shape))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model = sw.from_torch(module, x)
    loss = sum((y * y).mean() for y in model.outputs)
    plan = sw.plan([loss, *model.outputs], sw.optim.SGD(), parallel=parallel, precision="fp64")
    feeds = {model.inputs[0].name: x.numpy()}
    with sw.launch(plan, "cpu") as job:
        gradients = job.gradients(feeds)
        results = job.step(feeds, fetch=list(model.outputs)).fetched
    expected = module(x)
    sum((y * y).mean() for y in expected).backward()
    for result, value in zip(results, expected, strict=True):
        close(result, value.detach().numpy(), 1e-10)
    for key, parameter in module.named_parameters():
        close(gradients[key], parameter.grad.numpy(), 1e-10)


@pytest.mark.parametrize("convolves", [False, True])
def test_wide_max_pools_pick_the_first_of_a_tie(convolves):
    x, dy = normal(2, 18, 9, 20).round(), normal(2, 18, 9, 10, seed=1)
    g = sw.Graph()
    image = g.parameter("x", x)
    if convolves:  # It changes only the order in memory.
        image = sw.ops.conv2d(
            image, g.constant(torch.ones(18, 1, 1, 1).double().numpy()), groups=18
        )
    y = sw.ops.max_pool2d(image, (5, 9), (1, 2), (2, 4))
    with sw.launch(sw.plan([(y * dy).sum(), y], sw.optim.SGD(), precision="fp64"), "cpu") as job:
        gradient, (result,) = job.gradients()["x"], job.step({}, fetch=[y]).fetched
    given = torch.tensor(x, requires_grad=True)
    expected = f.max_pool2d(given, (5, 9), (1, 2), (2, 4))
    expected.backward(torch.tensor(dy))
    close(result, expected.detach().numpy())
    close(gradient, given.grad.numpy())


def test_the_input_of_a_depthwise_convolution_is_not_saved():
    torch.manual_seed(0)
    shape, blocks = (4, 16, 128, 128), 6
    layers = [
        layer
        for _ in range(blocks)
        for layer in (
            nn.BatchNorm2d(16),
            nn.ReLU6(),
            nn.ZeroPad2d(1),
            nn.Conv2d(16, 16, 3, groups=16),
        )
    ]
    module, x = nn.Sequential(*layers).double(), torch.randn(shape, dtype=torch.float64)
    model = sw.from_torch(module, x)
    plan = sw.plan((model.outputs[0] ** 2).mean(), sw.optim.SGD(0.1), device="cpu")
    # One image a block and a few temporaries, where saving both would take two a block.
    assert plan.peak_bytes < (blocks + 5) * x.numel() * 8
    module(x).square().mean().backward()
    with sw.launch(plan) as job:
        gradients = job.gradients({"input": x})
    for name, parameter in module.named_parameters():
        torch.testing.assert_close(
            torch.tensor(gradients[name]), parameter.grad, atol=1e-11, rtol=0
        )
