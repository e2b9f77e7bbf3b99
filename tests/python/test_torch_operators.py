"""Imported operators give PyTorch's values and gradients where a plain formula would not."""

import copy
import math

import pytest
import torch
from common import normal, sweep
from torch import nn
from torch.nn import functional as f

import shardwright as sw


class Formulas(nn.Module):
    """Each function has its own copy of the point as a parameter, and so its own gradient."""

    def __init__(self, point, functions):
        super().__init__()
        self.functions = functions
        self.points = nn.ParameterList(point.clone() for _ in functions)

    def forward(self, one):
        pairs = zip(self.functions, self.points, strict=True)
        return [function(point * one) for function, point in pairs]


class InstanceNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True, momentum=0.3)

    def forward(self, x):
        return [self.norm(self.norm(x).exp())]


def doubles(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def at(point, *functions):
    return Formulas(point, functions), torch.ones((), dtype=point.dtype)


def resized(*size, **how):
    return lambda x: f.interpolate(x, *size, **how)


def classified(targets, **how):
    return lambda x: f.cross_entropy(x, targets, doubles(0.5, 1, 2, 3), label_smoothing=0.2, **how)


TWICE = torch.tensor([0, 0, 1, 1])
IDS, OFFSETS = torch.tensor([0, 3, 3, 1, 2]), torch.tensor([0, 2])
CLASSES = torch.tensor([[0, 3, 1], [2, 2, 1]])
TENTH = torch.tensor(0.1, dtype=torch.float64)
ZEROS_AND_TIES = doubles([0, 0, 1, 1, 2, 0, -1, 3], [2, 0, 1, 0, 2, -1, 1, 1], [1] * 8)

CASES = {
    "tails": lambda: at(
        doubles(-9, 0, 1, 2.5, 2.6, 3.8, 9, 25),
        lambda x: x.erfc().log(),
        lambda x: (x * math.inf).detach()[2:].erfc() + (x * 9)[2:].erfc(),
    ),
    "zeros and ties": lambda: at(
        ZEROS_AND_TIES,
        lambda x: x.fmod(2),
        lambda x: x[0].div(x[1], rounding_mode="trunc").nan_to_num(0, 0, 0) + x[2],
        lambda x: torch.xlogy(x[0], x[1].abs() + (x[0] != 0) + (x[1] == 0)),
        lambda x: torch.xlogy(x[0], (x[0] != 0) * 2.0),
        lambda x: torch.special.xlog1py(x[0], x[2]),
        lambda x: x.sinc(),
        lambda x: (x / 4).logit(0.25),
        lambda x: x.std(1),
        lambda x: torch.std_mean(x, 1)[0],
        lambda x: torch.atan2(x[0], x[1]),
        lambda x: torch.logaddexp(x[0], x[1]),
        lambda x: x[0].clamp(min=x[1]),
        lambda x: x[0].clamp(max=x[1]),
        lambda x: x[0].clamp(x[1], x[2]),
        lambda x: x.flip(()),
        lambda x: f.binary_cross_entropy(
            (x[0] > 0) + (x[0] - x[0].detach()), (x[1] > 0).double(), reduction="none"
        ),
    ),
    "repeated indices": lambda: at(
        doubles([1, 2, 0, 0], [1, 1, 2, 0]),
        lambda x: x[0].scatter_reduce(0, TWICE, x[1], "amax"),
        lambda x: x[0].scatter_reduce(0, TWICE, x[1], "amin", include_self=False),
        lambda x: x.index_reduce(1, TWICE, x.flip(0), "amin"),
        lambda x: x[0].index_put((TWICE,), x[1]),
        lambda x: x[0].scatter(0, TWICE, x[1]),
        lambda x: x.index_copy(1, TWICE, x.flip(0)),
        lambda x: f.embedding_bag(IDS, x.T, OFFSETS, mode="max"),
    ),
    "negative indices": lambda: at(
        torch.tensor(normal(4, 3)),
        lambda x: x.index_fill(1, torch.tensor([-1]), 2),
        lambda x: x.index_fill(-2, torch.tensor([-1, 3, 0]), 2),
        lambda x: x.index_fill(0, TWICE, x[1, 1]),
        lambda x: x.index_fill(0, x[0].argmax() - 4, 2),
        lambda x: f.embedding_bag(IDS, x, OFFSETS, padding_idx=-1),
        lambda x: torch.embedding_bag(x, IDS, OFFSETS, False, 1, False, None, False, -1)[0],
        lambda x: f.embedding(IDS, x, padding_idx=-1),
    ),
    "interpolation": lambda: at(
        torch.tensor(normal(1, 2, 4, 26)).float(),
        resized((3, 9), mode="bilinear", antialias=True, align_corners=True),
        resized((7, 9), mode="bicubic", antialias=True, align_corners=True),
        resized(scale_factor=(1.1, 1.02), mode="bicubic"),
        resized(scale_factor=(1.1, 1.5), mode="bicubic"),
        resized(scale_factor=(1.1, 1.02), mode="bilinear"),
        resized(scale_factor=(2.1, 1.02)),
        resized((4, 22)),
        resized(scale_factor=(2.1, 5)),
        resized((7, 11), mode="nearest-exact"),
    ),
    "class weights": lambda: at(
        torch.tensor(normal(2, 4, 3)),
        classified(CLASSES, ignore_index=1),
        classified(CLASSES, ignore_index=1, reduction="none"),
        lambda x: classified(x.flip(0).softmax(1))(x),
    ),
    "scalars of a wider type": lambda: at(
        torch.tensor([0.1, 0.2, 0.5, 1]),
        lambda x: x + (x > TENTH),
        lambda x: x + (TENTH == x),  # noqa: SIM300
        lambda x: x + (x > 0.1),
        lambda x: x.maximum(TENTH),
        lambda x: x.clamp(max=TENTH),
        lambda x: x + (x - TENTH).sign(),
        lambda x: x % TENTH + x.detach() // TENTH,
        lambda x: x + (x.long() + 2**24 == x * 2**24),
    ),
    "instance norms": lambda: (InstanceNorms().double(), torch.tensor(normal(4, 3, 5))),
}


@pytest.mark.parametrize("name", sweep(CASES, quick=["zeros and ties", "negative indices"]))
def test_values_gradients_and_state_are_pytorchs(name):
    module, x = CASES[name]()
    model = sw.from_torch(copy.deepcopy(module), x)
    expected = module(x)
    weights = [torch.tensor(normal(*y.shape, seed=1)).to(x.dtype) for y in expected]
    sum((y * w).sum() for y, w in zip(expected, weights, strict=True)).backward()
    loss = sum((y * w.numpy()).sum() for y, w in zip(model.outputs, weights, strict=True))
    is_double, feeds = x.dtype == torch.float64, {model.inputs[0].name: x}
    plan = sw.plan(
        [loss, *model.outputs], sw.optim.SGD(0), precision="fp64" if is_double else "fp32"
    )
    with sw.launch(plan, "cpu") as job:
        gradients = job.gradients(feeds)
        values = job.step(feeds, fetch=model.outputs).fetched
        state = model.state_dict(job.parameters())
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-11 if is_double else 2e-5)
    torch.testing.assert_close([torch.tensor(y) for y in values], expected, **tolerance)
    torch.testing.assert_close(
        {name: torch.tensor(gradient) for name, gradient in gradients.items()},
        {name: parameter.grad for name, parameter in module.named_parameters()},
        **tolerance,
    )
    torch.testing.assert_close(state, dict(module.state_dict()), **tolerance)
