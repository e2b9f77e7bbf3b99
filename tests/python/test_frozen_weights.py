"""Frozen and 16-bit weights, adapters and joined matmuls, against PyTorch and arithmetic."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from common import close, normal
from pretrained import DATA, load, reference, run, tensors_in

import shardwright as sw
from shardwright import ops

pytestmark = pytest.mark.filterwarnings("ignore:the export has no tokenizer")

GIB = 2**30


def planned(*flags):
    flags = ["--lora-rank", 16, "--seq", 2048, "--device", "cuda", *flags]
    return run("plan", *flags)


def test_llama_3_8b_trains_with_lora_in_24_gb_and_the_70b_on_four_h100s():
    text = planned("--model", "llama3-8b", "--memory", "24GB")
    assert "It fits" in text
    assert 14.9 < float(re.search(r"  weights +([\d.]+) GiB", text)[1]) <= 16.5
    assert float(re.search(r"fullest rank needs ([\d.]+) GiB", text)[1]) * GIB <= 24e9
    four = ["--cluster", "h100:1x4", "--parallel", "tp=4", "--global-batch", 2]
    assert "It fits" in planned("--model", "llama3-70b", *four)


def stored_as(dtype, folder):
    """The small Llama, with values that need all of the type's bits."""
    shutil.copytree(DATA / "llama", folder)
    for file in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        tensors = {key: (value.float() * 1.001).to(dtype) for key, value in tensors.items()}
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return folder


def types_in(checkpoint):
    return {value["dtype"] for key, value in tensors_in(checkpoint).items() if "embed" in key}


@pytest.mark.parametrize(
    ("dtype", "held", "precision"),
    [
        (torch.bfloat16, "BF16", "fp32"),
        (torch.float16, "F16", "fp32"),
        (torch.float32, "F32", "bf16-mixed"),
    ],
)
def test_frozen_weights_stay_as_they_are_stored(dtype, held, precision, tmp_path):
    folder, feeds = stored_as(dtype, tmp_path / "model"), reference("llama")[1]
    model = load(folder, lora=sw.LoRA(4))
    plan = sw.plan(model.loss, sw.optim.SGD(1.0), precision=precision)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor(feeds["tokens"])).logits.detach().numpy()
    with sw.launch(plan, "cpu") as job:
        if precision == "fp32":
            close(job.evaluate(feeds, model.logits), expected, 1e-4)
        job.export(tmp_path / "untrained")
        job.step(feeds)
        job.save(tmp_path / "saved")
        job.export(tmp_path / "merged")
        found = job.parameters()
    assert tensors_in(tmp_path / "untrained") == tensors_in(folder)
    assert types_in(tmp_path / "saved") == {held}
    assert {value.dtype for value in found.values()} == {np.dtype("float32")}
    a, b, w = (found[f"blocks.0.attn.k.{name}"] for name in ("lora_a", "lora_b", "weight"))
    merged = safetensors.torch.load_file(tmp_path / "merged/model.safetensors")
    close(merged["model.layers.0.self_attn.k_proj.weight"].numpy().T, w + 2 * a @ b, 1e-6)


def test_new_values_that_lose_bits_are_reported(tmp_path, capfd):
    model = load(stored_as(torch.bfloat16, tmp_path / "model"), lora=sw.LoRA(4))
    with sw.launch(sw.plan(model.loss, sw.optim.SGD(1.0)), "cpu") as job:
        table = job.parameter("embed.weight")
        job.set_parameters({"embed.weight": 2 * table})
        assert "rounded" not in capfd.readouterr().err
        job.set_parameters({"embed.weight": 1.001 * table})
        assert '"embed.weight" are held in bfloat16' in capfd.readouterr().err

        wide = load(stored_as(torch.float32, tmp_path / "wide"), lora=sw.LoRA(4))
        with sw.launch(sw.plan(wide.loss, sw.optim.SGD(1.0)), "cpu") as other:
            other.save(tmp_path / "saved")
        job.load(tmp_path / "saved")
        assert "are held in bfloat16" in capfd.readouterr().err


