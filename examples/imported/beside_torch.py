"""Trains an imported graph beside its PyTorch module, in float64, and prints the differences."""

import argparse
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import shardwright as sw

STEPS, RATE, MOMENTUM = 3, 0.01, 0.9
Arrays = Mapping[str, Any]


def is_small(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="a small model, with no download")
    return bool(parser.parse_args().small)


def difference(ours: Arrays, theirs: Arrays) -> float:
    """The largest, as a share of the largest value or of 1."""
    return max(
        float(np.abs(ours[name] - value).max() / max(np.abs(value).max(), 1))
        for name, value in theirs.items()
    )


class Reference:
    """`run(module, feeds)` gives the outputs and the loss."""

    def __init__(self, module: Any, run: Callable[..., Any], batches: Sequence[Arrays]) -> None:
        self.batches = batches
        module = copy.deepcopy(module).double()
        fed = [{name: torch.from_numpy(x) for name, x in batch.items()} for batch in batches]
        with torch.no_grad():
            self.outputs = run(module.eval(), fed[0])[0].numpy()
        optimizer = torch.optim.SGD(module.train().parameters(), RATE, MOMENTUM)
        self.losses: list[float] = []
        for feeds in fed:
            optimizer.zero_grad()
            loss = run(module, feeds)[1]
            loss.backward()
            if not self.losses:
                named = module.named_parameters()
                self.gradients = {n: p.grad.numpy().copy() for n, p in named if p.grad is not None}
            optimizer.step()
            self.losses.append(loss.item())
        self.weights = {name: value.numpy() for name, value in module.state_dict().items()}

    def compare(
        self,
        loss: sw.Tensor,
        output: sw.Tensor,
        as_in_torch: Callable[[Arrays], Arrays] = dict,
        **options: Any,
    ) -> Arrays:
        """Gives the trained parameters."""
        optimizer = sw.optim.SGD(RATE, momentum=MOMENTUM)
        plan = sw.plan(loss, optimizer, device="cpu", precision="fp64", **options)
        with sw.launch(plan) as job:
            outputs = job.evaluate(self.batches[0], output)
            gradients = as_in_torch(job.gradients(self.batches[0]))
            losses = [job.step(batch).loss for batch in self.batches]
            trained = job.parameters()
        differences = {
            "outputs": difference({"": outputs}, {"": self.outputs}),
            "gradients": difference(gradients, self.gradients),
            "losses": difference({"": np.array(losses)}, {"": np.array(self.losses)}),
            "weights": difference(as_in_torch(trained), self.weights),
        }
        print(
            f"{plan.devices} worker(s) of {plan.peak_bytes / 2**20:.0f} MiB differ from PyTorch by",
            ", ".join(f"{value:.1e} in {name}" for name, value in differences.items()),
        )
        return trained
