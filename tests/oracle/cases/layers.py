"""Softmax, norms and losses."""

import torch
from cases.case import Case, Class, case, data, positive, real, whole
from torch.nn import functional

TARGETS = torch.tensor([[0, 4, -100], [2, -100, 1]])


def same(name: str, *args, **options) -> Case:
    """For a function that has PyTorch's arguments, with its tensors first."""
    return case(lambda *xs: getattr(functional, name)(*xs, **options), name, *args, **options)


def by_class(name: str, x, targets, **options) -> Case:
    """PyTorch has the classes second."""

    def oracle(x, targets):
        targets = targets.movedim(-1, 1) if targets.is_floating_point() else targets
        return getattr(functional, name)(x.movedim(-1, 1), targets, **options)

    return case(oracle, name, x, targets, **options)


def share(*shape: int) -> torch.Tensor:
    return real(*shape, scale=0.125, shift=0.5)


def batch_norm(training: bool) -> Case:
    def oracle(x, mean, variance, *affine):
        return functional.batch_norm(x, mean.clone(), variance.clone(), *affine, training=training)

    statistics = [data(3), positive(3).detach()]
    return case(
        oracle, "batch_norm", real(4, 3, 2), *statistics, real(3), real(3), training=training
    )


CASES = [
    same("softmax", real(3, 5, scale=8), dim=0),
    same("log_softmax", real(3, 5, scale=64), dim=-1),
    case(
        lambda x, w, b: functional.layer_norm(x, (5,), w, b),
        "layer_norm",
        real(2, 3, 5),
        real(5),
        real(5),
    ),
    case(lambda x: functional.layer_norm(x, (3, 5)), "layer_norm", real(2, 3, 5), (3, 5)),
    case(
        lambda x, w: functional.layer_norm(x, (5,), w, eps=0.5),
        Class("LayerNorm", 0.5),
        real(3, 5),
        real(5),
    ),
    case(lambda x, w: functional.rms_norm(x, (5,), w, 1e-5), "rms_norm", real(2, 3, 5), real(5)),
    case(lambda x: functional.rms_norm(x, (5,), eps=0.5), "rms_norm", real(3, 5), eps=0.5),
    case(
        lambda x, w, b: functional.group_norm(x, 2, w, b),
        "group_norm",
        real(3, 4, 5),
        2,
        real(4),
        real(4),
    ),
    batch_norm(training=True),
    batch_norm(training=False),
    same("normalize", real(3, 5)),
    same("dropout", real(3, 5), training=False),
    by_class("cross_entropy", real(2, 3, 5, scale=4), TARGETS),
    by_class("cross_entropy", real(2, 3, 5), TARGETS, reduction="none", label_smoothing=0.25),
    by_class("cross_entropy", real(4, 5), whole(4, low=0, high=3), ignore_index=1, reduction="sum"),
    by_class("cross_entropy", real(2, 3, 5), share(2, 3, 5), label_smoothing=0.25),
    by_class("nll_loss", real(2, 3, 5), TARGETS),
    *(same("mse_loss", real(3, 4), real(3, 4), reduction=how) for how in ("mean", "sum", "none")),
    same("l1_loss", real(3, 4), real(3, 4)),
    same("huber_loss", real(3, 4), real(3, 4), delta=0.5),
    same("smooth_l1_loss", real(3, 4), real(3, 4), beta=2.0),
    same("binary_cross_entropy", share(3, 4), share(3, 4)),
    same("binary_cross_entropy_with_logits", real(3, 4, scale=32), share(3, 4)),
    same("kl_div", real(3, 4), share(3, 4), reduction="batchmean"),
    same("kl_div", real(3, 4), real(3, 4), reduction="sum", log_target=True),
]
