"""A file trains as the module that it came from, or is refused with what would settle it."""

import copy
import warnings

import onnx
import pytest
import torch
from common import close, normal, sweep
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional as f

import shardwright as sw

X = torch.tensor(normal(8, 3, 4)).float()
RECORDED = {"optimize": False}
OPTIMIZED = {}
LEGACY = {"dynamo": False}
LEGACY_TRAINING = LEGACY | {"training": torch.onnx.TrainingMode.TRAINING}


class FreshNorms(nn.Sequential):
    """Its norms begin equal, and one of them runs twice."""

    def __init__(self):
        first, second = nn.LayerNorm(4), nn.LayerNorm(4)
        super().__init__(nn.Linear(4, 4), first, nn.Linear(4, 4), second, nn.Tanh(), first)


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.register_buffer("mean", torch.rand(4))
        self.register_buffer("basis", torch.rand(4, 4))

    def forward(self, x):
        return self.linear((x.flatten(0, 1) - self.mean) @ self.basis.T).sin() + self.offset


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.table((x > 0).sum(-1)).tanh())


class EqualLayers(nn.Sequential):
    def __init__(self):
        layer = nn.Linear(4, 4, bias=False)
        super().__init__(layer, nn.Tanh(), copy.deepcopy(layer))


class BatchNorms(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4))


class FakeQuantised(nn.Module):
    """Both ranges are narrow enough to saturate."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        weight = torch.fake_quantize_per_tensor_affine(self.first.weight, 2**-8, 0, 0, 255)
        h = f.linear(x, weight, self.first.bias)
        return self.second(torch.fake_quantize_per_tensor_affine(h, 2**-8, 0, -128, 127))


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        y = super().forward(x - self.average)
        self.average.lerp_(x.mean((0, 1)), 0.1)
        return y


def exported(module, folder, how):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = folder / "model.onnx"
        torch.onnx.export(module, X, path, input_names=["x"], verbose=False, **how)
    return path


def plan_of(model, target=0.3):
    return sw.plan(((model.outputs[0] - target) ** 2).mean(), sw.optim.SGD(0.3))


def check_training(module, model, folder):
    """The losses of three steps, and then what the file that is written back computes."""
    target = torch.tensor(normal(*model.outputs[0].shape, seed=1)).float()
    optimizer = torch.optim.SGD(module.parameters(), 0.3)
    with sw.launch(plan_of(model, target.numpy()), "cpu") as job:
        for _ in range(3):
            optimizer.zero_grad()
            loss = f.mse_loss(module(X), target)
            loss.backward()
            optimizer.step()
            close(job.step({"x": X}).loss, loss.item(), 1e-5)
        model.save(folder / "trained.onnx", job.parameters())
    onnx.checker.check_model(folder / "trained.onnx")
    again = sw.onnx.load(folder / "trained.onnx")
    close(sw.forward(again.outputs[0], {"x": X}), module.eval()(X).detach().numpy(), 1e-4)


# Each has the module, the exporter's arguments and, if the file leaves doubt, the refusal's words
# and the arguments that settle it. With no such arguments, the module's training is lost for good.
EXPORTS = {
    "equal norms": (FreshNorms, LEGACY, None, {}),
    "equal norms, optimized": (FreshNorms, OPTIMIZED, None, {}),
    "recorded buffers": (Buffers, RECORDED, None, {}),
    "unmarked buffers": (
        Buffers,
        LEGACY,
        r'trainable=.*frozen=.*"offset", "mean", "onnx::MatMul_\d+"\n',
        {"trainable": "offset", "frozen": ["mean", "onnx::MatMul_*"]},
    ),
    "a recorded tie": (TiedHead, OPTIMIZED, None, {}),
    "an open tie": (TiedHead, LEGACY, r'tied=.*untied=.*"table.weight"', {"tied": "table.*"}),
    "equal layers": (EqualLayers, LEGACY, r"tied=.*untied=.*onnx::MatMul", {"untied": "*"}),
    "batch norms": (BatchNorms, RECORDED, None, {}),
    "batch norms, legacy": (BatchNorms, LEGACY_TRAINING, None, {}),
    "a folded norm": (BatchNorms, OPTIMIZED, r'batch norm.*"0.weight", "0.bias"', None),
    "a folded norm, legacy": (BatchNorms, LEGACY, r'batch norm.*"onnx::Conv_', None),
    "quantise pairs": (FakeQuantised, LEGACY, None, {}),
    "a written buffer": (Averaging, RECORDED, r'wrote in each step.*frozen=.*"average"', None),
}


@pytest.mark.parametrize(
    "name",
    sweep(
        EXPORTS,
        quick=[
            "equal norms",
            "unmarked buffers",
            "an open tie",
            "batch norms",
            "a folded norm, legacy",
        ],
    ),
)
def test_a_file_trains_as_its_module_or_is_refused(name, tmp_path):
    make, how, refusal, settled = EXPORTS[name]
    torch.manual_seed(0)
    module = make()
    path = exported(module, tmp_path, how)
    if refusal:
        model = sw.onnx.load(path)
        with pytest.raises(sw.PlanError, match=refusal):
            plan_of(model)
        expected = copy.deepcopy(module).eval()(X).detach().numpy()
        close(sw.forward(model.outputs[0], {"x": X}), expected, 1e-5)
    if settled is not None:
        check_training(module, sw.onnx.load(path, **settled), tmp_path)


class Dropouts(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        h, p = super().forward(x)[None], 0.5 * self.training
        return f.dropout(h, 0.5, self.training), f.scaled_dot_product_attention(h, h, h, None, p)


def test_dropout_trains_but_is_written_back_off(tmp_path):
    module, path = Dropouts(), tmp_path / "trained.onnx"
    sw.onnx.load(exported(module, tmp_path, RECORDED)).save(path)
    expected = [y.detach().numpy() for y in module.eval()(X)]
    close(ReferenceEvaluator(onnx.load(path)).run(None, {"x": X.numpy()}), expected, 1e-5)
    model = sw.onnx.load(path)
    with sw.launch(sw.plan([model.outputs[0].sum(), *model.outputs], sw.optim.SGD()), "cpu") as job:
        plain, attended = job.step({"x": X}, fetch=model.outputs).fetched
    assert 0.3 < (plain == 0).mean() < 0.7
    assert abs(attended - expected[1]).max() > 0.1
