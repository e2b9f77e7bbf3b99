import numpy as np
import pytest

import shardwright as sw

TYPES = ["bool", *(f"{u}int{bits}" for u in ("u", "") for bits in (8, 16, 32, 64))]
TYPES += ["float16", "bfloat16", "float32", "float64"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def close(actual, expected, tolerance=1e-12):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def sweep(cases, quick):
    """The cases for `parametrize`. `make test` runs those in `quick`, and `test-long` the rest."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.long) for case in cases]


class Regression:
    """mean((x @ w - y) ** 2) in float64, and its gradient by arithmetic."""

    def __init__(self):
        self.w = normal(4, 3)
        self.feeds = {"x": normal(8, 4), "y": normal(8, 3)}
        self.graph = g = sw.Graph()
        self.x = g.input("x", (8, 4), "float64")
        self.prediction = self.x @ g.parameter("w", self.w)
        self.loss = ((self.prediction - g.input("y", (8, 3), "float64")) ** 2).mean()

    def error(self, w):
        return self.feeds["x"] @ w - self.feeds["y"]

    def gradient(self, w):
        return self.feeds["x"].T @ self.error(w) * 2 / 24

    def after(self, steps, lr):
        w = self.w
        for _ in range(steps):
            w = w - lr * self.gradient(w)
        return w

    def launch(self, optimizer=None, **options):
        return sw.launch(sw.plan(self.loss, optimizer or sw.optim.SGD(0.1), **options), "cpu")
