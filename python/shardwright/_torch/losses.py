"""Losses. PyTorch has the classes second, and ours have them last."""

from typing import Any

from shardwright import ops
from shardwright._graph import Tensor
from shardwright._torch.table import Use, translates

REDUCTIONS = ("none", "mean", "sum")


def _classes_last(x: Tensor) -> Tensor:
    return x if x.ndim < 3 else ops.permute(x, [0, *range(2, x.ndim), 1])


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else ops.mean(losses) if reduction == 1 else ops.sum(losses)


def _of_targets(weight: Tensor, targets: Tensor, ignored: int) -> Tensor:
    counted = targets != ignored
    return ops.where(counted, ops.embedding(ops.where(counted, targets, 0), weight), 0)


def _over_weights(losses: Tensor, weights: Tensor, reduction: int) -> Tensor:
    """With class weights, a mean divides by the sum of the targets' weights."""
    return ops.sum(losses) / ops.sum(weights) if reduction == 1 else _reduced(losses, reduction)


@translates("cross_entropy_loss", is_layer=True)
def cross_entropy(n: Use, x: Tensor, targets: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    reduction, ignored, smoothing = rest
    are_classes = targets.ndim < x.ndim
    x, targets = _classes_last(x), targets if are_classes else _classes_last(targets)
    if weight is None:
        return ops.cross_entropy(x, targets, ignored, REDUCTIONS[reduction], smoothing)
    if not are_classes:
        smoothed = targets * (1 - smoothing) + smoothing / x.shape[-1]
        return ops.cross_entropy(x, smoothed * weight, ignored, REDUCTIONS[reduction])
    weights = _of_targets(weight, targets, ignored)
    losses = n.named(ops.cross_entropy(x, targets, ignored, "none")) * weights
    if smoothing > 0:
        uniform = -ops.mean(ops.log_softmax(x, -1) * weight, -1)
        losses = losses * (1 - smoothing) + ops.where(targets != ignored, uniform, 0) * smoothing
    return _over_weights(losses, weights, reduction)


@translates("nll_loss_nd nll_loss", is_layer=True)
def nll(n: Use, x: Tensor, targets: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if weight is None:
        return ops.nll_loss(_classes_last(x), targets, ignored, REDUCTIONS[reduction])
    weights = _of_targets(weight, targets, ignored)
    losses = n.named(ops.nll_loss(_classes_last(x), targets, ignored, "none"))
    return _over_weights(losses * weights, weights, reduction)


@translates("mse_loss", is_layer=True)
def mse(n: Use, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return ops.mse_loss(x, target, REDUCTIONS[reduction])


@translates("binary_cross_entropy", is_layer=True)
def binary(n: Use, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    if weight is None:
        return ops.binary_cross_entropy(x, target, REDUCTIONS[reduction])
    return _reduced(ops.binary_cross_entropy(x, target, "none") * weight, reduction)


@translates("binary_cross_entropy_with_logits", is_layer=True)
def binary_of_logits(n: Use, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    weight, positive_weight, reduction = rest
    if weight is None and positive_weight is None:
        return ops.binary_cross_entropy_with_logits(x, target, REDUCTIONS[reduction])
    losses = ops.binary_cross_entropy_with_logits(x, target, "none")
    if positive_weight is not None:
        losses = losses - (positive_weight - 1) * target * ops.log_sigmoid(x)
    return _reduced(losses if weight is None else losses * weight, reduction)
