"""A Python loop over the samples is batch-parallel, as the same work on the whole batch is."""

import pytest
import torch
from batch_cases import FEEDS, B, Built, D, K, T
from test_independent_samples import (
    check_against_pytorch,
    check_batch_parallel,
    check_search_and_stages,
    imported,
    planned,
)

import shardwright as sw
from shardwright import ops

pytestmark = pytest.mark.filterwarnings("ignore")


def functional(lib):
    return torch.nn.functional if lib is torch else ops


# What one iteration does with its activations h[T, D], its input x[T, D] and its index i.
BODIES = {
    "pick": lambda lib, t, h, x, i: h[i],
    "pick_each": lambda lib, t, h, x, i: h[lib.arange(T), x.argmax(1)],
    "shared_ids": lambda lib, t, h, x, i: h[:, lib.arange(K)],
    "shared_table": lambda lib, t, h, x, i: (
        t.f(lib.arange(T * D).reshape(T, D).double())[:, i % D] * h[:, 0]
    ),
    "slices": lambda lib, t, h, x, i: h[1:, ::2] * x[:-1, 1::2].flip(0),
    "broadcast": lambda lib, t, h, x, i: h * x[0] + h.sum() * lib.arange(D),
    "reductions": lambda lib, t, h, x, i: h.amax(0) + h.var(0) + h.logsumexp(-2) + h.norm(),
    "of_a_scalar": lambda lib, t, h, x, i: h[0, 0].sum().expand(K),
    "along": lambda lib, t, h, x, i: (h * x).softmax(0).cumsum(-1).topk(2, 0)[0],
    "matrices": lambda lib, t, h, x, i: t.f(h.T @ x),
    "vectors": lambda lib, t, h, x, i: t.f(h[0]) @ x.T + h @ x[1] + h[2] @ h[3],
    "einsum": lambda lib, t, h, x, i: (torch if lib is torch else ops).einsum("td,se->ted", [h, x]),
    "joins": lambda lib, t, h, x, i: lib.stack([*lib.cat([h, x], 1).chunk(2, 1)], 1).tile(
        (2, 1, 1)
    ),
    "norm": lambda lib, t, h, x, i: functional(lib).layer_norm(h, (D,)) * x,
    "unit_rows": lambda lib, t, h, x, i: functional(lib).normalize(h, 2.0, 0) * x,
    "classes": lambda lib, t, h, x, i: functional(lib).cross_entropy(
        h, x.argmax(1), ignore_index=1, label_smoothing=0.25
    ),
    "errors": lambda lib, t, h, x, i: (
        functional(lib).mse_loss(h, x)
        + functional(lib).binary_cross_entropy(h.sigmoid(), x.sigmoid())
    ),
    "pooling": lambda lib, t, h, x, i: functional(lib).max_pool1d(h[None], 2),
    "convolution": lambda lib, t, h, x, i: functional(lib).conv1d(
        h[None], lib.arange(2 * T).reshape(1, T, 2).double()
    ),
    "attention": lambda lib, t, h, x, i: functional(lib).scaled_dot_product_attention(
        h[None, None], x[None, None], h[None, None], is_causal=True
    ),
}


def stacked(body):
    def case(lib, t):
        h = t.f(t.a)
        return lib.stack([body(lib, t, h[b], t.b[b], t.i[b]) for b in range(B)])

    return case


def summed(lib, t):
    h = t.f(t.a)
    return sum(h[b, t.i[b]].square().sum() for b in range(B)) / B


def accumulated(lib, t):
    total = 1.5
    for h, x in zip(t.f(t.a).unbind(0), t.b.unbind(0), strict=True):
        total -= (h * x).sum(0)
        total += h[0].exp()
    return total.sum()


def whole_model(lib, t):
    return lib.cat([t.f(t.f(t.a[b : b + 1])) for b in range(B)]) * t.b


def appended(lib, t):
    h = t.f(t.a)
    out = h[0].tanh()
    for b in range(1, B):
        out = lib.cat([out, h[b].tanh()], 1)
    return out


def fixed_positions(lib, t):
    h = t.f(t.a)
    return lib.stack([h[b, position] for b, position in enumerate(FEEDS["i"].tolist())], 1)


def pairs(lib, t):
    h = t.f(t.pairs)
    return lib.stack([h[b] * h[B + b] for b in range(B)])


def neighbours(lib, t):
    h = t.f(t.pairs)
    return lib.stack([h[2 * b] * h[2 * b + 1] for b in range(B)])


def time_major(lib, t):
    h = t.f(t.a.transpose(0, 1))
    return lib.stack([h[1:, b] for b in range(B)])


def two_loops(lib, t):
    h = t.f(t.a)
    return lib.cat([lib.stack([h[b, row] for b in range(B)]) for row in (0, 1)])


def assigned(lib, t):
    """Only PyTorch's tensors can be assigned to."""
    h, out = t.f(t.a), torch.zeros(B, D, dtype=torch.float64)
    for b in range(B):
        out[b] = (h[b] * t.b[b]).sum(0)
    return out


def recurrent(lib, t):
    h, states = t.f(t.a), [t.b[0]]
    for b in range(B):
        states.append((states[-1] * h[b]).sin())
    return lib.stack(states[1:])


def running_total(lib, t):
    h, totals = t.f(t.a), [0]
    for b in range(B):
        totals.append(totals[-1] + h[b])
    return sum(total.sin() for total in totals[1:])


def with_the_first(lib, t):
    h = t.f(t.a)
    return lib.stack([h[b] * h[0] for b in range(B)])


def of_the_total(lib, t):
    h = t.f(t.a)
    return h * sum(h[b] for b in range(B))


LOOPS = [summed, accumulated, whole_model, appended, fixed_positions, pairs, neighbours]


@pytest.mark.parametrize("body", BODIES)
def test_each_kind_of_op_in_a_loop(body):
    case = stacked(BODIES[body])
    check_batch_parallel(Built(case).loss, case)


@pytest.mark.parametrize("case", [*LOOPS, time_major, two_loops])
def test_each_kind_of_loop(case):
    check_batch_parallel(Built(case).loss, case)


def test_a_loop_may_also_read_one_fixed_sample():
    check_against_pytorch(Built(with_the_first).loss, with_the_first, num_micro_batches=2)


@pytest.mark.parametrize("case", [recurrent, running_total, of_the_total])
def test_a_loop_whose_samples_meet_is_right_or_refused(case):
    loss = Built(case).loss
    check_against_pytorch(loss, case, devices=3)
    with pytest.raises(sw.PlanError, match="a value of the whole batch"):
        planned(loss, num_micro_batches=2)


@pytest.mark.parametrize(
    ("importer", "case"),
    [
        *(("from_torch", case) for case in (assigned, accumulated)),
        *((importer, fixed_positions) for importer in ("torchscript", "dynamo")),
    ],
)
def test_imported_loops(importer, case, tmp_path):
    check_batch_parallel(imported(case, importer, tmp_path), case)


def test_the_search_and_stages_take_a_loop():
    check_search_and_stages(summed)


def test_dropout_in_a_loop_draws_the_masks_of_one_device():
    loss = Built(stacked(lambda lib, t, h, x, i: ops.dropout(h, 0.3) * x)).loss
    plan = planned(loss, devices=2, num_micro_batches=2)
    assert not plan.collectives("forward")
    assert plan.verify({name: FEEDS[name] for name in "abi"}, steps=2).error < 1e-12
