"""What a module does to gradients and to its state trains as it does in PyTorch."""

import functools

import pytest
import torch
from common import sweep
from torch import nn
from torch.autograd import Function
from torch.nn import functional as f
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint
from torch_modules import Net, batches, trains_as_in_pytorch
from torch_random_modules import TOLERANCE, random_module

import shardwright as sw


def casts_without_grad(self, h):
    with torch.no_grad():
        same = h.to(h.dtype).cpu().contiguous()
        size, row = same.norm(), h[0]
    return same / size + row


def teacher(self, h):
    with torch.inference_mode():
        target = self.c(h)
    return h - target.clone()


def writes_to_activations(self, h):
    with torch.no_grad():
        h[:, :2].clamp_(-0.5, 0.5)
        h[0] = h[1]
    h.detach()[:, 2].mul_(3)
    h.data[2:4].copy_(h[2:4].round())
    return h + (h.round() - h).data


def alias_sees_later_writes(self, h):
    alias = h.detach()
    h.mul_(2)
    alias[0] += h[1]
    return h * alias


def writes_to_parameters(self, h):
    self.c.weight.data.clamp_(-0.2, 0.2)
    self.c.bias.data = self.c.bias.data * 0.5
    with torch.no_grad():
        self.average.lerp_(self.c.weight, 0.1)
    return self.c(h) @ self.average.clone()


def old_buffer_values(self, h):
    self.older.copy_(self.newer)
    self.newer.copy_(h.detach().mean(0))
    self.newer.mul_(0.5)
    self.older, self.newer = self.newer, self.older + 1
    before = self.norm.running_mean.clone()
    return self.norm(h) - before + self.older


def norm_between_writes(self, h):
    self.norm.running_mean.mul_(0.5)
    h = self.norm(self.norm(h).sin())
    self.norm.running_var.data.add_(0.1)
    return h


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -ctx.scale * dy, None


class Quantize(Function):
    """Its backward pass is not linear, and one of its results has no gradient."""

    @staticmethod
    def forward(x, step):
        return (x / step).round() * step, x.sign(), x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(ctx, dy, dsign, _):
        x, y = ctx.saved_tensors
        dy = dy.clamp(-0.002, 0.002)
        dy[x.abs() > 1] = 0
        return dy + dsign, dy * (y - x)


class Double(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(_, dy):
        return dy * 5


reverse = Reverse.apply


def custom_functions(self, h):
    class Local(Function):
        forward = staticmethod(lambda _, x: x)
        backward = staticmethod(lambda _, dy: dy / dy.norm())

    y, sign, _ = Quantize.apply(reverse(h, 0.5), self.step)
    with torch.no_grad():
        untracked = reverse(h, 2)
    return Double.apply(y + sign) + Local.apply(h) * untracked


def checkpoints(self, h):
    h = checkpoint(lambda h: self.c(h).tanh(), h, use_reentrant=True)
    h = checkpoint(lambda h: self.norm(h).sin(), h, use_reentrant=False)
    return h + checkpoint(self.c, h.detach(), use_reentrant=True)


def branches(self, h):
    h = self.norm(h * 2 if self.training else h.clamp(-1, 1) + self.c(h))
    if self.training:
        self.count += 1
    return f.batch_norm(h, self.mean, self.var, training=True) / self.count


def norm(**settings):
    return nn.BatchNorm1d(6, **settings)


MODULES = {
    "casts under no_grad": lambda: Net(casts_without_grad),
    "inference_mode": lambda: Net(teacher, c=nn.Linear(6, 6)),
    "writes to activations": lambda: Net(writes_to_activations),
    "aliases": lambda: Net(alias_sees_later_writes),
    "writes to parameters": lambda: Net(
        writes_to_parameters, c=nn.Linear(6, 6), average=torch.eye(6)
    ),
    "max_norm": lambda: Net(
        lambda self, h: h + self.table((h > 0).sum(1)), table=nn.Embedding(9, 6, max_norm=1.5)
    ),
    "old buffer values": lambda: Net(
        old_buffer_values, older=torch.zeros(6), newer=torch.ones(6), norm=norm()
    ),
    "a norm between writes": lambda: Net(norm_between_writes, norm=norm()),
    "momentum=None": lambda: Net(lambda self, h: self.norm(h), norm=norm(momentum=None)),
    "custom functions": lambda: Net(custom_functions, step=nn.Parameter(torch.full((6,), 0.3))),
    "checkpoints": lambda: Net(checkpoints, c=nn.Linear(6, 6), norm=norm()),
    "branches on training": lambda: Net(
        branches,
        c=nn.Linear(6, 6),
        norm=norm(),
        count=torch.ones(()),
        mean=torch.zeros(6),
        var=torch.ones(6),
    ),
    "spectral norm": lambda: Net(lambda self, h: self.c(h), c=spectral_norm(nn.Linear(6, 6))),
    # tests/long trains hundreds.
    **{f"random {seed}": functools.partial(random_module, seed) for seed in (0, 2, 3, 4)},
}


@pytest.mark.filterwarnings("ignore:no gradient reaches", "ignore:None of the inputs")
@pytest.mark.parametrize(
    "name",
    sweep(
        MODULES,
        quick=[
            "aliases",
            "writes to parameters",
            "custom functions",
            "checkpoints",
            "branches on training",
            "random 0",
        ],
    ),
)
def test_it_trains_and_evaluates_as_in_pytorch(name):
    torch.manual_seed(0)
    trains_as_in_pytorch(MODULES[name](), tolerance=TOLERANCE if "random" in name else 1e-9)


def test_marks_layouts_and_files_keep_what_was_imported(tmp_path):
    x = batches(1)[0]

    def blocks(self, h):
        h = checkpoint(self.c, h, use_reentrant=True)
        return checkpoint(self.d, h.sin(), use_reentrant=False)

    model = sw.from_torch(Net(blocks, c=nn.Linear(6, 6), d=nn.Linear(6, 6)).double(), x)
    lines = str(sw.plan(model.outputs[0], sw.optim.SGD())).splitlines()
    assert {line.split()[0] for line in lines if "recomputed" in line} == {
        "c",
        "c.add",
        "d",
        "d.add",
    }

    def per_sample(self, h):
        h = Quantize.apply(reverse(h, 0.5), self.step)[0]
        return h if self.training else h.cos()

    torch.manual_seed(0)
    module = Net(per_sample, step=nn.Parameter(torch.full((6,), 0.3)))
    model = trains_as_in_pytorch(module, devices=2, mode="data_parallel", num_micro_batches=2)
    model.graph.save(tmp_path / "graph", model.outputs)
    (loss,) = sw.load(tmp_path / "graph").outputs()
    assert sw.plan(loss, sw.optim.SGD(), devices=2, mode="auto").verify({"x": x}).ok


def test_evaluation_with_other_results_or_unsupported_operators():
    class Classifier(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return scores.square().mean() if self.training else scores.argmax(1)

    x, module = batches(1)[0], Classifier(4, 3).double()
    model = sw.from_torch(module, x)
    assert model.outputs[0].shape == ()
    assert sw.forward(model.eval_outputs[0], {"x": x}).tolist() == module.eval()(x).tolist()

    for in_evaluation, why in ((torch.digamma, "digamma"), (lambda h: h * h.max().item(), "data")):
        module = Net(lambda self, h, other=in_evaluation: h if self.training else other(h))
        (loss,) = sw.from_torch(module.double(), x).outputs
        with pytest.raises(sw.PlanError, match=rf"(?s)training only, since after eval\(\).*{why}"):
            sw.forward(loss, {"x": x})
