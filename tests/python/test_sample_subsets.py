"""Work on some of a batch's samples, or on them in another order, takes micro-batches too."""

import numpy as np
import pytest
from batch_cases import FEEDS, B, Built, D, K, T
from test_independent_samples import check_against_pytorch, imported, planned

import shardwright as sw
from shardwright import nn, ops

pytestmark = pytest.mark.filterwarnings("ignore")


def first_three(lib, t):
    return t.f(t.f(t.a))[:3] * t.b[:3]


def two_losses(lib, t):
    h = t.f(t.a)
    return (h[:3] * t.b[:3]).square().mean() + h[3:].exp().mean()


def all_and_some(lib, t):
    h = t.f(t.a)
    return h.square().mean() + h[1::3].exp().sum()


def flipped(lib, t):
    return t.f(t.a).flip((0, 2)) * t.b


def sorted_and_unsorted(lib, t):
    order = t.a[:, 0, 0].topk(B)[1]
    return t.f(t.f(t.a)[order])[(-order).topk(B)[1]] * t.b


def through_reshapes(lib, t):
    h = t.f(t.a.transpose(0, 1).flatten(0, 1)).reshape(T, B, D) * lib.arange(B)[:, None]
    return h.softmax(0)[:, 2:7].sum(0)


def with_a_shared_row(lib, t):
    start = t.f(lib.arange(D).double()).expand(B, 1, D)
    return t.f(lib.cat([start, t.a], 1)).cumsum(1)[-3:]


def coprime_batches(lib, t):
    return t.f(lib.cat([t.a[:3], t.b[:7]]))


def coprime_losses(lib, t):
    h = t.f(lib.cat([t.a[:3], t.b]))
    return h[:3].square().mean() + h[3:].exp().mean()


def inputs_in_another_order(lib, t):
    return t.f(t.a[(lib.arange(B) * K) % B])


def with_the_mean(lib, t):
    h = t.f(t.a)
    return (h - h.mean(0))[:3].exp()


def with_a_softmax_over_samples(lib, t):
    return t.f(t.a).softmax(0)[:3]


def chosen_by_the_weights(lib, t):
    h = t.f(t.a)
    return h[h.sum((1, 2)).topk(3)[1]]


def three_orders(lib, t):
    h = t.f(t.a)
    return h[(lib.arange(B) + 1) % B] * h[(lib.arange(B) + 2) % B] * h[(lib.arange(B) + 3) % B]


SUBSETS = [
    *(first_three, two_losses, all_and_some, flipped, sorted_and_unsorted, through_reshapes),
    *(with_a_shared_row, coprime_batches, coprime_losses, inputs_in_another_order),
]


def check_micro_batches(loss, case):
    for devices, micro_batches in [(1, 4), (3, 2)]:
        plan = check_against_pytorch(loss, case, devices=devices, num_micro_batches=micro_batches)
        assert not [text for text in plan.warnings if "idle" not in text]


@pytest.mark.parametrize("case", SUBSETS)
def test_subsets_take_micro_batches(case):
    loss = Built(case).loss
    check_micro_batches(loss, case)
    assert not check_against_pytorch(loss, case, devices=2).warnings


@pytest.mark.parametrize(
    "case",
    [with_the_mean, with_a_softmax_over_samples, chosen_by_the_weights, three_orders],
)
def test_a_subset_that_cannot_be_computed_alone_is_right_or_refused(case):
    loss = Built(case).loss
    check_against_pytorch(loss, case, devices=3)
    with pytest.raises(sw.PlanError, match="a value of the whole batch"):
        planned(loss, num_micro_batches=2)


@pytest.mark.parametrize("importer", ["from_torch", "dynamo"])
def test_imported_subsets(importer, tmp_path):
    check_micro_batches(imported(two_losses, importer, tmp_path), two_losses)


def test_a_transformer_with_dropout_on_a_subset_matches_one_device():
    g = sw.Graph()
    ids, targets = g.input("ids", (B, T), "int64"), g.input("targets", (B, T), "int64")
    first, second = nn.Embedding(11, 8), nn.Linear(8, 11)
    first.set_stage(0)
    second.set_stage(1).recompute()
    h = ops.dropout(first(ids), 0.25)
    logits = second(nn.LayerNorm(8)(h + nn.Attention(8, 2, causal=True)(h)))
    loss = ops.cross_entropy(logits[2:7], targets[2:7])
    feeds = {"ids": FEEDS["mask"] * 7 + FEEDS["i"][:, None] % 4, "targets": np.eye(B, T, dtype=int)}
    plan = planned(loss, devices=4, num_micro_batches=2)
    assert plan.verify(feeds, steps=2).error < 1e-12
    with sw.launch(plan, "cpu") as job:
        expected = sw.forward(loss, feeds, precision="fp64", device="cpu")
        assert job.evaluate(feeds, loss) == pytest.approx(expected, 1e-12)
        assert job.gradients(feeds).keys() == job.parameters().keys()


def test_micro_batches_of_a_subset_save_memory():
    g = sw.Graph()
    h = g.input("x", (64, 256, 4))
    for width in (4, 256, 256):
        h = nn.Linear(width, 256)(h).tanh()
    loss = h[:63].square().mean()
    assert planned(loss, num_micro_batches=8).peak_bytes < planned(loss).peak_bytes / 4
