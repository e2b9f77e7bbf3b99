"""What the manual says that an ONNX file cannot show leaves no trace in its nodes or metadata."""

import contextlib

import onnx
import pytest
import torch
from test_onnx_gradients import LEGACY, OPTIMIZED, RECORDED, Around, Step, X, exported, look_up


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, grad):
        return -grad


def frozen(marked):
    module = Around(look_up)
    module.table.requires_grad_(not marked)
    return module


def under(mode):
    def make(marked):
        def middle(_, h):
            with mode() if marked else contextlib.nullcontext():
                y = h.tanh()
            return y + h

        return Around(middle)

    return make


def either(plain, special):
    def make(marked):
        def middle(_, h):
            y = (special if marked else plain)(h.tanh())
            return y + h

        return Around(middle)

    return make


def written(y):
    copy = y * 1
    copy.detach().mul_(3)
    return copy


USUAL = contextlib.nullcontext
# Each has a module with and without something, and the export that has no trace of it.
TRACELESS = {
    "requires_grad": (frozen, RECORDED, USUAL),
    "requires_grad, legacy": (frozen, LEGACY, USUAL),
    "inference_mode": (under(torch.inference_mode), RECORDED, USUAL),
    "detach_": (either(lambda y: y, torch.detach_), RECORDED, USUAL),
    "no_grad, exported under it": (under(torch.no_grad), RECORDED, torch.no_grad),
    "an unnamed identity": (either(lambda y: y.view_as(y), Reversed.apply), RECORDED, USUAL),
    "a copy of a detached": (either(torch.clone, lambda y: y.detach().clone()), OPTIMIZED, USUAL),
    "a write in a helper": (either(lambda y: (y * 1).detach() * 3, written), RECORDED, USUAL),
    "no_grad, legacy": (under(torch.no_grad), LEGACY, USUAL),
    "detach, legacy": (either(lambda y: y, torch.detach), LEGACY, USUAL),
    "a function, legacy": (either(lambda y: (y > 0).float(), Step.apply), LEGACY, USUAL),
    "padding_idx, legacy": (
        lambda marked: Around(look_up, padding_idx=2 if marked else None),
        LEGACY,
        USUAL,
    ),
}


@pytest.mark.parametrize("name", TRACELESS)
def test_modules_that_train_differently_can_export_to_one_file(name, tmp_path):
    make, how, mode = TRACELESS[name]
    files, gradients = [], []
    for module in (make(False), make(True)):
        with mode():
            files.append(onnx.load(exported(module, tmp_path, how)))
        module(X).sum().backward()
        gradients.append([p.grad is not None and p.grad.tolist() for p in module.parameters()])
    assert files[0] == files[1]
    assert gradients[0] != gradients[1]
