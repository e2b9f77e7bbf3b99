"""An export is the model that was trained, as `transformers` itself finds on loading it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from pretrained import DATA, changed, launch, load, metrics_of, reference, run, tensors_in
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import shardwright as sw

pytestmark = pytest.mark.filterwarnings("ignore:the export has no tokenizer")

TURNS = (
    "{% for m in messages %}<turn>{{ m.role[0] }} {{ m.content }}CLOSER{% endfor %}"
    "{% if add_generation_prompt %}<turn>a {% endif %}"
)
STALE = "{% for m in messages %}{{ m.role }} {{ m.content }}</s>{% endfor %}"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "two"}]
END_OF_TEXT, END, OTHER_END = 33, 35, 36


def write_tokenizer(folder, added=(), **settings):
    """The 37 tokens that the stored models have rows for, and then `added`."""
    letters = "abcdefghijklmnopqrstuvwxyz012345 "
    tokenizer = Tokenizer(models.WordLevel({letter: n for n, letter in enumerate(letters)}, " "))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["</s>", "<turn>", "<end>", "<stop>", *added])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def prepare(out, tokenizer, *flags, record=None):
    source = out.with_suffix(".jsonl")
    source.write_text((json.dumps(record or {"messages": CHAT}) + "\n") * 8)
    run("prepare", source, "--tokenizer", tokenizer, "--out", out, *flags)
    return out


def train(out, *flags, status=0):
    sizes = ["--seq", 12, "--global-batch", 4, "--device", "cpu"]
    return run("train", *sizes, "--out", out, *flags, status=status)


def logits_by_transformers(folder, feeds):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder)
        return model(torch.from_numpy(feeds["tokens"]).long()).logits.float().numpy()


def test_templates_and_stop_tokens_follow_the_weights(tmp_path):
    def expect(folder, template, stops):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        assert tokenizer.chat_template == template
        assert GenerationConfig.from_pretrained(folder).eos_token_id == stops
        assert STALE not in (folder / "tokenizer_config.json").read_text()
        return tokenizer

    named = [{"name": name, "template": STALE} for name in ("default", "tool_use")]
    model = changed("qwen3", tmp_path, eos_token_id=END_OF_TEXT)
    write_tokenizer(model, chat_template=named)
    first = TURNS.replace("CLOSER", "<end>")
    (tmp_path / "first.jinja").write_text(first)
    data = prepare(tmp_path / "data", model, "--chat-template", tmp_path / "first.jinja")
    # This one closes a turn by a role, which its tokenizer gives to another token than the model's.
    second = {"default": TURNS.replace("CLOSER", "{{ eos_token }}"), "tool_use": first}
    named = [{"name": name, "template": source} for name, source in second.items()]
    instruct = write_tokenizer(tmp_path / "instruct", eos_token="<stop>", chat_template=named)
    other = prepare(tmp_path / "other", instruct, "--chat")

    refusal = train(tmp_path / "no", "--model", model, "--data", data, other, status=2)
    assert "different chat templates" in refusal
    flags = ["--model", model, "--data", data, "--val-data", other, "--lr", 0.02]
    train(tmp_path / "run", *flags, "--steps", 30)
    np.save(tmp_path / "plain.npy", np.arange(13))
    train(tmp_path / "plain", "--init-from", tmp_path / "run", "--data", tmp_path / "plain.npy",
          "--steps", 1, "--lr", 0)  # fmt: skip
    train(tmp_path / "plain", "--resume", "--steps", 2)
    shutil.rmtree(data)
    run("export", tmp_path / "plain", tmp_path / "tuned")
    expect(tmp_path / "tuned", first, [END_OF_TEXT, END])
    assert json.loads((tmp_path / "tuned/config.json").read_text())["eos_token_id"][-1] == END
    answer = run("generate", tmp_path / "tuned", "--chat", "--prompt", "hi", "--max-tokens", 7)
    assert answer == "two\n"

    with launch(load(model, packed=True)) as job:
        job.load(tmp_path / "run", weights_only=True)
        job.export(tmp_path / "loaded")
        job.fit(sw.data.tokens([other]), 1, progress=False)
        shutil.rmtree(other)
        shutil.rmtree(instruct)
        job.export(tmp_path / "refitted")
    expect(tmp_path / "loaded", first, [END_OF_TEXT, END])
    stops = GenerationConfig.from_pretrained(tmp_path / "refitted").eos_token_id
    assert OTHER_END in stops
    tokenizer = expect(tmp_path / "refitted", second, stops)
    assert tokenizer.apply_chat_template(CHAT)["input_ids"][-1] == OTHER_END


def test_added_tokens_get_rows_that_train(tmp_path):
    """The model's head is tied, and its tables are bfloat16."""
    model = write_tokenizer(changed("llama", tmp_path, pad_token_id=-1))
    larger = write_tokenizer(tmp_path / "larger", ["<tool>", "<call>"])
    data = prepare(tmp_path / "data", larger, record={"text": "<tool>a<call>b" * 3})
    table = "model.embed_tokens.weight"
    before = AutoModelForCausalLM.from_pretrained(model).get_input_embeddings().weight.detach()

    train(tmp_path / "run", "--model", model, "--data", data, "--lr", 0.01, "--steps", 2)
    larger = larger.rename(tmp_path / "moved")
    train(tmp_path / "run", "--resume", "--steps", 3)
    assert "--tokenizer" in run("export", tmp_path / "run", tmp_path / "tuned", status=2)
    run("export", tmp_path / "run", tmp_path / "tuned", "--tokenizer", larger)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert len(PreTrainedTokenizerFast.from_pretrained(tmp_path / "tuned")) == 39
    assert (tuned.config.vocab_size, tuned.config.pad_token_id) == (39, 36)
    rows = tuned.state_dict()[table]
    assert not torch.equal(rows[37], rows[38])
    losses = [line["loss"] for line in metrics_of(tmp_path / "run")]
    assert losses[2] < losses[0]

    larger = larger.rename(tmp_path / "larger")
    with launch(
        load(model, packed=True, tokenizer=larger, lora=sw.LoRA(2, targets="q_proj"))
    ) as job:
        first = job.parameter("embed.weight")
        job.fit(sw.data.tokens([data]), 2, progress=False)
        job.export(tmp_path / "merged")
        job.export(tmp_path / "adapter", adapter=True)
    np.testing.assert_array_equal(first[:37], before.float())
    np.testing.assert_allclose(first[38], before.float().mean(0), rtol=2**-8)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    assert not any(torch.equal(*merged[key][37:]) for key in (table, "lm_head.weight"))
    assert tensors_in(tmp_path / "adapter")["base_model.model.lm_head.base_layer.weight"][
        "shape"
    ] == [39, 24]

    with pytest.raises(ValueError, match="does not begin with the tokens"):
        load(model, tokenizer=DATA / "qwen3")
    with launch(load(model, packed=True)) as job, pytest.raises(ValueError, match="tokenizer="):
        job.fit(sw.data.tokens([data]), 1)


LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
ALTERNATING = ["full_attention", "sliding_attention"]


def test_transformers_reads_a_config_and_its_export_as_we_do(tmp_path):
    """A case's two steps are too small for bfloat16, in which most of these models are stored."""
    cases = [
        ("mistral", {"layer_types": ALTERNATING, "sliding_window": 3, "pad_token_id": 5}),
        ("qwen2", {"rope_scaling": LINEAR, "rope_parameters": LINEAR, "pad_token_id": -2}),
        ("llama", {"rope_parameters": LLAMA3, "rope_scaling": {}, "pad_token_id": 5}),
        ("gpt2", {"dtype": "bfloat16", "pad_token_id": 5}),
    ]
    for family, settings in cases:
        _, feeds = reference(family)
        feeds["tokens"][:, 3], feeds["tokens"][:, 7] = 5, 35
        folder = changed(family, tmp_path, **settings)
        if family == "gpt2":  # Its config says that its head is tied.
            weights = safetensors.numpy.load_file(folder / "model.safetensors")
            weights["lm_head.weight"] = weights["transformer.wte.weight"][::-1].copy()
            safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
            sizes = ["--seq", 12, "--global-batch", 4, "--device", "cpu"]
            run("plan", "--model", folder, *sizes, "--save", tmp_path / "untied.plan")
            sw.load_plan(tmp_path / "untied.plan", load(folder).loss, sw.optim.SGD(1e-3))
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = theirs(torch.from_numpy(feeds["tokens"]).long()).logits
        targets = torch.from_numpy(feeds["targets"]).long()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        if family == "mistral":  # With layer_types, `transformers` needs the export to name this.
            changed(family, tmp_path, without=["head_dim"], **settings)
        ours = load(folder)
        with sw.launch(sw.plan(ours.loss, sw.optim.SGD(1e-3)), "cpu") as job:
            gradient = job.gradients(feeds)["embed.weight"]
            job.fit([feeds], 2, progress=False)
            (trained,) = job.evaluate(feeds, [ours.logits])
            job.export(tmp_path / f"{family}-out")
        expected = theirs.get_input_embeddings().weight.grad
        np.testing.assert_allclose(gradient, expected, atol=1e-5, err_msg=family)
        exported = logits_by_transformers(tmp_path / f"{family}-out", feeds)
        np.testing.assert_allclose(exported, trained, atol=1e-4, err_msg=family)
