"""Spelled attention and computed masks become the attention op, and still equal PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from common import normal, sweep
from spelled_attention import (
    BATCH,
    DENSE,
    HEADS,
    LINEAR,
    MIN,
    OurKit,
    TorchKit,
    assert_equals_torch,
    assert_same,
    random_attention,
)

import shardwright as sw
from shardwright import ops

LONG = 2048
SLOW_ATTENTION = {"dense_attention_mask", "unrecognized_attention"}
pytestmark = pytest.mark.filterwarnings("ignore:no gradient reaches")


def slow_attention(plan):
    return {path.kind for path in plan.slow_paths} & SLOW_ATTENTION


@pytest.mark.parametrize("name", LINEAR | DENSE)
def test_values_and_gradients_equal_pytorchs(name):
    for length in (1, 2, 7):
        assert_equals_torch((LINEAR | DENSE)[name], length, length)


@pytest.mark.parametrize("name", ["padded", "shifted", "earlier", "finite", "three dimensions"])
def test_queries_and_keys_may_differ_in_number(name):
    for queries, keys in ((1, 5), (5, 1), (3, 6), (6, 3)):
        assert_equals_torch(LINEAR[name], queries, keys)


@pytest.mark.parametrize("first", sweep(range(0, 2000, 100), [0]))
def test_random_masks_equal_their_dense_values(first):
    for seed in range(first, first + 100):
        queries, keys = [(5, 5), (3, 6), (6, 4), (1, 4), (2, 2)][seed % 5]
        print("seed", seed)
        assert_equals_torch(random_attention(seed), queries, keys)


@pytest.mark.parametrize("name", LINEAR)
def test_a_plan_holds_nothing_quadratic(name):
    peaks = []
    for length in (LONG // 2, LONG):
        kit = OurKit(length, length)
        plan = kit.plan(LINEAR[name](kit))
        assert not slow_attention(plan)
        peaks.append(plan.peak_bytes)
    assert peaks[1] <= 2.02 * peaks[0]


def test_the_cpus_kernels_give_blind_rows_too():
    ours, theirs = OurKit(40, 40), TorchKit(40, 40)
    spell = LINEAR["capped"]
    assert_same(ours.results(spell(ours), compiles=True), theirs.results(spell(theirs)))


@pytest.mark.parametrize("attention", ["fused", "unfused"])
@pytest.mark.parametrize("level", [MIN, -1e9])
def test_a_mask_of_unknown_size_gives_blind_rows_their_gradients(attention, level):
    def spell(t):
        return t.attend(t.f.where(t.causal & t.real, t.weights[..., :1], level))

    ours, theirs = OurKit(40, 40), TorchKit(40, 40)
    found = ours.results(spell(ours), compiles=True, attention=attention)
    assert_same(found, theirs.results(spell(theirs)))


def test_the_edge_of_a_band_is_where_float32_puts_it():
    assert_equals_torch(lambda t: t.attend((t.query - t.key).float() * 0.1 <= 0.9), 12, 12)


@pytest.mark.filterwarnings("ignore:the 2 micro-batches")
@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_over_samples_with_dropout_takes_micro_batches(fused):
    g = sw.Graph()
    x = g.input("x", (4, 2, 6, 4), "float64") @ g.parameter("w", normal(4, 4))
    seen = g.arange(6) <= g.arange(6)[:, None]

    def attend(q):
        if fused:
            return ops.scaled_dot_product_attention(q, q, q, seen, 0.2)
        return ops.dropout((q @ q.transpose(1, 2)).softmax(-1), 0.2) @ q

    rows = [x[b].expand((2, 2, 6, 4)) if fused else x[b] for b in range(4)]
    loss = ops.stack([attend(row) for row in rows]).square().mean()
    plan = sw.plan(loss, sw.optim.SGD(0.1), num_micro_batches=2)
    assert fused or not plan.warnings
    assert plan.verify({"x": normal(4, 2, 6, 4)})


@pytest.mark.parametrize("name", ["finite", "inverted", "filled", "three dimensions", "einsum"])
def test_fetching_the_weights_changes_neither_results_nor_dropout(name):
    kit = OurKit(7, 7, dropout_p=0.4)
    y = LINEAR[name](kit)
    assert_same(kit.results(y), kit.results(y, kit.dropped))
    assert np.abs(kit.results(y)["y"] - sw.forward(y, kit.feeds)).max() > 0.1


def test_a_marked_node_stays_as_it_is_spelled():
    kit = OurKit(LONG, LONG)
    y = kit.mix(kit.scores())
    fused = kit.plan(y, devices=2).peak_bytes
    y.primitive.shard(((1, 1, 1, 2), (1, 1, 2, 1)))
    plan = kit.plan(y, devices=2)
    assert plan.peak_bytes > BATCH * HEADS * LONG * LONG * 2 > 10 * fused


@pytest.mark.parametrize("by_query", [False, True])
def test_marks_do_not_change_blind_rows_in_float64(by_query):
    kit = OurKit(5, 5)
    y = kit.mix(kit.scores() + kit.additive(kit.causal & kit.real if by_query else kit.real, -1e9))
    y.primitive.shard(((2, 1, 1, 1), (2, 1, 1, 1)))
    assert kit.plan(y, devices=2).verify(kit.feeds)


def test_samples_with_blind_rows_can_be_compared_across_micro_batches():
    g = sw.Graph()
    x = g.input("x", (4, 2, 6, 4)) @ g.parameter("w", (4, 4), sw.init.normal(1))
    seen = g.input("real", (4, 1, 1, 6), "bool") & (g.arange(6) <= g.arange(6)[:, None])
    y = ops.dropout((x @ x.transpose(2, 3) + ops.where(seen, 0.0, MIN)).softmax(-1), 0.2) @ x
    plan = sw.plan((y * y.flip((0,))).mean(), sw.optim.SGD(0.1), num_micro_batches=2)
    assert plan.verify({"x": normal(4, 2, 6, 4).astype("f"), "real": normal(4, 1, 1, 6) > 0})


def test_a_buffer_may_change_and_so_is_read_as_a_mask():
    kit, theirs = OurKit(5, 5), TorchKit(5, 5)
    y = kit.attend(kit.graph.buffer("mask", np.tri(5, dtype=bool)))
    with sw.launch(kit.plan(y)) as job:
        job.set_parameters({"mask": np.tri(5, dtype=bool).T})
        found = job.gradients(kit.feeds) | {"y": job.evaluate(kit.feeds, y)}
    assert_same(found, theirs.results(theirs.attend(theirs.causal.T)))


def test_a_softmax_between_weights_still_takes_micro_batches():
    g = sw.Graph()
    keys, values = (g.parameter(name, (2, 6, 4), sw.init.normal(1)) for name in "kv")
    x = g.input("x", (2, 8, 4), batch_dim=1)
    loss = ((x @ keys.transpose(1, 2)).softmax(-1) @ values).sum()
    plan = sw.plan(loss, sw.optim.SGD(0.1), devices=2, num_micro_batches=2)
    assert not plan.collectives("forward") or all(
        one.kind == "all_reduce" for one in plan.collectives("forward")
    )


class Hidden(torch.nn.Module):
    def __init__(self, family, implementation, layers=1, **settings):
        super().__init__()
        sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "use_cache": False}
        sizes |= {"num_hidden_layers": layers, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(family, **sizes | settings)
        torch.manual_seed(0)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        more = {"attention_mask": attention_mask, "position_ids": position_ids}
        if self.model.config.is_encoder_decoder:
            more = {"attention_mask": attention_mask, "decoder_input_ids": input_ids}
        return self.model(input_ids=input_ids, **more).last_hidden_state


def example(length, masked_by):
    feeds = {"input_ids": torch.arange(BATCH * length).reshape(BATCH, length) % 31}
    at = torch.arange(length)
    if masked_by == "attention_mask":
        feeds[masked_by] = torch.stack([at >= 3, at < 5, at % 3 != 1, at >= 0]).long()
    if masked_by == "position_ids":
        feeds[masked_by] = torch.stack([at % 3, at % 5, at, at % 7])
    return feeds


GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": ("llama", "attention_mask", GROUPED),
    "packed": ("mistral", "position_ids", GROUPED | {"sliding_window": 4}),
    "window": ("mistral", None, GROUPED | {"sliding_window": 4}),
    "qwen3": ("qwen3", "attention_mask", GROUPED),
    "gemma2": ("gemma2", "attention_mask", GROUPED | {"sliding_window": 4}),
    "gpt2": ("gpt2", "attention_mask", {}),
    "bert": ("bert", "attention_mask", {}),
}
IMPORTS = [f"{name} {how}" for name in MODELS for how in ("sdpa", "eager")]
IMPORTS.remove("gemma2 sdpa")


def planned(model, **options):
    return sw.plan(ops.sin(model.outputs[0]).mean(), sw.optim.SGD(0.1), **options)


@pytest.mark.parametrize("case", sweep(IMPORTS, ["packed sdpa", "gemma2 eager"]))
def test_transformers_masks_are_recognised(case):
    """The import itself compares values and gradients with PyTorch's."""
    name, implementation = case.split()
    family, masked_by, settings = MODELS[name]
    model = sw.from_torch(Hidden(family, implementation, **settings), example(256, masked_by))
    assert not slow_attention(planned(model))


