"""Random modules made of `no_grad`, in-place writes, views, casts and buffers."""

import contextlib
import random

import torch
from torch import nn
from torch_modules import Net, batches

# Our float64 makes no casts to float32, and PyTorch's does.
TOLERANCE = 1e-5
# Every tensor of a program is 8 x 6, so that any statement can take any of them.
VIEWS = ["{}", "{}[2:5]", "{}[:, 1]", "{}[::2, 3:]", "{}.T[1:4]", "{}.view(4, 12)[1]", "{}[3, 2]"]
ALIASES = ["{}", "{}", "{}.detach()", "{}.data"]
VALUES = [
    "{a}.sin()",
    "{a} + {b}",
    "{a} * 0.5 - {b}.cos()",
    "{a}.clone() * {b}.clone()",
    "self.c({a}.clone())",
    "self.norm({a}.clone())",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.data",
    "{a}.view(6, 8).view(8, 6)",
    "{a}.T.T",
    "{a}.contiguous()",
    "{a}.double()",
    "{a}.to({b})",
    "{a}.float().double()",
    "{a} + ({a} * 3).long()",
    "{a} + self.c.weight[0]",
    "{a} + self.norm.running_mean",
    "self.first",
    "self.second.clone()",
]
WRITES = [
    "{to}.mul_(0.7)",
    "{to}.add_({value}.clone(), alpha=0.3)",
    "{to}.copy_({value}.clone())",
    "{to}.clamp_(-0.41, 0.63)",
    "{to}.zero_()",
    "{to}[...] = {value} * 0.5",
]
WRITES_TO_STATE = [
    "self.first.data.lerp_({a}, 0.2)",
    "self.second.copy_(self.first.detach())",
    "self.second = self.second.detach() * 0.5 + {a}.detach()",
    "self.c.weight.data.mul_(0.9)",
    "self.c.bias.detach().add_({a}[0].detach(), alpha=0.1)",
    "self.norm.running_mean.mul_(0.5)",
]
MODES = ["torch.no_grad()"] * 3 + ["torch.inference_mode()"] + ["contextlib.nullcontext()"] * 6


def source_of(draw):
    names, lines = ["h"], []
    for _ in range(draw.randint(4, 10)):
        a, b, kind = draw.choice(names), draw.choice(names), draw.random()
        if kind < 0.5:
            statement = f"v{len(names)} = " + draw.choice(VALUES).format(a=a, b=b)
            names.append(f"v{len(names)}")
        elif kind < 0.85:
            view = draw.choice(VIEWS)
            to = view.format(draw.choice(ALIASES).format(a))
            statement = draw.choice(WRITES).format(to=to, value=view.format(b))
        else:
            statement = draw.choice(WRITES_TO_STATE).format(a=a)
        lines.append(f"    with {draw.choice(MODES)}: {statement}")
    total = " + ".join(f"{name} * {0.3 + k / 10:.1f}" for k, name in enumerate(names))
    return "\n".join(["def middle(self, h):", *lines, f"    return {total}"])


def module_of(source):
    scope = {"torch": torch, "contextlib": contextlib}
    exec(source, scope)
    torch.manual_seed(0)
    layers = {"c": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6)}
    return Net(scope["middle"], **layers, first=torch.randn(8, 6), second=torch.randn(8, 6))


def pytorch_trains(source):
    """PyTorch itself refuses some, as when a tensor that a gradient needs is overwritten."""
    module = module_of(source).double()
    try:
        for x in batches(2):
            module(x).backward()
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.detach())
        module.eval()(x)
    except RuntimeError:
        return False
    return True


def trainable_source(seed):
    draw = random.Random(seed)
    while not pytorch_trains(source := source_of(draw)):
        pass
    return source


def random_module(seed):
    return module_of(trainable_source(seed))
