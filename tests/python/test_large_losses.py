"""Losses over a large vocabulary, as PyTorch users write them, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright import _arrays, _core

BATCH, SEQ, WIDTH, CLASSES = 2, 1025, 4, 8192


def shifted_and_weighted(model, logits, labels):
    logits = logits[..., :-1, :].contiguous().view(-1, CLASSES)
    return F.cross_entropy(logits, labels[..., 1:].reshape(-1), model.weights)


def padded_labels(model, logits, labels):
    """As `transformers` shifts them."""
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    logits = torch.tanh(logits / 5) * 5
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), label_smoothing=0.1)


def classes_second(model, logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def distilled(model, logits, labels):
    teacher = model.teacher(model.embed(labels.clamp(min=0))).detach()
    student = F.log_softmax(logits / 2, -1)
    return F.kl_div(student, F.softmax(teacher / 2, -1), reduction="batchmean") / SEQ


def dpo(model, logits, labels):
    """The first half of the batch is chosen, and the second rejected."""
    labels = labels[:, 1:]
    each = logits[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0).unsqueeze(2)).squeeze(2)
    totals = (each * (labels != -100)).sum(-1)
    return -F.logsigmoid(0.001 * (totals[: BATCH // 2] - totals[BATCH // 2 :])).mean()


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.teacher = nn.Linear(WIDTH, CLASSES).requires_grad_(False)
        self.register_buffer("weights", torch.rand(CLASSES))
        self.loss = loss

    def forward(self, tokens, labels):
        return self.loss(self, self.head(self.embed(tokens)), labels)


@pytest.mark.parametrize(
    "loss",
    [
        shifted_and_weighted,
        *(
            pytest.param(loss, marks=pytest.mark.long)
            for loss in [padded_labels, classes_second, distilled, dpo]
        ),
    ],
)
def test_a_loss_equals_pytorchs_and_never_holds_its_logits(loss):
    torch.manual_seed(0)
    module = Model(loss).double()
    tokens, labels = torch.randint(CLASSES, (2, BATCH, SEQ))
    labels[torch.rand(BATCH, SEQ) < 0.6] = -100
    model = sw.from_torch(module, (tokens, labels))
    plan = sw.plan(model.outputs[0], sw.optim.SGD(), precision="fp64", device="cpu")
    assert plan.slow_paths == []
    assert plan.peak_bytes < BATCH * SEQ * CLASSES * 8

    job = _core.LocalJob(plan._handle, True)
    job.run(sw._plan.named_arrays({"tokens": tokens.numpy(), "labels": labels.numpy()}, "feed"))
    expected = module(tokens, labels)
    expected.backward()
    assert _arrays.to_numpy(job.outputs()["$loss"]) == pytest.approx(expected.item(), rel=1e-11)
    gradients = {name: torch.tensor(_arrays.to_numpy(x)) for name, x in job.gradients().items()}
    wanted = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
    torch.testing.assert_close(gradients, wanted, rtol=1e-9, atol=1e-13)
