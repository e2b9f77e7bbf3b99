"""A transformer in two pipeline stages of two workers each, which learns to count in steps."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import shardwright as sw
from shardwright import nn, ops

VOCABULARY, WIDTH, BATCH, SEQ, STEPS = 16, 32, 16, 12, 150


class Block(nn.Module):
    def __init__(self) -> None:
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attn = nn.Attention(WIDTH, heads=4, causal=True, rope_theta=100)
        self.mlp = nn.Sequential(
            up=nn.Linear(WIDTH, 4 * WIDTH), act=nn.GELU(), down=nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: sw.Tensor) -> sw.Tensor:
        mixed: sw.Tensor = x + self.attn(self.norm1(x))
        result: sw.Tensor = mixed + self.mlp(self.norm2(mixed))
        return result


def batches() -> Iterator[dict[str, NDArray[np.int64]]]:
    random = np.random.default_rng(0)
    while True:
        start, stride = (
            random.integers(VOCABULARY, size=(BATCH, 1)),
            random.integers(1, 4, (BATCH, 1)),
        )
        text = (start + stride * np.arange(SEQ + 1)) % VOCABULARY
        yield {"tokens": text[:, :-1], "targets": text[:, 1:]}


def report(result: sw.StepResult) -> None:
    if result.step == 1 or result.step % 30 == 0:
        print(f"step {result.step:3}  loss {result.loss:.4f}")


model = nn.Sequential(
    embed=nn.Embedding(VOCABULARY, WIDTH),
    blocks=nn.Sequential(Block(), Block()),
    norm=nn.RMSNorm(WIDTH),
    head=nn.Linear(WIDTH, VOCABULARY),
)
g = sw.Graph(seed=0)
logits = model(g.input("tokens", (BATCH, SEQ), "int32"))
loss = ops.cross_entropy(logits, g.input("targets", (BATCH, SEQ), "int32"))

# The model is finished, and is now marked. The planner decides the rest.
for stage, block in enumerate(model.blocks):
    block.set_stage(stage)
    block.mlp.recompute()
for up in g.primitives("blocks.*.mlp.up"):
    up.shard(((1, 1, 1), (2, 1)))

optimizer = sw.optim.AdamW(
    sw.lr.cosine(1e-2, STEPS, warmup_steps=10), groups={"*norm*": {"weight_decay": 0}}
)
# It asks for the CPU so that it runs anywhere. Otherwise a host with GPUs must have enough.
plan = sw.plan(loss, optimizer, clip_norm=1.0, devices=4, num_micro_batches=4, device="cpu")
print("Largest difference from one device:", plan.verify(next(batches())).error)
with sw.launch(plan) as job:
    job.fit(batches(), STEPS, callback=report)
