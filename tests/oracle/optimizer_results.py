"""A small regression, trained under each optimizer and schedule of optimizers_test.cc."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from pattern import pattern
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR

STEPS = 10
Schedule = Callable[[Optimizer], LRScheduler]


@dataclass(frozen=True)
class Case:
    optimizer: Callable[[list[Tensor]], Optimizer]
    clip_norm: float = float("inf")
    schedule: Schedule | None = None


def warm_up(steps: int) -> Schedule:
    return partial(LinearLR, start_factor=1 / steps, total_iters=steps - 1)


def linear(steps: int, end_factor: float) -> Schedule:
    return partial(LinearLR, start_factor=1, end_factor=end_factor, total_iters=steps)


def after_warm_up(steps: int, decay: Schedule) -> Schedule:
    return lambda optimizer: SequentialLR(
        optimizer, [warm_up(steps)(optimizer), decay(optimizer)], [steps]
    )


CASES = {
    "sgd": Case(partial(SGD, lr=0.3)),
    "sgd_defaults": Case(SGD),
    "sgd_clipped": Case(partial(SGD, lr=0.3), clip_norm=0.3),
    "adamw_defaults": Case(AdamW),
    "adamw": Case(partial(AdamW, lr=0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2), 0.3),
    "warmup": Case(partial(SGD, lr=0.5), schedule=warm_up(4)),
    "linear": Case(partial(SGD, lr=0.5), schedule=linear(7, 0)),
    "warmup_linear": Case(partial(AdamW, lr=0.1), schedule=after_warm_up(3, linear(4, 0.2))),
    "cosine": Case(partial(SGD, lr=0.5), schedule=partial(CosineAnnealingLR, T_max=9)),
    "warmup_cosine": Case(
        partial(AdamW, lr=0.1),
        schedule=after_warm_up(3, partial(CosineAnnealingLR, T_max=6, eta_min=0.02)),
    ),
}


def train(case: Case) -> dict[str, Tensor]:
    w, b = pattern("w", 4, 5).requires_grad_(), pattern("b", 5).requires_grad_()
    optimizer = case.optimizer([w, b])
    schedule = case.schedule(optimizer) if case.schedule else None
    rows = []
    for step in range(1, STEPS + 1):
        x, y = pattern(f"x{step}", 6, 4), pattern(f"y{step}", 6, 5)
        loss = torch.nn.functional.mse_loss((x @ w + b).tanh(), y)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([w, b], case.clip_norm)
        rows.append([loss.item(), norm.item(), optimizer.param_groups[0]["lr"]])
        optimizer.step()
        if schedule:
            schedule.step()
    losses, norms, rates = torch.tensor(rows, dtype=torch.float64).T
    if case.clip_norm != float("inf"):
        assert norms.min() < case.clip_norm < norms.max(), f"only some steps must clip: {norms}"
    return {"w": w, "b": b, "loss": losses, "grad_norm": norms, "lr": rates}


def optimizer_results() -> dict[str, Tensor]:
    return {f"{name}/{key}": x for name, case in CASES.items() for key, x in train(case).items()}
