"""Models from and to Hugging Face folders, against what make_hf_references.py stored."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from pretrained import DATA, changed, launch, load, logits_of, reference, run, tensors_in

import shardwright as sw
from shardwright._generate import pick

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]

pytestmark = pytest.mark.filterwarnings("ignore:the export has no tokenizer")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_computes_what_transformers_does_and_exports_its_bits(family, tmp_path):
    """Neither the heads, the hidden layer nor the vocabulary divides evenly."""
    stored, feeds = reference(family)
    for number, parallel in enumerate(["dp=1", "tp=2,pp=2", "dp=3,zero=3"]):
        model = load(DATA / family, parallel=parallel)
        with launch(model) as job:
            job.export(tmp_path / str(number))
            assert tensors_in(tmp_path / str(number)) == tensors_in(DATA / family)
            (logits,) = job.evaluate({"tokens": feeds["tokens"]}, [model.logits])
            np.testing.assert_allclose(logits, stored["logits"], atol=1e-4, rtol=0)
            steps = [job.step(feeds) for _ in range(3)]
        figures = [(step.loss, step.grad_norm) for step in steps]
        np.testing.assert_allclose(figures, stored["steps"], rtol=1e-4)


def test_the_spelling_of_version_4_and_a_file_saved_on_windows(tmp_path):
    stored, feeds = reference("llama")
    rope = json.loads((DATA / "llama/config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    folder = changed("llama", tmp_path, ["rope_parameters"], rope_theta=theta, rope_scaling=rope)
    text = (folder / "config.json").read_text().replace(", ", ",\r\n\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_allclose(logits_of(folder, feeds), stored["logits"], atol=1e-4)


def test_keys_with_no_prefix_a_stored_mask_and_a_second_copy_of_the_table(tmp_path):
    stored, feeds = reference("gpt2")
    folder = changed("gpt2", tmp_path)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights = {key.removeprefix("transformer."): value for key, value in weights.items()}
    weights |= {"h.0.attn.bias": np.tri(3, dtype=bool), "lm_head.weight": weights["wte.weight"]}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    np.testing.assert_allclose(logits_of(folder, feeds), stored["logits"], atol=1e-4)
    with launch(load(folder)) as job:
        job.export(tmp_path / "out")
        job.export(tmp_path / "half", dtype="float16", tokenizer=DATA / "qwen3")
    assert tensors_in(tmp_path / "out") == tensors_in(folder)
    half = safetensors.numpy.load_file(tmp_path / "half/model.safetensors")["wte.weight"]
    assert half.tobytes() == weights["wte.weight"].astype(np.float16).tobytes()
    assert (tmp_path / "half/tokenizer.json").exists()


def test_a_saved_graph_holds_the_weights(tmp_path):
    stored, feeds = reference("qwen2")
    model = load(changed("qwen2", tmp_path))
    model.graph.save(tmp_path / "model.sw", [model.logits])
    shutil.rmtree(tmp_path / "qwen2")
    (logits,) = sw.forward(sw.load(tmp_path / "model.sw").outputs(), {"tokens": feeds["tokens"]})
    np.testing.assert_allclose(logits, stored["logits"], atol=1e-4)


def test_the_command_trains_resumes_and_exports(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(13) * 5 % 37)
    train = ["train", "--data", tmp_path / "data.npy", "--seq", 12, "--global-batch", 4]
    train += ["--device", "cpu", "--lr", 0.01, "--out", tmp_path / "run", "--resume"]
    run(*train, "--model", DATA / "qwen3", "--parallel", "dp=2,tp=2,zero=3", "--steps", 2)
    run("export", tmp_path / "run", tmp_path / "out", "--dtype", "fp32", "--shard-size", "10KB")
    run(*train, "--model", changed("qwen3", tmp_path), "--steps", 3)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    rows = np.tile(np.load(tmp_path / "data.npy").astype(np.int32), (4, 1))
    feeds = {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
    assert sw.forward([load(DATA / "qwen3").loss], feeds)[0] == pytest.approx(losses[0], 1e-5)
    assert sw.forward([load(tmp_path / "out").loss], feeds)[0] == pytest.approx(losses[2], 1e-5)
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2
    assert (tmp_path / "out/tokenizer.json").exists()
    assert "already there" in run("export", tmp_path / "run", tmp_path / "out", status=2)
    assert not list(tmp_path.glob("*.partial*"))


def test_the_validation_loss_is_the_mean_over_the_first_samples(tmp_path):
    """Its six samples fill a batch and a half."""
    tokens = np.arange(6 * 12 + 5, dtype=np.int32) ** 2 % 37
    np.save(tmp_path / "data.npy", tokens)
    feeds = {"tokens": tokens[:72].reshape(6, 12), "targets": tokens[1:73].reshape(6, 12)}
    job = ["--model", DATA / "llama", "--seq", 12, "--global-batch", 4, "--steps", 5]
    job += ["--data", tmp_path / "data.npy", "--val-data", tmp_path / "data.npy", "--eval-every", 2]
    output = run(
        "train",
        *job,
        "--device",
        "cpu",
        "--parallel",
        "dp=2,pp=2,zero=3",
        "--out",
        tmp_path / "run",
    )
    run("export", tmp_path / "run", tmp_path / "out", "--dtype", "fp32")
    before, after = (
        sw.forward([load(folder, batch=6).loss], feeds)[0]
        for folder in (DATA / "llama", tmp_path / "out")
    )
    assert f"After step 0: validation loss {before:.3f}"[:-1] in output
    metrics = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in metrics if "val_loss" in line] == [2, 4, 5]
    assert metrics[-1]["val_loss"] == pytest.approx(after, 1e-5)
    assert metrics[-1]["val_perplexity"] == pytest.approx(np.exp(after), 1e-4)
    assert after < before


def test_a_stored_checkpoint_of_version_one_is_exported(tmp_path):
    output = run("export", DATA.parent / "hf-checkpoint-v1", tmp_path / "out")
    assert "no tokenizer" in output
    assert tensors_in(tmp_path / "out") == tensors_in(DATA / "qwen2")


@pytest.mark.parametrize("preset", ["gpt2-mini", "llama-mini"])
def test_a_preset_is_exported(preset, tmp_path):
    job = ["--model", preset, "--seq", 12, "--global-batch", 4, "--steps", 1, "--device", "cpu"]
    run("train", *job, "--data", __file__, "--out", tmp_path / "run")
    run("export", tmp_path / "run", tmp_path / "out")
    _, feeds = reference("gpt2")
    model = sw.models.preset(preset, batch=4, seq=12)
    with launch(model) as workers:
        workers.load(tmp_path / "run")
        (expected,) = workers.evaluate({"tokens": feeds["tokens"]}, [model.logits])
    np.testing.assert_allclose(logits_of(tmp_path / "out", feeds), expected, atol=1e-5)


def test_a_name_is_found_in_the_hubs_cache(tmp_path):
    cached = tmp_path / "models--some--model"
    shutil.copytree(DATA / "gpt2", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    job = ["verify", "--device", "cpu", "--parallel", "tp=2", "--model"]
    assert "It matches" in run(*job, "some/model", HF_HUB_CACHE=tmp_path)
    assert "the hub says" in run(*job, "some/other", status=2, HF_HUB_CACHE=tmp_path)
    assert "needs the Python package" in run(*job, "some/model", status=2, SHARDWRIGHT_PYTHON="/no")


def test_a_run_keeps_the_commit_that_it_began_with(tmp_path):
    """The hub's cache stands in for the hub."""
    cached, old, new = tmp_path / "models--some--model", "1" * 40, "2" * 40
    shutil.copytree(DATA / "qwen3", cached / "snapshots" / old)
    shutil.copytree(DATA / "mistral", cached / "snapshots" / new)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(new)
    (cached / "refs/v1").write_text(old)
    np.save(tmp_path / "data.npy", np.arange(13))
    job = ["train", "--model", "some/model", "--data", tmp_path / "data.npy", "--seq", 12]
    job += ["--lora-rank", 2, "--device", "cpu", "--out", tmp_path / "run", "--resume"]

    def on_hub(*words, status=0):
        return run(*words, status=status, HF_HUB_CACHE=tmp_path)

    on_hub(*job, "--revision", "v1", "--steps", 1)
    on_hub("prepare", __file__, "--tokenizer", "some/model", "--revision", "v1", "--show", 1)
    assert len(on_hub("generate", "some/model", "--revision", "v1", "--prompt", "ab")) > 3
    script = "import shardwright as sw; m = sw.models.from_pretrained('some/model', revision='v1')"
    script += "; assert m.graph.primitives('*q_norm')"
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], env=offline, check=True)
    (cached / "refs/v1").write_text(new)
    on_hub(*job, "--revision", "v1", "--steps", 2)
    assert old in on_hub(*job, "--revision", "main", "--steps", 3, status=2)
    run("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == old
    assert '"v2"' in on_hub("plan", "--model", "some/model", "--revision", "v2", status=2)
    assert "on the hub" in run("plan", "--model", DATA / "gpt2", "--revision", "v1", status=2)


def test_generate_gives_the_greedy_text_of_transformers_or_a_seeded_draw():
    letters = "abcdefghijklmnopqrstuvwxyz0123456789 "
    text = "".join(letters[token] for token in reference("qwen3")[0]["greedy"])
    job = ["generate", DATA / "qwen3", "--prompt", text[:3], "--max-tokens", 8, "--device", "cpu"]
    assert run(*job) == text + "\n"
    assert run(*job, "--temperature", 3) == run(*job, "--temperature", 3) != text + "\n"
    assert "tokenizer" in run("generate", DATA / "gpt2", "--prompt", "a", status=2)


def test_draws_follow_the_odds_within_the_top():
    random = np.random.default_rng(0)
    logits = np.log([0.1, 0.5, 0.15, 0.25])
    for options, expected in [
        ((1, 0, 1), [0.1, 0.5, 0.15, 0.25]),
        ((1, 0, 0.7), [0, 2 / 3, 0, 1 / 3]),
        ((0.5, 2, 1), [0, 0.8, 0, 0.2]),
    ]:
        counts = np.bincount([pick(logits, random, *options) for _ in range(4000)], minlength=4)
        np.testing.assert_allclose(counts / 4000, expected, atol=0.025)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, 'rope_type = "yarn"'),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, 'type = "dynamic"'),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"mlp_bias": False}, "no place"),
        ("llama", {"tie_word_embeddings": False}, 'no tensor "lm_head.weight"'),
        ("llama", {"intermediate_size": 20}, r"config.json makes it floats of shape \[20, 24\]"),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters.*rope_sca"),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters.*rope_sca"),
        ("llama", {"rope_theta": 7}, "rope_theta = 7.* in rope_parameters"),
        ("llama", {"original_max_position_embeddings": 16}, "= 16.* = 32 in rope_parameters"),
        (
            "qwen3",
            {"rope_parameters": {"type": "linear", "rope_type": "default"}},
            "rope_type.*type",
        ),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ("qwen3", {"layer_types": ["full_attention"]}, "1 layer_types.*num_hidden_layers = 2"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "layer_types.*use_sliding_window"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types.*model_type"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("mistral", {"pad_token_id": 37}, "pad_token_id = 37.*vocab_size = 37"),
        ("gpt2", {"hidden_size": 24}, "n_embd = 12.*hidden_size = 24"),
        ("gpt2", {"resid_pdrop": 1}, "resid_pdrop"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_positions": 8}, "8 positions"),
    ],
)
def test_a_setting_that_is_lacking_or_wrong_is_named(family, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(changed(family, tmp_path, **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ],
)
def test_a_sliding_window(family, settings, tmp_path):
    stored, feeds = reference(family)
    model = load(changed(family, tmp_path, ["layer_types"], **settings), parallel="dp=2,tp=2")
    (logits,) = sw.forward([model.logits], {"tokens": feeds["tokens"]}, devices=4)
    np.testing.assert_allclose(logits, stored["windowed"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "key"),
    [("gpt2", "attn_pdrop"), ("gpt2", "embd_pdrop"), ("gpt2", "resid_pdrop"),
     ("llama", "attention_dropout")],
)  # fmt: skip
def test_dropout_acts_in_training_alone(family, key, tmp_path):
    stored, feeds = reference(family)
    folder, plain = changed(family, tmp_path, **{key: 0.3}), stored["steps"][0][0]
    with launch(load(folder)) as job:
        assert job.evaluate(feeds)[0] == pytest.approx(plain, 1e-5)
        assert job.step(feeds).loss != pytest.approx(plain, 1e-5)
    assert load(folder, dropout=0).graph.primitives("*dropout") == []


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_packing_adapters_and_dropout_match_one_device(family, dropout, tmp_path):
    _, feeds = reference(family)
    feeds["positions"] = (np.arange(12) % [[5], [12], [1], [7]]).astype(np.int32)
    folder = changed(family, tmp_path, sliding_window=4)
    options = {"packed": True, "dropout": dropout, "lora": sw.LoRA(2, dropout=dropout)}
    for parallel in ["dp=2,pp=2,zero=3,recompute=full", "tp=3,sp=1", "cp=2,num_micro_batches=2"]:
        model = load(folder, parallel=parallel, **options)
        fixed = {key: getattr(model, key) for key in ("devices", "num_micro_batches", "zero")}
        assert sw.plan(model.loss, sw.optim.SGD(0.5), **fixed).verify(feeds)
    searched = sw.plan(load(folder, **options).loss, sw.optim.SGD(0.5), devices=4, mode="auto")
    assert searched.verify(feeds)


def test_a_plan_that_was_saved_without_dropout_serves_with_it(tmp_path):
    model = load(DATA / "gpt2", parallel="tp=3,pp=2")
    saved = sw.plan(model.loss, sw.optim.SGD(0.1), devices=6)
    saved.save(tmp_path / "plan")
    loaded = sw.load_plan(
        tmp_path / "plan", load(DATA / "gpt2", dropout=0.1).loss, sw.optim.SGD(0.1)
    )
    for rank in range(6):
        for name in ("blocks.0.attn.qkv.weight", "blocks.1.mlp.down.weight"):
            assert loaded.boxes(name, rank) == saved.boxes(name, rank)
    assert loaded.verify(reference("gpt2")[1])


def test_damaged_and_unsafe_files_are_refused(tmp_path):
    def refused(message):
        with pytest.raises(ValueError, match=message):
            load(folder)

    folder = changed("llama", tmp_path)
    shard, index = min(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(f"{shard.name}.* is truncated")
    shard.rename(tmp_path / shard.name)
    refused(f"{shard.name}.* is missing")
    index.write_text(index.read_text().replace(shard.name, "../" + shard.name))
    refused("points outside its folder")
    index.unlink()
    refused("has neither")
    (folder / "pytorch_model.bin").touch()
    refused("is a pickle")