def test_a_trained_bfloat16_parameter_has_a_float32_master():
    graph = sw.Graph()
    weight = sw.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    holder = sw.nn.Module()
    holder.weight = weight
    w = weight.tensor(graph)
    assert w.dtype == "bfloat16"
    with sw.launch(sw.plan(w.float().sum(), sw.optim.SGD(2**-12)), "cpu") as job:
        for _ in range(3):
            job.step({})
        # In bfloat16, each of these updates would round to nothing.
        assert job.parameter(w.name).tolist() == [1 - 3 * 2**-12] * 4


def calls_in(loss, folder):
    loss.graph.save(folder / "graph.sw", loss)
    flags = ["--device", "cuda", "--parallel", "dp=1", "--dump-passes", folder / "passes"]
    run("plan", "--model", folder / "graph.sw", *flags)
    return next(folder.glob("passes/*build_programs*")).read_text().splitlines()


def matmuls_of(calls, pattern):
    return [call for call in calls if "matmul{" in call and re.search(pattern, call)]


class Gated(sw.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.up = (sw.nn.Linear(16, size) for size in (16, 32, 32))

    def forward(self, x):
        x = self.first(x)
        return ops.silu(self.gate(x)) * self.up(x)


def test_a_modules_matmuls_are_joined_and_its_weights_can_be_read_in_any_way(tmp_path):
    graph = sw.Graph()
    loss = Gated()(graph.input("x", (64, 16))).sum()
    assert len(matmuls_of(calls_in(loss, tmp_path), "gate|up")) == 3

    graph = sw.Graph()
    x, a, b = normal(6, 4), normal(4, 8), normal(4, 2)
    fed = graph.input("x", x.shape, "float64")
    ya, yb = fed @ graph.parameter("a", a), fed @ graph.parameter("b", b)
    with sw.launch(sw.plan((ya**2).sum() + (yb**2).sum(), sw.optim.SGD(0.01)), "cpu") as job:
        job.step({"x": x})
        a, b = (w - 0.02 * x.T @ x @ w for w in (a, b))
        close(job.evaluate({"x": x}, yb), x @ b)
        # No strides give this view of a weight that has gaps between its rows.
        close(job.evaluate({}, graph.tensor("a").reshape(-1)[3:] * 2), a.ravel()[3:] * 2)


class Adapted(torch.nn.Module):
    """A frozen layer with a float32 adapter, in the operations that `peft` uses."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = torch.nn.Linear(base.in_features, 8, bias=False)
        self.lora_B = torch.nn.Linear(8, base.out_features, bias=False)

    def forward(self, x):
        result = self.base_layer(x)
        return (result + self.lora_B(self.lora_A(x.float())) * 3.0).to(result.dtype)


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


def test_a_bfloat16_model_imports_with_joined_adapters(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 40}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    module = WithLoss(transformers.LlamaForCausalLM(config).bfloat16().requires_grad_(False))
    for name, layer in list(module.named_modules()):
        if name.endswith("_proj"):
            module.set_submodule(name, Adapted(layer))
    tokens = torch.randint(40, (2, 8))
    model = sw.from_torch(module, tokens)
    calls = calls_in(model.outputs[0], tmp_path)
    assert len(matmuls_of(calls, r"1\.self_attn\.[qkv]_proj\.base_layer")) == 2
    assert len(matmuls_of(calls, r"1\.self_attn\.[qkv]_proj\.lora_A")) == 3
    assert len(matmuls_of(calls, r"accumulate=true.*1\.(self_attn|mlp).*lora_B")) == 7

    # The import has folded the rotary tables into bfloat16 constants.
    rotary = module.model.model.rotary_emb
    rotary.register_forward_hook(lambda _, __, tables: [x.bfloat16().float() for x in tables])
    module.float()(tokens).backward()
    plan = sw.plan(model.outputs[0], sw.optim.SGD(0.1), devices=2, zero=3, precision="fp64")
    with sw.launch(plan, "cpu") as job:
        gradients = job.gradients({"tokens": tokens})
    trained = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
    assert set(gradients) == set(trained)
    for name, gradient in trained.items():
        close(gradients[name], gradient.numpy(), 1e-4)
