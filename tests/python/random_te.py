"""Random chains of tensor expressions, each also in NumPy, and random schedules for them."""

import contextlib
import random

import numpy as np

from shardwright import te

SUBSCRIPTS = [
    lambda i, j, k, n: i,
    lambda i, j, k, n: j,
    lambda i, j, k, n: i + k - 1,
    lambda i, j, k, n: j + k,
    lambda i, j, k, n: k,
    lambda i, j, k, n: i + j,
    lambda i, j, k, n: 2 * j - 1,
    lambda i, j, k, n: n - 1 - i,
    lambda i, j, k, n: (j + k) // 2,
    lambda i, j, k, n: (i + 3 * k) % n,
    lambda i, j, k, n: abs(j - 2),
    lambda i, j, k, n: 0 * i + 1,
]
PRODUCT = te.comm_reducer(lambda a, b: a * b, 1)
FOLDS = [(te.reduce_sum, np.sum), (te.reduce_max, np.max), (PRODUCT, np.prod)]


class Read:
    def __init__(self, dice, source):
        self.source = source
        self.at = [dice.choice(SUBSCRIPTS[: dice.choice([2, 12, 12])]) for _ in range(2)]
        self.edge = dice.choice(["zero", "clamp", "guard"])

    def expr(self, tensors, *indices):
        x = tensors[self.source]
        at = tuple(f(*indices, n) for f, n in zip(self.at, x.shape, strict=True))
        if self.edge != "guard":
            return x.with_boundary(self.edge)[at]
        outside = te.any(*(te.any(i < 0, i >= n) for i, n in zip(at, x.shape, strict=True)))
        return te.if_then_else(outside, 0.5, x[at])

    def values(self, arrays, *indices):
        x = arrays[self.source]
        at = [f(*indices, n) for f, n in zip(self.at, x.shape, strict=True)]
        near = tuple(np.clip(i, 0, n - 1) for i, n in zip(at, x.shape, strict=True))
        inside = (at[0] == near[0]) & (at[1] == near[1])
        return np.where(inside | (self.edge == "clamp"), x[near], 0.5 * (self.edge == "guard"))


class Step:
    def __init__(self, dice, earlier):
        self.shape = (dice.randint(1, 9), dice.randint(1, 9))
        self.reads = [
            Read(dice, earlier - 1),
            Read(dice, dice.choice([0, earlier - 1, dice.randrange(earlier)])),
        ]
        self.fold = dice.choice([None, None, *FOLDS])
        self.length = dice.randint(1, 7) if self.fold else 1

    @staticmethod
    def mix(library, a, b, i):
        return library.sin(a + 0.1 * i) + 0.5 * a * library.cos(b)

    def tensor(self, tensors):
        def element(i, j):
            k = te.reduce_axis(self.length) if self.fold else 0
            value = self.mix(
                te, *(read.expr(tensors, i, j, k) for read in self.reads), i.astype("float64")
            )
            return self.fold[0](value, axis=k) if self.fold else value

        return te.compute(self.shape, element, name=f"T{len(tensors)}")

    def array(self, arrays):
        indices = np.indices((*self.shape, self.length))
        value = self.mix(np, *(read.values(arrays, *indices) for read in self.reads), indices[0])
        return (self.fold[1] if self.fold else np.sum)(value, axis=2)


class Chain:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.x = np.random.default_rng(seed).normal(size=(dice.randint(1, 9), dice.randint(1, 9)))
        self.steps = [Step(dice, earlier) for earlier in range(1, dice.randint(2, 5))]

    def tensors(self, x):
        made = [x]
        for step in self.steps:
            made.append(step.tensor(made))
        return made

    def result(self, x):
        made = [x]
        for step in self.steps:
            made.append(step.array(made))
        return made[-1]

    def schedule(self, tensors):
        """Each primitive that is refused is passed over. `lower` may still refuse the whole."""
        dice, s = self.dice, te.create_schedule(tensors[-1])
        stages = tensors[1:]
        for place in reversed(range(len(stages))):
            with contextlib.suppress(ValueError):
                stages[place:place] = self._new_stage(s, stages[place])
        root, threads = stages[-1], {}
        for place in reversed(range(len(stages))):
            stage = s[stages[place]]
            for _ in range(dice.randint(0, 4)):
                with contextlib.suppress(ValueError):
                    self._reshape(stage)
            with contextlib.suppress(ValueError):
                host = s[dice.choice(stages[place + 1 : place + 3] or [root])]
                if stages[place] is root or dice.random() < 0.2:
                    self._bind(stage, threads if stages[place] is root else {})
                elif dice.random() < 0.25:
                    stage.compute_inline()
                else:
                    self._attach(stage, host, threads)
            with contextlib.suppress(ValueError):
                dice.choice([stage.vectorize, stage.unroll, id])(stage.loops[-1])
        return s

    def _new_stage(self, s, tensor):
        dice, stage = self.dice, s[tensor]
        choice = dice.randrange(6)
        if choice == 0:
            return [s.cache_write(tensor, "local")]
        if choice == 1:
            return [
                s.cache_read(stage.op.input_tensors[0], dice.choice(["local", "shared"]), [tensor])
            ]
        if choice == 2 and stage.op.reduce_axis:
            return [
                s.rfactor(
                    tensor, dice.choice(stage.split(stage.op.reduce_axis[0], dice.randint(1, 4)))
                )
            ]
        return []

    def _reshape(self, stage):
        dice, loops = self.dice, stage.loops
        choice, first = dice.randrange(5), dice.randrange(len(loops))
        if choice < 2:
            stage.split(loops[first], **{("factor", "nparts")[choice]: dice.randint(1, 4)})
        elif choice == 2:
            stage.fuse(*loops[first : first + 2])
        elif choice == 3:
            stage.reorder(*dice.sample(loops, len(loops)))
        else:
            stage.tile(loops[0], loops[-1], dice.randint(1, 3), dice.randint(1, 4))

    def _bind(self, stage, threads):
        for name in self.dice.sample(
            ["blockIdx.x", "threadIdx.x", "threadIdx.y", None], self.dice.randint(0, 3)
        ):
            loop = self.dice.choice(stage.loops)
            with contextlib.suppress(ValueError):
                stage.bind(loop, name) if name else stage.parallel(loop)
                if name and name.startswith("thread"):
                    threads[name] = loop.range.end

    def _attach(self, stage, host, threads):
        dice = self.dice
        stage.compute_at(host, dice.choice(host.loops))
        if dice.random() < 0.5:
            stage.set_scope("shared")
            for name, count in threads.items():
                if dice.random() < 0.7:
                    stage.bind(stage.split(dice.choice(stage.loops), count)[1], name)
