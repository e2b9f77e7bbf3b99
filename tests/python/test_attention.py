"""Attention's keywords, its errors, and the files that hold its earlier spellings."""

from pathlib import Path

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import nn, ops

DATA = Path(__file__).parent / "data"
AT = np.arange(6)
CAUSAL = AT[:, None] >= AT
STARTS = np.array([[0, 0, 2, 2, 9, 4], [-1, 0, 0, 3, 3, 3]])
MASK = normal(6, 6) > -0.5


def definition(q, k, v, seen, softcap=None, sinks=None):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bshd,bthd->bhst", q, k) / np.sqrt(q.shape[3])
    powers = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores) * seen
    totals = powers.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("bhst,bthd->bshd", powers / np.where(totals == 0, 1, totals), v)


def each_spelling():
    """What data/attention-v1.sw holds. Its marks shard heads, queries, keys and samples."""
    g = sw.Graph()
    x = g.parameter("x", normal(2, 6, 2, 4))
    by_heads, by_seq, whole = (1, 1, 2, 1), (1, 2, 1, 1), (1, 1, 1, 1)
    starts, mask, swapped = g.constant(STARTS), g.constant(MASK), x.swapaxes(1, 2)
    torch_op = ops.ScaledDotProductAttention(is_causal=True)
    results = [
        ops.Attention(True).shard((by_heads,) * 3)(x, x, x),
        ops.PackedAttention().shard(((2, 1, 1, 1),) * 3 + ((2, 1),))(x, x, x, starts),
        ops.MaskedAttention(True).shard((by_seq, whole, whole, (2, 1)))(x, x, x, mask),
        ops.MaskedAttention().shard((whole, by_seq, by_seq, (1, 2)))(x, x, x, mask),
        torch_op.shard((by_heads, whole, whole, (2, 1)))(swapped, swapped, swapped, mask),
    ]
    return g, [sum(ops.sin(y).sum() for y in results), *results]


def test_a_version_1_graph_and_its_plan_load_with_their_marks():
    x = normal(2, 6, 2, 4)
    packed = CAUSAL & (np.minimum(STARTS, AT)[:, None, :, None] <= AT)
    expected = [definition(x, x, x, seen) for seen in (CAUSAL, packed, CAUSAL & MASK, MASK)]
    expected.append(expected[2].swapaxes(1, 2))
    for outputs in (sw.load(DATA / "attention-v1.sw").outputs(), each_spelling()[1]):
        for actual, wanted in zip(sw.forward(outputs[1:], {}, devices=2), expected, strict=True):
            close(actual, wanted)
        plan = sw.load_plan(DATA / "attention-v1.plan", outputs[0], sw.optim.SGD(0.1))
        assert plan.devices == 2
        plan.verify({})


@pytest.mark.parametrize(
    ("file", "settings"),
    [("window-v1.plan", {}), ("window-packed-dropout-v1.plan", {"packed": True, "dropout": 0.1})],
)
def test_a_version_1_plan_of_a_model_with_a_window_loads(file, settings):
    model = sw.models.from_pretrained(DATA / "hf/mistral", seq=64, **settings)
    assert sw.load_plan(DATA / file, model.loss, sw.optim.SGD(0.1)).devices == 2


def test_a_version_1_plan_of_a_model_with_16_bit_weights_loads():
    loss = sw.onnx.load(DATA / "half.onnx").outputs[0].sum()
    assert sw.load_plan(DATA / "half-v1.plan", loss, sw.optim.SGD(0.1)).devices == 2


def test_a_choice_of_cudnn_passes_over_attention_with_dropout():
    g = sw.Graph()
    x = g.parameter("x", (2, 64, 2, 16), sw.init.normal(1))
    spelled = ops.dropout((x @ x.transpose(2, 3)).softmax(-1), 0.1) @ x
    loss = (ops.attention(x, x, x, dropout_p=0.1) + spelled).sum()
    options = {"device": "cuda", "precision": "bf16-mixed", "expansions": {"dnn": "cuDNN"}}
    assert sw.plan(loss, sw.optim.SGD(0.1), **options).peak_bytes > 0


def test_the_module_takes_the_whole_description_and_is_stored(tmp_path):
    g, x = sw.Graph(), normal(2, 6, 8)
    documents, real = np.array([[0, 0, 0, 1, 1, 1], [4, 2, 4, 4, 4, 4]]), np.array([AT > 1, AT < 5])
    layer = nn.Attention(8, 4, 2, causal=True, bias=False, window=3, softcap=2.0, sinks=True)
    given = {"documents": g.constant(documents), "key_mask": g.constant(real)}
    y = layer(g.input("x", x.shape, "float64"), **given)
    g.save(tmp_path / "graph.sw", y)
    names = [f"{name}.weight" for name in ("q", "k", "v", "out")]
    *projections, out = sw.forward([g.tensor(name) for name in names], {})
    seen = CAUSAL & (AT[:, None] - AT < 3) & real[:, None, None]
    seen = seen & (documents[:, None, :, None] == documents[:, None, None])
    q, k, v = ((x @ w.T).reshape(2, 6, -1, 2) for w in projections)
    expected = definition(q, k, v, seen, 2.0, np.zeros(4)).reshape(x.shape) @ out.T
    for result in (y, sw.load(tmp_path / "graph.sw").outputs()[0]):
        close(sw.forward(result, {"x": x}), expected)


def test_settings_may_still_follow_the_mask_by_position():
    g, x = sw.Graph(), normal(2, 6, 2, 4)
    q, mask = g.constant(x), g.constant(MASK)
    results = [ops.attention(q, q, q, mask, True), ops.MaskedAttention()(q, q, q, mask, True)]
    for actual in sw.forward(results, {}):
        close(actual, definition(x, x, x, CAUSAL & MASK))


def test_a_loop_over_samples_with_masks_and_sinks_is_sharded_by_sample():
    g = sw.Graph()
    x, real = g.input("x", (4, 6, 2, 4), "float64"), g.input("real", (4, 6), "bool")
    shared = {"sinks": g.parameter("sinks", normal(2)), "bias": g.parameter("bias", normal(6, 6))}
    rows = [ops.attention(*[x[b][None]] * 3, key_mask=real[b], **shared) for b in range(4)]
    plan = sw.plan(ops.concat(rows).square().mean(), sw.optim.SGD(0.1), num_micro_batches=2)
    plan.verify({"x": normal(4, 6, 2, 4), "real": normal(4, 6) > -0.5})


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"window": -2}, ValueError, "window must be at least 1"),
        ({"window_left": -2}, ValueError, "window_left must be from 0"),
        ({"softcap": -1.0}, ValueError, "softcap must be finite"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"documents": np.zeros((2, 5), int)}, ValueError, r"documents has shape \[2, 5\]"),
        ({"documents": np.zeros((2, 6))}, TypeError, "documents"),
        ({"key_documents": np.zeros((2, 6), int)}, TypeError, "needs documents"),
        ({"key_mask": np.zeros((2, 6))}, TypeError, "key_mask must be bool"),
        ({"bias": np.zeros((3, 6, 6))}, ValueError, "must broadcast to the scores"),
        ({"sinks": np.zeros(3)}, ValueError, r"sinks has shape \[3\], but must be \[heads\]"),
    ],
)
def test_a_bad_description_is_refused(given, error, message):
    g = sw.Graph()
    q = g.input("q", (2, 6, 2, 4))
    given = {k: g.constant(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    with pytest.raises(error, match=message):
        ops.attention(q, q, q, **given)
