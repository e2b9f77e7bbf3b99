"""`parallel=` has one meaning for any graph, and a model carries it to its plans."""

from collections import Counter

import numpy as np
import pytest

import shardwright as sw
from shardwright import nn, ops

# The sizes of the preset llama-mini, with a shorter batch.
LAYERS, WIDTH, HEADS, KV_HEADS, FFN, VOCAB, BATCH, SEQ = 4, 256, 8, 2, 768, 256, 4, 8


def nn_llama():
    g = sw.Graph()
    tokens, targets = (g.input(name, (BATCH, SEQ), "int32") for name in ("tokens", "targets"))
    embed = nn.Embedding(VOCAB, WIDTH)
    x = embed(tokens)
    for _ in range(LAYERS):
        attention = nn.Attention(WIDTH, HEADS, KV_HEADS, causal=True, bias=False, rope_theta=1e4)
        x = x + attention(nn.RMSNorm(WIDTH)(x))
        h = nn.RMSNorm(WIDTH)(x)
        gate, up = (nn.Linear(WIDTH, FFN, bias=False)(h) for _ in range(2))
        x = x + nn.Linear(FFN, WIDTH, bias=False)(ops.silu(gate) * up)
    head = nn.Linear(WIDTH, VOCAB, bias=False)
    head.weight = embed.weight
    return ops.cross_entropy(head(nn.RMSNorm(WIDTH)(x)), targets)


def imported_llama():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        intermediate_size=FFN,
        vocab_size=VOCAB,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = sw.from_torch(transformers.LlamaForCausalLM(config), torch.zeros(BATCH, SEQ).long())
    return ops.cross_entropy(model.outputs[0], model.graph.input("targets", (BATCH, SEQ), "int32"))


def preset_llama(**options):
    return sw.models.preset("llama-mini", batch=BATCH, seq=SEQ, **options).loss


def collectives(plan, phase):
    return Counter((each.kind, str(each.groups)) for each in plan.collectives(phase))


def test_three_llamas_have_the_same_collectives():
    preset, *others = (
        sw.plan(make(), sw.optim.AdamW(), parallel="dp=2,tp=2,pp=2", clip_norm=1.0)
        for make in (preset_llama, nn_llama, imported_llama)
    )
    # Megatron-LM has two all-reduces a layer in each pass, and a stage here has two layers. The
    # embedding adds one and the loss three, and in the backward pass the head adds one.
    first, last = ("all_reduce", "[[0, 1], [2, 3]]"), ("all_reduce", "[[4, 5], [6, 7]]")
    forward, backward = collectives(preset, "forward"), collectives(preset, "backward")
    assert (forward[first], forward[last], backward[first], backward[last]) == (5, 7, 4, 5)
    for plan in others:
        assert (plan.devices, plan.parallel) == (8, preset.parallel)
        for phase in ("prologue", "forward", "backward", "epilogue"):
            assert collectives(plan, phase) == collectives(preset, phase), phase


def test_the_search_gives_degrees_the_same_meaning():
    text = "dp=2,tp=2,sp=1,num_micro_batches=1,recompute=none,zero=0"
    plain, searched = (
        sw.plan(nn_llama(), sw.optim.SGD(), parallel=text, precision="bf16-mixed", **options)
        for options in ({}, {"mode": "auto", "cluster": "a100:1x4"})
    )
    for phase in ("forward", "backward"):
        assert collectives(searched, phase) == collectives(plain, phase)


def test_a_models_layout_takes_effect_by_itself(tmp_path):
    def rows_held(loss, **options):
        plan = sw.plan(loss, sw.optim.AdamW(), **options)
        ((rows, _),) = plan.boxes("blocks.0.mlp.down.weight", 0)
        return plan.devices, rows.stop - rows.start

    loss = preset_llama(parallel="zero=3", devices=4)
    assert rows_held(loss) == (4, FFN // 4)
    assert rows_held(preset_llama(parallel="zero=3"), devices=2) == (2, FFN // 2)
    # An argument of sw.plan wins, even at its default.
    assert rows_held(loss, zero=0) == (4, FFN)
    assert rows_held(loss, devices=1) == (1, FFN)
    assert rows_held(loss, parallel="dp=2") == (2, FFN)
    loss.graph.save(tmp_path / "model.sw", loss)
    assert rows_held(sw.load(tmp_path / "model.sw").outputs()[0]) == (4, FFN // 4)


def test_a_models_layout_yields_to_fewer_devices_and_to_forward():
    loss = preset_llama(parallel="dp=4,zero=1,zero_group=2")
    assert sw.plan(loss, sw.optim.AdamW(), devices=1).devices == 1
    m = sw.models.preset("llama-mini", batch=BATCH, seq=SEQ, parallel="dp=1,num_micro_batches=2")
    across_samples = m.logits.reshape(BATCH * SEQ, -1).softmax(0)
    columns = sw.forward(across_samples, {"tokens": np.ones((BATCH, SEQ), np.int32)}, device="cpu")
    np.testing.assert_allclose(columns.sum(0), 1, rtol=1e-5)


def perceptron(norm=False):
    x = sw.Graph().input("x", (8, 6))
    layers = [nn.Linear(*sizes, bias=False) for sizes in [(6, 12), (12, 6)] * 2]
    for layer in layers:
        x = ops.gelu(layer(x))
    return ((x - x.mean(0) if norm else x) ** 2).mean(), layers


def test_a_graph_with_no_attention_takes_the_same_degrees():
    loss, _ = perceptron()
    plan = sw.plan(loss, sw.optim.SGD(0.1), parallel="dp=2,tp=2,pp=2,recompute=full")
    # Each stage has a column-parallel layer and a row-parallel one. Weights are [outputs, inputs].
    columns, rows = [(slice(0, 6), slice(0, 6))], [(slice(0, 6), slice(6, 12))]
    held = map(plan.boxes, loss.graph.parameters(), (0, 1, 4, 5))
    assert list(held) == [columns, rows, columns, rows]
    assert plan.verify({"x": np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)})
    # A mean over the batch rules out the micro-batches that a pipeline has by default.
    whole = sw.plan(perceptron(norm=True)[0], sw.optim.SGD(), parallel="pp=2")
    assert "num_micro_batches=1" in whole.parallel


def test_marks_are_obeyed_and_contradictions_are_refused():
    loss, layers = perceptron()
    layers[0].shard(((1, 2), (1, 2)))
    plan = sw.plan(loss, sw.optim.SGD(), parallel="tp=2")
    assert plan.boxes(loss.graph.parameters()[0], 0) == [(slice(0, 12), slice(0, 3))]
    assert plan.parallel.startswith("marks,")
    for options, cause in [
        ({"parallel": "pp=5"}, "the graph has 4"),
        ({"parallel": "dp=2,tp=2", "devices": 2}, "multiply to 4"),
        ({"parallel": "dp=2", "mode": "data_parallel"}, "semi_auto"),
        ({"parallel": ""}, "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sw.plan(perceptron()[0], sw.optim.SGD(), **options)
    layers[0].set_stage(0)
    layers[2].set_stage(1)
    with pytest.raises(ValueError, match="marks make 2 stage"):
        sw.plan(loss, sw.optim.SGD(), parallel="tp=2,pp=3")