@pytest.fixture(scope="module")
def two_layers():
    feeds = example(8, "attention_mask")
    module = Hidden("llama", "eager", 2, attention_dropout=0.2, **GROUPED)
    return sw.from_torch(module, feeds), feeds


LAYOUTS = ["dp=2,tp=2", "tp=4", "cp=2", "pp=2,recompute=full", "dp=2,num_micro_batches=2", "auto"]


@pytest.mark.parametrize("layout", sweep(LAYOUTS, ["cp=2"]))
def test_layouts_shard_recognised_attention(two_layers, layout, tmp_path):
    model, feeds = two_layers
    loss, optimizer = ops.sin(model.outputs[0]).mean(), sw.optim.SGD(0.1)
    plan = sw.plan(loss, optimizer, parallel=layout, devices=4 if layout == "auto" else None)
    assert plan.verify(feeds)
    assert (layout == "cp=2") <= any(one.kind == "all_to_all" for one in plan.collectives())
    plan.save(tmp_path / "plan")
    assert sw.load_plan(tmp_path / "plan", loss, optimizer).collectives() == plan.collectives()


@pytest.mark.parametrize("case", sweep(["bert False", "llama True"], ["bert False"]))
def test_onnx_exports_are_recognised(case, tmp_path):
    family, dynamo = case.split()
    module, feeds = Hidden(family, "sdpa").eval(), example(256, "attention_mask")
    path = tmp_path / "model.onnx"
    torch.onnx.export(module, tuple(feeds.values()), path, dynamo=dynamo == "True", verbose=False)
    model = sw.onnx.load(path)
    assert not slow_attention(sw.plan(model.outputs[0]))
    names = [x.name for x in model.inputs]
    found = sw.forward(model.outputs[0], dict(zip(names, feeds.values(), strict=True)))
    real = feeds["attention_mask"].bool()
    np.testing.assert_allclose(found[real], module(**feeds).detach()[real], atol=2e-5)


