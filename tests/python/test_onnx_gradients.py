"""Gradients that ONNX's operators lack are restored or refused, if the file has a trace of them."""

import warnings

import pytest
import torch
from common import close, normal
from torch import nn
from torch.nn import functional as f

import shardwright as sw

X = torch.tensor(normal(8, 4)).float()
RECORDED = {"optimize": False}
OPTIMIZED = {}
LEGACY = {"dynamo": False}


class Square(torch.autograd.Function):
    """Its backward is that of its operator."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * context.saved_tensors[0] * grad


class Step(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return (x > 0).float()

    @staticmethod
    def backward(_, grad):
        return grad


class Inherited(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Around(nn.Module):
    """Applies `middle` between two layers, with two more for it to use."""

    def __init__(self, middle, **table):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.other, self.last = nn.Linear(4, 4), Inherited(4, 4), nn.Linear(4, 4)
        self.table, self.middle = nn.Embedding(5, 4, **table), middle
        nn.init.normal_(self.table.weight)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def look_up(m, h):
    return m.table((h > 0).sum(-1)) * h


def detaches(m, h):
    rounded = h + (h.round() - h).detach()
    centred = h - h.detach()
    return m.other(h.sin().detach()) * rounded + centred + h.detach().exp()


def shared_cosine(_, h):
    fixed = h.detach().cos()
    return fixed * 2 + h.cos()


class WritesThroughDetach(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.detach().mul_(3)
        return y


def teacher(m, h):
    with torch.no_grad():
        target = m.other(h).tanh()
    return target * h


def full_precision(m, h):
    with torch.autocast("cpu", enabled=False):
        y = m.other(h).tanh()
    return y * h


def harmless(m, h):
    """No gradient could leave its blocks, and its other `forward`s are those of modules."""
    with torch.no_grad():
        ids = m.last(h).argmax(-1)
    with torch.no_grad():
        angles = torch.arange(4.0).cos()
    return nn.Tanh()(m.other(h)) * angles + m.table(ids)


square = Square.apply


def exported(module, folder, how):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = folder / "model.onnx"
        torch.onnx.export(module, X, path, input_names=["x"], verbose=False, **how)
    return path


def plan_of(model):
    return sw.plan(sum(((y - 0.3) ** 2).mean() for y in model.outputs), sw.optim.SGD(0.2))


def check_training(module, model):
    optimizer = torch.optim.SGD(module.parameters(), 0.2)
    with sw.launch(plan_of(model), "cpu") as job:
        for _ in range(3):
            optimizer.zero_grad()
            outputs = module(X)
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            loss = sum(((y - 0.3) ** 2).mean() for y in outputs)
            loss.backward()
            optimizer.step()
            close(job.step({"x": X}).loss, loss.item(), 1e-5)


def check_refusal(path, refusal):
    with pytest.raises(sw.PlanError, match=refusal):
        plan_of(sw.onnx.load(path))


class DetachedOutput(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.detach(), y.cos()


class Positions(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        angles = torch.arange(8.0)[:, None] / torch.tensor([1, 100])
        self.places = nn.Embedding.from_pretrained(torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, x):
        return f.linear(x + self.places.weight, self.weight, self.bias)


BLOCK = (
    r'no_grad.*detached=.*differentiable=.*: "node_tanh" \(read at test_onnx_gradients.py:\d+\)\n'
)
# Each has the module and, if the file leaves doubt, the refusal's words and the arguments that
# settle it. With no such arguments, the module's training is lost for good.
SOURCES = {
    "padding_idx": (lambda: Around(look_up, padding_idx=2), None, {}),
    "detach": (lambda: Around(detaches), None, {}),
    "a detached output": (lambda: DetachedOutput(4, 4), None, {}),
    "harmless blocks": (lambda: Around(harmless), None, {}),
    "no_grad": (lambda: Around(teacher), BLOCK, {"detached": "node_tanh"}),
    "autocast": (lambda: Around(full_precision), BLOCK, {"differentiable": "node_tanh"}),
    "a function": (
        lambda: Around(lambda _, h: square(h)),
        r'autograd.Function.*differentiable=.*"node_mul"',
        {"differentiable": "node_mul"},
    ),
    "a step function": (lambda: Around(lambda _, h: Step.apply(h)), "autograd.Function", None),
    "a write": (lambda: WritesThroughDetach(4, 4), "write through detach", None),
    "by frequency": (lambda: Around(look_up, scale_grad_by_freq=True), "by_freq.*embedding", None),
    "sinusoids": (Positions, r'sines.*frozen=.*"places.weight"', {"frozen": "places.*"}),
}
ALSO_OPTIMIZED = ["padding_idx", "detach", "a detached output", "no_grad", "a function", "a write"]


@pytest.mark.parametrize(
    ("name", "optimize"),
    [(name, False) for name in SOURCES] + [(name, True) for name in ALSO_OPTIMIZED],
)
def test_a_recorded_gradient_is_restored_or_refused(name, optimize, tmp_path):
    make, refusal, settled = SOURCES[name]
    torch.manual_seed(0)
    module = make()
    path = exported(module, tmp_path, OPTIMIZED if optimize else RECORDED)
    if refusal:
        check_refusal(path, refusal)
    if settled is not None:
        check_training(module, sw.onnx.load(path, **settled))


def test_what_the_other_exports_lose_is_refused_or_can_be_named(tmp_path):
    module = Around(shared_cosine)
    check_refusal(exported(module, tmp_path, OPTIMIZED), r'optimizer has hidden.*"node_cos"')
    check_training(module, sw.onnx.load(exported(module, tmp_path, RECORDED)))
    check_refusal(exported(Positions(), tmp_path, LEGACY), "sines")
    module = Around(teacher)
    path = exported(module, tmp_path, LEGACY)
    check_training(module, sw.onnx.load(path, detached="/Tanh"))
    with pytest.raises(ValueError, match='"Tanh" matches no node'):
        sw.onnx.load(path, detached="Tanh")
