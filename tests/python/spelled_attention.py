"""Attention and masks as models spell them, in code that runs on PyTorch's tensors and on ours."""

import math

import numpy as np
import torch
from common import normal

import shardwright as sw
from shardwright import _arrays, _core, ops
from shardwright._plan import named_arrays

INF = math.inf
MIN = float(np.finfo(np.float32).min)
BATCH, HEADS, SIZE = 4, 4, 4


def feeds_for(queries, keys):
    """The samples are padded on the left, on the right, in holes, and all over."""
    at = np.arange(keys)
    padding = np.stack([at >= keys // 2, at <= keys // 2, at % 3 != 1, at < 0]).astype(np.int64)
    positions = np.stack([at % 3, at + 5, at * 0, np.where(at < 2, at, at - 1)])
    documents = np.stack([at % 2, at // 3, at * 0, -at])
    weights = normal(BATCH, HEADS, queries, SIZE, seed=9).astype(np.float32)
    return {"padding": padding, "positions": positions, "documents": documents, "weights": weights}


class Kit:
    """The tensors of one attention. `f` is `torch` or our `ops`, which share most names."""

    def __init__(self, queries, keys):
        self.queries, self.keys = queries, keys
        self.feeds = feeds_for(queries, keys)
        self.parameters = {}
        self.q = self.parameter("q", BATCH, HEADS, queries, SIZE)
        self.k, self.v = (self.parameter(name, BATCH, HEADS, keys, SIZE) for name in "kv")
        self.padding, self.positions, self.documents, self.weights = map(self.input, self.feeds)
        self.query, self.key = self.arange(queries)[:, None], self.arange(keys)
        self.causal = self.key <= self.query
        self.real = self.padding[:, None, None, :] != 0

    def scores(self):
        return self.q @ self.k.transpose(-1, -2) * 0.5

    def mix(self, scores):
        return self.dropout(scores.softmax(-1)) @ self.v

    def dropout(self, weights):
        return weights

    def additive(self, seen, level=MIN):
        return self.f.where(seen, 0.0, level)

    def stored(self, lowest, highest):
        distance = np.arange(self.keys) - np.arange(self.queries)[:, None]
        return self.constant((lowest <= distance) & (distance <= highest))

    def repeated(self, x):
        grouped = x[:, :2, None].expand((BATCH, 2, 2, self.keys, SIZE))
        return grouped.reshape(x.shape)

    def same(self, numbers):
        return numbers[:, None, :, None] == numbers[:, None, None, :]


class TorchKit(Kit):
    f, arange, constant = torch, staticmethod(torch.arange), staticmethod(torch.tensor)

    def parameter(self, name, *shape):
        value = torch.tensor(normal(*shape, seed=ord(name[0])), dtype=torch.float32)
        return self.parameters.setdefault(name, value.requires_grad_())

    def input(self, name):
        return torch.tensor(self.feeds[name])

    def attend(self, mask, k=None, v=None):
        k, v = (self.k, self.v) if k is None else (k, v)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(self.q, k, v, mask)

    def results(self, y):
        (y.nan_to_num(0.0) * self.weights).sum().backward()
        found = {name: x.grad for name, x in self.parameters.items() if x.grad is not None}
        return {name: x.detach().numpy() for name, x in (found | {"y": y}).items()}


class OurKit(Kit):
    f = ops

    def __init__(self, queries, keys, dropout_p=0.0):
        self.graph, self.dropout_p, self.dropped = sw.Graph(), dropout_p, None
        self.arange, self.constant = self.graph.arange, self.graph.constant
        super().__init__(queries, keys)

    def parameter(self, name, *shape):
        return self.graph.parameter(name, normal(*shape, seed=ord(name[0])).astype(np.float32))

    def input(self, name):
        return self.graph.input(name, self.feeds[name].shape, self.feeds[name].dtype)

    def dropout(self, weights):
        self.dropped = ops.dropout(weights, self.dropout_p)
        return self.dropped

    def attend(self, mask, k=None, v=None):
        k, v = (self.k, self.v) if k is None else (k, v)
        return ops.scaled_dot_product_attention(self.q, k, v, mask, self.dropout_p)

    def plan(self, y, *more, **options):
        loss = (ops.where(ops.isnan(y), 0, y) * self.weights).sum()
        return sw.plan([loss, y, *more], sw.optim.SGD(0.0), **{"device": "cpu"} | options)

    def results(self, y, *more, compiles=False, **options):
        job = _core.LocalJob(self.plan(y, *more, **options)._handle, compiles)
        job.run(named_arrays(self.feeds, "feed"))
        found = job.gradients() | {"y": job.outputs()["$output1"]}
        return {name: _arrays.to_numpy(x) for name, x in found.items()}


def assert_same(ours, theirs):
    """A NaN among the weights spreads through PyTorch's gradients, so then only results count."""
    for name in ["y"] if any(np.isnan(x).any() for x in theirs.values()) else theirs:
        actual = ours.get(name, np.zeros_like(theirs[name]))
        np.testing.assert_allclose(actual, theirs[name], rtol=2e-5, atol=2e-5, err_msg=name)


def assert_equals_torch(spell, queries, keys):
    ours, theirs = OurKit(queries, keys), TorchKit(queries, keys)
    assert_same(ours.results(spell(ours)), theirs.results(spell(theirs)))


def packed(t, window=None):
    """As `transformers` masks documents whose positions start again."""
    before = t.f.concat([t.positions[:, :1] - 1, t.positions[:, :-1]], 1)
    documents = (t.positions - before != 1).cumsum(-1)
    query, key = t.positions[:, None, :, None], t.positions[:, None, None, :]
    seen = (key <= query) & t.same(documents)
    return seen if window is None else seen & (key > query - window)


def unmasked(t):
    """As `transformers` 4 let a row that sees nothing see everything."""
    mask = t.additive(t.causal & t.real)
    return mask * ~(mask == MIN).all(-1, True)


def filled_in_turn(t):
    mask = t.additive(t.causal)
    return t.f.where(mask + t.padding[:, None, None, :] == 0, MIN, mask)


def inverted(t):
    mask = 1.0 - t.padding[:, None, None, :].float()
    return mask.masked_fill(mask.bool(), MIN)


def in_three_dimensions(t):
    q, k, v = (x.reshape((BATCH * HEADS, -1, SIZE)) for x in (t.q, t.k, t.v))
    scores = t.f.bmm(q * 0.5, k.transpose(1, 2)).reshape((BATCH, HEADS, t.queries, t.keys))
    scores = (scores + t.additive(t.causal & t.real)).reshape((-1, t.queries, t.keys))
    return t.f.bmm(t.dropout(scores.softmax(-1)), v).reshape(t.q.shape)


def by_einsum(t):
    q, k, v = (x.transpose(1, 2) for x in (t.q, t.k, t.v))
    scores = t.f.einsum("bthd,bshd->bhst", k / 2, q).masked_fill(~t.causal, -INF)
    return t.f.einsum("bthd,bhst->bshd", v, t.dropout(scores.softmax(3))).transpose(1, 2)


def grouped(t):
    scores = t.q @ t.repeated(t.k).transpose(2, 3) + t.additive(t.causal & t.real)
    return t.dropout(scores.softmax(-1)) @ t.repeated(t.v)


def with_nan_zeroed(t, mask):
    weights = (t.scores() + mask).softmax(-1)
    return t.dropout(t.f.where(t.f.isnan(weights), 0.0, weights)) @ t.v


def gathered(t):
    places = t.constant(np.arange(BATCH * t.keys).reshape(BATCH, 1, 1, t.keys))
    return t.attend((t.padding.reshape(-1)[places] != 0) & t.stored(-2, 0))


# None of these may take memory that is quadratic in the sequence.
LINEAR = {
    "padded": lambda t: t.attend(t.stored(-INF, 0) & t.real),
    "window": lambda t: t.attend(t.stored(-2, 0).expand((BATCH, 1, t.queries, t.keys))),
    "both sides": lambda t: t.attend((t.f.abs(t.key - t.query) <= 2) & t.real),
    "shifted": lambda t: t.attend(t.stored(1, 3)),
    "earlier": lambda t: t.attend(t.key + 1 < t.query),
    "triangle": lambda t: t.attend(t.real.expand((BATCH, 1, t.queries, t.keys)).tril(1)),
    "packed": lambda t: t.attend(packed(t)),
    "packed window": lambda t: t.mix(t.scores() + t.additive(packed(t, 2))),
    "documents": lambda t: t.attend(t.same(t.documents) & t.real),
    "chunks": lambda t: t.attend((t.key // 2 == t.query // 2) & t.causal),
    "starts": lambda t: t.attend(t.causal & (t.key > t.documents[:, None, :, None])),
    "padded queries": lambda t: t.attend(t.real & t.real.transpose(2, 3)),
    "gathered": gathered,
    "repeated heads": lambda t: t.attend(t.causal & t.real, t.repeated(t.k), t.repeated(t.v)),
    "additive": lambda t: t.attend(t.additive(t.causal & t.real)),
    "unmasked": lambda t: t.attend(unmasked(t)),
    "filled in turn": lambda t: t.attend(filled_in_turn(t)),
    "plain": lambda t: t.mix(t.scores()),
    "infinite": lambda t: t.mix(t.scores().masked_fill(t.stored(1, INF), -INF)),
    "nan": lambda t: t.mix(t.scores() + t.additive(t.causal & t.real, -INF)),
    "nan zeroed": lambda t: with_nan_zeroed(
        t, t.additive(t.causal & (t.real | (t.key == 0)), -INF)
    ),
    "finite": lambda t: t.mix(t.scores() + t.additive(t.causal & t.real)),
    "finite queries": lambda t: t.mix(t.scores() + t.additive(t.real & t.real.transpose(2, 3))),
    "filled": lambda t: t.mix(t.scores().masked_fill(~(t.causal & t.real), -1e9)),
    "filled keys": lambda t: t.mix(t.scores().masked_fill(~t.real, -1e9)),
    "inverted": lambda t: t.mix(t.scores() + inverted(t)),
    "multiplied": lambda t: t.mix(t.scores() + (1.0 - t.padding[:, None, None, :]) * MIN),
    "any whole numbers": lambda t: t.mix(t.scores() + t.documents[:, None, None, :] * -1e12),
    "small level": lambda t: t.mix(t.scores() + t.additive(t.real, -3.0)),
    "hard and soft": lambda t: t.mix(t.scores().masked_fill(~t.causal, -INF) + t.additive(t.real)),
    "capped": lambda t: t.mix(t.f.tanh(t.scores() / 0.7) * 0.7 + t.additive(t.causal & t.real)),
    "trained bias": lambda t: t.mix(
        t.scores() + t.parameter("bias", HEADS, 1, t.keys) + t.additive(t.real)
    ),
    "three dimensions": in_three_dimensions,
    "einsum": by_einsum,
    "grouped": grouped,
}


def with_scores_read(t):
    scores = t.scores()
    return t.mix(scores) + scores.mean(-1, True)


# These look like the above, but keep a dense mask or are no attention.
DENSE = {
    "dilated": lambda t: t.attend(t.causal & ((t.query - t.key) % 2 == 0)),
    "prefix": lambda t: t.attend(t.causal | t.real),
    "almost a band": lambda t: t.attend(t.constant(np.tri(t.queries, t.keys) * 2 > normal(t.keys))),
    "other positions": lambda t: t.attend(
        t.same(t.documents) & (t.positions[:, None, None, :] <= t.positions[:, None, :, None])
    ),
    "absolute positions": lambda t: t.attend(packed(t) & (t.positions[:, None, None, :] != 1)),
    "two masks": lambda t: t.mix(t.scores() + t.additive(t.causal) + t.additive(t.real)),
    "two levels": lambda t: t.mix(t.scores() + t.additive(t.causal, -1e12) + t.additive(t.real)),
    "unknown levels": lambda t: t.mix(
        t.scores() + t.additive(t.causal) + (1.0 - t.padding[:, None, None, :]) * MIN
    ),
    "unknown levels, nan zeroed": lambda t: with_nan_zeroed(
        t, t.f.where(t.causal & t.real, t.weights[..., :1], -INF).abs() * -1.0
    ),
    "small fill": lambda t: t.mix(t.scores().masked_fill(~t.causal, -2.0)),
    "small causal level": lambda t: t.mix(t.scores() + t.additive(t.causal, -2.0)),
    "filled and added": lambda t: t.mix(t.scores().masked_fill(~t.causal, MIN) + inverted(t)),
    "negative scale": lambda t: t.mix(t.scores() * -1.0),
    "masked before the cap": lambda t: t.mix(t.f.tanh(t.scores() + t.additive(t.causal))),
    "softmax over queries": lambda t: t.scores().softmax(-2) @ t.v,
    "transposed weights": lambda t: t.scores().softmax(-1).transpose(2, 3) @ t.v,
    "detached scores": lambda t: t.mix(t.scores().detach()),
    "detached weights": lambda t: t.scores().softmax(-1).detach() @ t.v,
    "detached bias": lambda t: t.mix(t.scores() + t.parameter("bias", t.keys).detach()),
    "masked weights": lambda t: (t.scores().softmax(-1) * t.causal) @ t.v,
    "scores read": with_scores_read,
}


def random_condition(t, random, depth):
    """A bool that broadcasts to the scores. The same seed gives the same one for each kit."""
    pick, number = random.integers, int(random.integers(-3, 4))
    if depth > 0:
        a, b = (random_condition(t, random, depth - 1 - pick(2)) for _ in "ab")
        return [
            *[lambda: a & b] * 4,
            lambda: a | b,
            lambda: ~(~a | ~b),
            lambda: a ^ b,
            lambda: a.float() * b.float() > 0.5,
            lambda: t.additive(a) + t.additive(b) == 0,
            lambda: t.f.where(a, b, t.causal),
            lambda: (a & (t.key + t.query >= 0)).tril(number) & b,
            lambda: (a & (t.key + t.query >= 0)).flip((-1,)) & ~b,
        ][pick(12)]()
    of_keys = [t.key, t.key * 2, t.documents[:, None, None, :], t.positions[:, None, None, :]]
    of_queries = [t.query, t.query // 2, t.arange(HEADS)[:, None, None], t.query * 0]
    if t.queries <= t.keys:
        first = t.keys - t.queries
        of_queries += [x[:, None, first:, None] for x in (t.documents, t.positions)]
    key, query = of_keys[pick(4)], of_queries[pick(len(of_queries))] + number
    return [
        lambda: t.real,
        lambda: t.causal,
        lambda: t.stored(number - 2, number + int(pick(4))),
        lambda: t.f.abs(t.key - t.query) != number,
        lambda: key <= query,
        lambda: key > query,
        lambda: key == query,
        lambda: query != 0,
    ][pick(8)]()


def random_attention(seed):
    def spell(t):
        random = np.random.default_rng(seed)
        a, b = (random_condition(t, random, random.integers(3)) for _ in "ab")
        whole = t.key + t.query >= 0
        return [
            lambda: t.attend(a & whole),
            lambda: t.attend(t.additive(a & whole) + t.additive(b, -INF)),
            lambda: t.mix(t.scores() + t.additive(a)),
            lambda: t.mix(t.scores() + t.additive(a) + t.additive(b)),
            lambda: t.mix(t.scores().masked_fill(~a, -1e10).masked_fill(~b, MIN)),
            lambda: t.mix(t.scores().masked_fill(~a, -INF) + t.additive(b, -1.0)),
        ][seed % 6]()

    return spell
