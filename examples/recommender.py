"""A recommender whose tables are sharded by rows over three workers, which read their own data."""

import tempfile
from pathlib import Path

import numpy as np

import shardwright as sw
from shardwright import nn, ops

USERS, ITEMS, FACTORS, BATCH = 50, 40, 8, 256


class Recommender(nn.Module):
    def __init__(self) -> None:
        self.users = nn.Embedding(USERS, FACTORS, init=sw.init.normal(0.1)).shard(((3, 1), (1,)))
        self.items = nn.Embedding(ITEMS, FACTORS, init=sw.init.normal(0.1)).shard(((3, 1), (1,)))

    def forward(self, user: sw.Tensor, item: sw.Tensor) -> sw.Tensor:
        return ops.einsum("bf,bf->b", self.users(user), self.items(item))


def report(result: sw.StepResult) -> None:
    if result.step == 1 or result.step % 40 == 0:
        print(f"step {result.step:3}  loss {result.loss:.4f}")


g = sw.Graph(seed=0)
score = Recommender()(g.input("user", BATCH, "int32"), g.input("item", BATCH, "int32"))
liked = g.input("liked", BATCH, "bool")
loss = ops.binary_cross_entropy_with_logits(score, liked)
accuracy = ((score > 0) == liked).mean()
# It asks for the CPU so that it runs anywhere. Otherwise a host with GPUs must have enough.
plan = sw.plan(loss, sw.optim.AdamW(lr=0.05), devices=3, device="cpu")

random = np.random.default_rng(0)
tastes = random.normal(size=(USERS, 2)) @ random.normal(size=(2, ITEMS))
user, item = random.integers(USERS, size=8192), random.integers(ITEMS, size=8192)
columns = {"user": user, "item": item, "liked": tastes[user, item] > 0}
held_out = {name: column[:BATCH] for name, column in columns.items()}
print("Largest difference from one device:", plan.verify(held_out).error)

with tempfile.TemporaryDirectory() as folder, sw.launch(plan) as job:
    files = {name: Path(folder, f"{name}.npy") for name in columns}
    for name, file in files.items():
        np.save(file, columns[name][BATCH:])
    job.fit(sw.data.arrays(files), steps=200, callback=report)
    print(f"Accuracy on held-out samples: {job.evaluate(held_out, accuracy):.2f}")
