"""A recommender whose tables are larger than a worker's memory limit, so `auto` shards them."""

from typing import Any

import numpy as np
import torch
from beside_torch import STEPS, Reference, is_small
from torch import nn

import shardwright as sw

TABLES, WIDTH, COUNTS, BAG, BATCH = 4, 32, 13, 5, 64


class Recommender(nn.Module):
    """It scores the products of each pair of a sample's features."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH) for _ in range(TABLES))
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        pairs = TABLES * (TABLES + 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(counts)
        bags = [table(ids[:, k]) for k, table in enumerate(self.tables)]
        features = torch.stack([dense, *bags], 1)
        first, second = torch.triu_indices(TABLES + 1, TABLES + 1, 1)
        products = (features @ features.mT)[:, first, second]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def in_torch(module: Any, feeds: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scores = module(feeds["counts"], feeds["ids"])
    return scores, nn.functional.binary_cross_entropy_with_logits(scores, feeds["clicked"])


rows = 20_000 if is_small(__doc__) else 1_000_000
random = np.random.default_rng(0)
data: list[Any] = [
    {
        "counts": random.normal(size=(BATCH, COUNTS)),
        "ids": random.integers(rows, size=(BATCH, TABLES, BAG)),
        "clicked": random.integers(2, size=BATCH).astype(np.float64),
    }
    for _ in range(STEPS)
]
torch.manual_seed(0)
module = Recommender(rows).double()
model = sw.from_torch(module, (data[0]["counts"], data[0]["ids"]))
(scores,) = model.outputs
loss = sw.ops.binary_cross_entropy_with_logits(
    scores, model.graph.input("clicked", BATCH, "float64")
)

table_bytes = TABLES * rows * WIDTH * 8
limit = table_bytes * 7 // 8
print(f"The tables take {table_bytes / 2**20:.0f} MiB, and the limit is {limit / 2**20:.0f} MiB")
reference = Reference(module, in_torch, data)
reference.compare(loss, scores)
trained = reference.compare(loss, scores, devices=4, mode="auto", memory=limit)
print(module.load_state_dict(model.state_dict(trained)))
