import contextlib
import inspect
import math
import os
import random
import warnings

import numpy as np
import pytest

import shardwright as sw
from shardwright import _core, nn, ops

REFUSALS = (TypeError, ValueError, sw.PlanError)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x @ x, ValueError, r"MatMul .*\[2, 3\] and \[2, 3\].*must be equal"),
        (lambda x: x + x.T, ValueError, "Add .*must be equal or 1"),
        (lambda x: x.reshape(4, -1), ValueError, "Reshape .*6 elements"),
        (lambda x: x.sum(2), ValueError, "ReduceSum .*axis 2 is outside"),
        (lambda x: ops.embedding(x, x), TypeError, "Gather .*must be integers.*astype"),
        (lambda x: ops.softmax(x > 0), TypeError, "Softmax .*must be a float.*astype"),
        (lambda x: x & x, TypeError, "BitwiseAnd .*bools and integers"),
        (lambda x: x.astype("float8"), TypeError, '"float8" .*The types are bool,'),
        (lambda x: x[2], ValueError, "indexing .*must be from -2 to 1"),
        (lambda x: x[x > 0], TypeError, "indexing .*use where"),
        (lambda x: ops.einsum("ij,ij,j", x, x), ValueError, "Einsum .*a term for each"),
        (lambda x: nn.Linear(4, 4)(x), ValueError, "MatMul .*3 in input 0 and 4 in input 1"),
        (lambda x: x + sw.Graph().input("x", 3), ValueError, "Add.*one Graph"),
        (lambda x: bool(x), TypeError, "the tensor .*ops.where"),
    ],
)
def test_an_error_names_the_op_the_line_and_the_remedy(call, error, message):
    with pytest.raises(error, match=rf"^test_errors.py:{call.__code__.co_firstlineno}: {message}"):
        call(sw.Graph().input("x", (2, 3)))


def test_constant_indices_are_checked():
    with pytest.raises(ValueError, match=r"test_errors.py:\d+: .* is 2, but must be from -2 to 1"):
        sw.plan(sw.Graph().input("x", (2, 3))[[0, 2]])


class Fuzzer:
    """Calls that mostly fit a signature, with values that mostly do not suit it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.graph = g = sw.Graph()
        shapes = [(), (1,), (3,), (2, 3), (3, 3), (2, 3, 2, 2)]
        self.tensors = [g.parameter(f"w{i}", shape, 0.5) for i, shape in enumerate(shapes)]
        self.tensors += [
            self.tensors[2][:0],
            self.tensors[3][:, :0],
            self.tensors[5][:, :0],
            self.tensors[5][:, :, :0],
        ]
        self.tensors += [
            t.astype(self.random.choice(["bool", "int8", "uint64", "int64", "float16"]))
            for t in self.tensors
        ]

    def integer(self):
        return self.random.choice([-2, -1, 0, 0, 1, 1, 2, 3, 2**31, 2**62, 2**63 - 1, -(2**63)])

    def value(self, kind):
        choose = self.random.choice
        makers = {
            "Tensor": lambda: choose(self.tensors),
            "Tensor[]": lambda: [choose(self.tensors)] * choose([0, 1, 2]) + [choose(self.tensors)],
            "number": lambda: choose([self.integer(), 0.5, math.nan, -math.inf, True, 2**64 - 1]),
            "bool": lambda: choose([True, False]),
            "int": self.integer,
            "str": lambda: choose(
                ["", "none", "sum", "reflect", "wrap", "...i,...i", "ii->i", "i,j->", "...", "é"]
            ),
            "int[]": lambda: [self.integer() for _ in range(choose([0, 1, 1, 2, 2, 4, 20]))],
            "float[]": lambda: [choose([0.5, 2, 0, -1, 1e30, math.nan])] * choose([0, 1, 2]),
            "pairs": lambda: [(self.integer(), self.integer())] * choose([1, 2]),
            "dtype": lambda: choose(["bool", "uint16", "bfloat16"]),
            "junk": lambda: choose(
                [None, object(), b"x", "\ud800", 10**30, {}, np.ones((2, 0)), [[[]]], 1j]
            ),
        }
        alike = {
            "float": "number",
            "Tensor...": "Tensor[]",
            "Tensor | number": choose(["Tensor", "number"]),
        }
        return makers[choose(list(makers)) if kind is None else alike.get(kind, kind)]()


def test_no_op_crashes_when_called_or_planned():
    planned = 0
    for seed, function in enumerate(_core.functions() * int(os.environ.get("FUZZ_ROUNDS", 1))):
        fuzzer = Fuzzer(seed)
        for overload in function.overloads * 20:
            required = [p for p in overload.parameters if p.default is None]
            given = overload.parameters[
                : fuzzer.random.randint(len(required), len(overload.parameters))
            ]
            arguments = [
                fuzzer.value(p.kind if fuzzer.random.random() < 0.95 else None) for p in given
            ]
            with contextlib.suppress(*REFUSALS):
                result = getattr(ops, function.name)(*arguments)
                y = result[0] if isinstance(result, tuple) else result
                sw.plan([y.float().sum() + fuzzer.tensors[0], y], sw.optim.SGD(), devices=2)
                planned += 1
    assert planned > 2000


def test_no_other_call_crashes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("ignore")
    fuzzer = Fuzzer(0)
    x = fuzzer.tensors[3]
    holders = [
        sw,
        sw.init,
        sw.lr,
        sw.optim,
        sw.data,
        nn,
        fuzzer.graph,
        x,
        ops.MatMul(),
        sw.plan(x),
        nn.Linear(3, 2),
    ]
    refused = 0
    for holder in holders:
        for name in dir(holder):
            member = getattr(holder, name) if not name.startswith("_") else None
            if not callable(member) or name in ("verify", "forward") or inspect.ismodule(member):
                continue
            for count in [0, 1, 2, 3] * 5:
                try:
                    member(*(fuzzer.value(None) for _ in range(count)))
                except (*REFUSALS, sw.Error, MemoryError):
                    refused += 1
    assert refused > 2000
