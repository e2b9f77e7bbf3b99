"""Numbers that tests/oracle/oracle.h computes too, so that they need not be stored."""

import math

import numpy as np
import torch
from torch import Tensor


def pattern(name: str, *shape: int) -> Tensor:
    """Float64 values in [-1, 1) that float32 holds exactly: SplitMix64, seeded by the name."""
    seed = 0
    for byte in name.encode():
        seed = (seed * 131 + byte) % 2**64
    bits = np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((bits >> np.uint64(48)) / 2.0**15 - 1).reshape(shape)