def test_a_number_that_an_onnx_plan_may_build_in_cannot_be_changed(tmp_path):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return (x @ x.mT * 0.3).softmax(-1) @ x

    torch.onnx.export(Scaled(), (torch.ones(2, 4, 3),), tmp_path / "model.onnx", verbose=False)

    def launch(**options):
        model = sw.onnx.load(tmp_path / "model.onnx", **options)
        return sw.launch(sw.plan(model.outputs[0]), "cpu")

    with launch() as job, launch(trainable="*") as free:
        ((name, scale),) = job.parameters().items()
        job.set_parameters({name: scale})
        with pytest.raises(ValueError, match="stands for a number in the model's code"):
            job.set_parameters({name: scale * 0})
        free.set_parameters({name: scale * 0})
        x = normal(2, 4, 3).astype(np.float32)
        even = np.broadcast_to(x.mean(1, keepdims=True), x.shape)
        np.testing.assert_allclose(free.evaluate({"x": x})[0], even, atol=1e-6)
        free.save(tmp_path / "checkpoint")
        with pytest.raises(ValueError, match="stands for a number"):
            job.load(tmp_path / "checkpoint", weights_only=True)


@pytest.mark.parametrize("name", ["padded", "window", "packed", "inverted"])
def test_a_mask_adds_little_memory_on_a_gpu(name):
    def peak(spell):
        kit = OurKit(4096, 4096)
        x = kit.graph.input("x", (BATCH, 4096, 256))
        wide = [x @ kit.graph.parameter(f"w{n}", (256, 256), sw.init.normal(1)) for n in "qkv"]
        kit.q, kit.k, kit.v = (y.reshape((BATCH, 4096, HEADS, 64)).transpose(1, 2) for y in wide)
        y = spell(kit).transpose(1, 2).reshape(x.shape) @ kit.graph.tensor("wq")
        options = {"device": "cuda", "precision": "bf16-mixed"}
        return sw.plan((y * y).mean(), sw.optim.SGD(0.1), **options).peak_bytes

    assert peak(LINEAR[name]) <= 1.25 * peak(lambda kit: kit.attend(None))


@pytest.mark.long
def test_an_imported_llama_with_a_mask_takes_little_more_memory_on_a_gpu(monkeypatch):
    # Other tests have the import run the module, which at this size would take minutes.
    monkeypatch.setattr("shardwright._torch.check.check", lambda *_: None)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    ids = torch.zeros(8, 4096, dtype=torch.long)

    def peak(implementation, *masked_by):
        module = Hidden("llama", implementation, 2, num_key_value_heads=2, **sizes)
        model = sw.from_torch(module, {name: ids.clone() for name in ("input_ids", *masked_by)})
        return planned(model, device="cuda", precision="bf16-mixed").peak_bytes

    limit = 1.25 * peak("sdpa")
    assert peak("sdpa", "attention_mask") <= limit
    assert peak("eager", "attention_mask") <= limit
