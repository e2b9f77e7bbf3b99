"""Low-rank adapters, against what `peft` computed and against arithmetic."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from common import close, normal
from pretrained import DATA, launch, load, logits_of, metrics_of, reference, run, tensors_in

import shardwright as sw
from shardwright import ops

pytestmark = pytest.mark.filterwarnings("ignore:the export has no tokenizer")

LAYERS = {
    "attn.c_attn": "attn.qkv", "attn.c_proj": "attn.out", "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down", "self_attn.q_proj": "attn.q", "self_attn.v_proj": "attn.v",
    "mlp.down_proj": "mlp.down",
}  # fmt: skip
LAYOUTS = ["dp=1", "tp=2,pp=2", "dp=3,zero=3"]


def our_name(key):
    if table := re.search(r"(wte|embed_tokens|lm_head)\.lora_(?:embedding_)?(.)", key):
        return f"{'head' if table[1] == 'lm_head' else 'embed'}.lora_{table[2].lower()}"
    number, layer, side = re.search(r"\.(\d)\.(.*)\.lora_(.)", key).groups()
    return f"blocks.{number}.{LAYERS[layer]}.lora_{side.lower()}"


@pytest.mark.parametrize(
    ("case", "targets", "layouts"),
    [
        ("gpt2-lora", "all-linear", LAYOUTS),
        ("llama-lora", ["q_proj", "attn.v", "*.down.weight"], LAYOUTS),
        ("gpt2-tables", ["wte", "lm_head"], ["tp=2,pp=2"]),
        ("qwen3-tables", ["q_proj", "model.embed_tokens", "head"], ["dp=3,zero=3"]),
    ],
)
def test_adapters_train_and_export_as_pefts_do(case, targets, layouts, tmp_path):
    family = case.split("-")[0]
    stored, feeds = reference(case)
    adapters = {key: stored[key] for key in stored if "lora" in key}
    for parallel in layouts:
        model = load(DATA / family, parallel=parallel, lora=sw.LoRA(3, 5, targets=targets))
        out = tmp_path / parallel
        with launch(model) as job:
            job.export(out / "untrained")
            job.set_parameters({our_name(key): value.T for key, value in adapters.items()})
            job.export(out / "merged")
            job.export(out / "adapter", adapter=True)
            assert set(job.gradients(feeds)) == set(map(our_name, adapters))
            steps = [job.step(feeds) for _ in range(3)]
        np.testing.assert_allclose([(s.loss, s.grad_norm) for s in steps], stored["steps"], 1e-4)
        original, merged = tensors_in(DATA / family), tensors_in(out / "merged")
        assert {key: tensors_in(out / "untrained")[key] for key in original} == original
        assert sum(merged[key] != original.get(key) for key in merged) == len(adapters) // 2
        np.testing.assert_allclose(logits_of(out / "merged", feeds), stored["logits"], atol=1e-4)
        written = safetensors.numpy.load_file(out / "adapter/adapter_model.safetensors")
        np.testing.assert_equal(written, adapters)
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["fan_in_fan_out"]) == (3, 5, family == "gpt2")
    assert {f"base_model.model.{name}" for name in config["target_modules"]} == {
        key.split(".lora_")[0] for key in adapters
    }


def test_any_graph_takes_adapters_and_keeps_its_marks():
    g = sw.Graph()
    w, v, x = normal(4, 6), normal(3, 6), normal(8, 4)
    hidden = ops.MatMul().shard(((1, 1), (1, 2)))(
        g.input("x", (8, 4), "float64"), g.parameter("w", w)
    )
    y = ops.linear(hidden, g.parameter("v.weight", v), g.parameter("bias", normal(3)))
    y, loss = sw.LoRA(2, alpha=3)([y, y.sum()])
    values = {"w.lora_a": normal(4, 2), "w.lora_b": normal(2, 6)}
    values |= {"v.lora_a": normal(6, 2), "v.lora_b": normal(2, 3)}
    plan = sw.plan(loss, sw.optim.SGD(0.1), devices=2)
    assert plan.boxes("w", 1) == [(slice(0, 4), slice(3, 6))]
    with sw.launch(plan, "cpu") as job:
        job.set_parameters(values)
        a, b, c, d = values.values()
        close(job.evaluate({"x": x}, y), x @ (w + 1.5 * a @ b) @ (v.T + 1.5 * c @ d) + normal(3))
        job.step({"x": x})
        assert np.array_equal(job.parameter("w"), w)
    assert len(g.parameters()) == 3
    with pytest.raises(ValueError, match='target "bias" matches no weight'):
        sw.LoRA(targets="bias")(hidden)
    with pytest.raises(ValueError, match="rank is from 1"):
        sw.LoRA(0)(hidden)


def test_frozen_weights_have_no_gradient_or_state_and_are_cut():
    def memory(*flags):
        job = ["--model", "llama3-8b", "--cluster", "h100:1x8", "--global-batch", 8, "--seq", 64]
        return json.loads(run("plan", *job, "--json", *flags))["peak_bytes"]

    weights = 4 * 8.03e9  # An eighth of these in bfloat16 is 0.0625 of this.
    assert memory("--lora-rank", 8, "--parallel", "tp=8") < 0.1 * weights
    assert memory("--lora-rank", 8, "--parallel", "dp=8,zero=3") < 0.2 * weights
    assert memory("--parallel", "tp=8") > 0.45 * weights


def test_the_command_trains_resumes_and_exports_adapters(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(13) * 5 % 37)
    train = ["train", "--model", DATA / "qwen3", "--data", tmp_path / "data.npy", "--seq", 12]
    train += ["--device", "cpu", "--lr", 0.01, "--out", tmp_path / "run", "--resume"]
    lora = ["--lora-rank", 2, "--lora-targets", "q_proj,mlp.up"]
    run(*train, *lora, "--devices", 2, "--steps", 2)
    run("export", tmp_path / "run", tmp_path / "merged", "--dtype", "fp32")
    run("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert "lora_alpha" in run(*train, *lora, "--lora-alpha", 1, "--steps", 3, status=2)
    run(*train, *lora, "--steps", 3)
    losses = [line["loss"] for line in metrics_of(tmp_path / "run")]
    rows = np.tile(np.load(tmp_path / "data.npy").astype(np.int32), (4, 1))
    feeds = {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
    assert sw.forward([load(tmp_path / "merged").loss], feeds)[0] == pytest.approx(losses[2], 1e-5)
    assert losses[2] < losses[0]
    assert len(tensors_in(tmp_path / "adapter")) == 8
    assert "need --lora-rank" in run(*train, "--out", tmp_path / "no", "--lora-alpha", 1, status=2)
    old = DATA.parent / "hf-checkpoint-v1"
    assert "without LoRA" in run("export", old, tmp_path / "no", "--adapter", status=2)
    assert not list(tmp_path.glob("no*"))
