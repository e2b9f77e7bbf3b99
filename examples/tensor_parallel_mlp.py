"""An MLP whose hidden layer is sharded over four workers, from two marks."""

import numpy as np
from numpy.typing import NDArray

import shardwright as sw
from shardwright import ops

g = sw.Graph(seed=0)
x, y = g.input("x", (64, 16)), g.input("y", (64, 4))
w1 = g.parameter("w1", (16, 256), sw.init.normal(0.1))
w2 = g.parameter("w2", (256, 4), sw.init.normal(0.1))

# Columns and then rows, so that the forward pass has one all-reduce.
up = ops.MatMul().shard(((1, 1), (1, 4))).set_prim_instance_name("up")
down = ops.MatMul().shard(((1, 4), (4, 1))).set_prim_instance_name("down")
loss = ops.mse_loss(down(ops.gelu(up(x, w1)), w2), y)

# It asks for the CPU so that it runs anywhere. Otherwise a host with GPUs must have enough.
plan = sw.plan(loss, sw.optim.AdamW(lr=1e-2), devices=4, device="cpu")
print(plan)

random = np.random.default_rng(0)


def batch() -> dict[str, NDArray[np.float64]]:
    inputs = random.uniform(-2, 2, (64, 16))
    return {"x": inputs, "y": np.sin(inputs[:, :4])}


print("Largest difference from one device:", plan.verify(batch()).error)
with sw.launch(plan) as job:
    for step in range(1, 101):
        result = job.step(batch())
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}  loss {result.loss:.4f}")
