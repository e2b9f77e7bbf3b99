"""`from_torch` refuses a graph that differs from its module, and accepts one that does not."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_modules import Net

import shardwright as sw
from shardwright._torch import sample, table

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
GENERATOR = np.random.default_rng(0)


def hooks_an_activation(self, h):
    if h.requires_grad:
        h.register_hook(lambda g: g.clamp(-1e9, 1e9))  # here
    return h


def drops_a_layer_rarely(self, h):
    is_dropped = random.random() < 1e-9  # here
    return h if is_dropped else h.sin()


def scales_by_numpy(self, h):
    scale = GENERATOR.uniform()  # here
    return h * scale


def warms_up(self, h):
    self.steps += 1
    return h if self.steps < 1000 else h.sin()  # here


def remembers(self, h):
    y = h if self.last is None else h + self.last  # here
    self.last = h.detach()
    return y


def starts_differently(self, h):
    scale, self.is_new = 1 if self.is_new else 2, False
    return h * scale  # here


def hooks_a_node(self, h):
    y = h.clone()  # here
    z = y.sin()
    if z.grad_fn is not None:
        z.grad_fn.register_hook(lambda into, _: (-into[0],))
    return z


def overwrites_a_saved_tensor(self, h):
    y = h * 2  # here
    z = y.sin()
    y.data.zero_()
    return z


def with_attributes(middle, **attributes):
    module = Net(middle)
    vars(module).update(attributes)
    return module


def hooks_a_parameter():
    module = Net(lambda _, h: h)
    module.a.weight.register_hook(lambda g: g * (torch.arange(6) > 2)[:, None])  # here
    return module


def hooks_a_layer():
    module = Net(lambda _, h: h)
    module.b.register_full_backward_hook(lambda _, into, __: (into[0] * 2,))  # here
    return module


def shares_storage():
    module = Net(lambda self, h: self.c(h), c=nn.Linear(6, 6))
    module.c.bias.data = module.a.bias.data
    return module


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    number = first + next(k for k, line in enumerate(lines) if line.endswith("# here\n"))
    return f"test_from_torch_check.py:{number}"


FAULTS = {
    hooks_a_parameter: (hooks_a_parameter, r'layer "a" \(Linear\) at {}, a hook on "a.weight"'),
    hooks_a_layer: (hooks_a_layer, r'layer "b" \(Linear\) at {}, a backward hook changes'),
    hooks_an_activation: ({}, r"\(Net\) at {}, a hook on a tensor changes a gradient"),
    hooks_a_node: ({}, r'first step, the gradient of "a.bias".*gradients first differ .* at {}'),
    overwrites_a_saved_tensor: ({}, r"the gradients first differ .* at {}"),
    drops_a_layer_rarely: ({}, r"\(Net\) at {} draws from `random`"),
    scales_by_numpy: ({}, r"at {} draws from `GENERATOR`"),
    warms_up: ({"steps": 0}, r"at {} reads its attribute `steps`"),
    remembers: ({"last": None}, r"at {} reads its attribute `last`"),
    starts_differently: ({"is_new": True}, r'second step, the output "output".* at {}'),
}


def test_what_the_exporter_cannot_see_is_refused_at_its_line(subtests, monkeypatch):
    torch.manual_seed(0)
    for function, (given, message) in FAULTS.items():
        module = given() if callable(given) else with_attributes(function, **given)
        expected = message.format(line_of(function))
        with subtests.test(function.__name__), pytest.raises(ValueError, match=expected):
            sw.from_torch(module, X)
    with pytest.raises(ValueError, match=r'"a\.bias" shares its storage with "c\.bias"'):
        sw.from_torch(shares_storage(), X)

    with FakeTensorMode():
        fake, fake_input = nn.Linear(4, 2), torch.zeros(8, 4)
    with pytest.raises(ValueError, match='"weight" is a fake tensor'):
        sw.from_torch(fake, X)
    with pytest.raises(ValueError, match='"input" is a fake tensor'):
        sw.from_torch(nn.Linear(4, 2), fake_input)
    with pytest.raises(ValueError, match="fake"):
        sw.from_torch(Net(lambda _, h: h * fake_input[:, :1]), X)

    # A wrong translation is found too, since it is our own graph that runs.
    def translate_tanh_as(function):
        wrong = table.Translation(lambda _, x: function(x), True, False)
        monkeypatch.setitem(table.TRANSLATIONS, "aten.tanh.default", wrong)

    module = Net(lambda self, h: self.act(h), act=nn.Tanh())
    translate_tanh_as(lambda x: x.tanh() * 1.001)
    with pytest.raises(ValueError, match=r'results first differ in layer "act" \(Tanh\)'):
        sw.from_torch(module, X)

    # A module that is too large to run is still checked for where its gradients reach.
    monkeypatch.setattr(sample, "MOST_STATE_BYTES", 0)
    sw.from_torch(module, X)
    translate_tanh_as(lambda x: x.tanh().detach())
    with pytest.raises(ValueError, match=r'layer "a".*only in PyTorch does "a\.bias" get'):
        sw.from_torch(module, X)
    for function in (hooks_an_activation, drops_a_layer_rarely, warms_up, remembers):
        given, message = FAULTS[function]
        with pytest.raises(ValueError, match=message.format(line_of(function))):
            sw.from_torch(with_attributes(function, **given), X)


def only_looks(self, h):
    self.calls += 1
    self.history.append(h.detach())
    self.last = h
    if h.requires_grad:
        h.register_hook(lambda g: self.history.append(g))
    self.c.weight.data.mul_(0.5)
    return self.drop(self.norm(self.c(h)))


def routes(self, h):
    weights, experts = h.softmax(1).topk(2)
    return h * weights.sum(1, keepdim=True) + self.experts(experts).sum(1)


def test_harmless_modules_pass_and_are_left_as_they_were(monkeypatch):
    torch.manual_seed(0)
    layers = {"c": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6), "drop": nn.Dropout1d()}
    module = Net(only_looks, calls=0, history=[], **layers)
    module.a.weight.grad = gradient = torch.ones(6, 4)
    module.b.register_full_backward_hook(lambda *_: None)
    before, pointer = copy.deepcopy(module.state_dict()), module.c.weight.data_ptr()
    generators = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        sw.from_torch(module, X)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert (module.calls, module.history, hasattr(module, "last")) == (0, [], False)
    assert all(layer.training for layer in module.modules())
    assert module.c.weight.data_ptr() == pointer
    assert module.a.weight.grad is gradient
    assert module.b.weight.grad is None
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]

    # On zeros every expert ties, and each side may choose its own.
    tied = Net(routes, experts=nn.Embedding(6, 6))
    nn.init.zeros_(tied.a.bias)
    sw.from_torch(tied, torch.zeros(8, 4))

    # PyTorch refuses these targets once they are perturbed past 1.
    def scores(self, h):
        return h * nn.functional.binary_cross_entropy(h[0].sigmoid(), self.targets)

    sw.from_torch(Net(scores, targets=nn.Parameter(torch.ones(6))), X)

    # The check takes two samples of a large batch, and the graph keeps them all.
    monkeypatch.setattr(sample, "MOST_ELEMENTS", 1000)
    many = torch.randn(1000, 4)
    assert sw.from_torch(Net(lambda _, h: h), many).inputs[0].shape == (1000, 4)
    with pytest.raises(ValueError, match="in the second step"):
        sw.from_torch(with_attributes(starts_differently, is_new=True), many)
