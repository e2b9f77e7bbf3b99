"""Writes data/hf: a small random model of each family, and what `transformers` computes with it.

It needs PyTorch, `transformers` and `peft`, which the tests do not.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DATA = Path(__file__).parent / "data/hf"
COMMON = {"vocab_size": 37, "bos_token_id": None, "eos_token_id": None}
LLAMA = COMMON | {
    "hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 3, "max_position_embeddings": 64,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32, "rope_theta": 100.0,
}  # fmt: skip
FAMILIES = {
    "gpt2": (torch.float32, tf.GPT2Config(
        **COMMON, n_embd=12, n_head=3, n_layer=2, n_positions=32, attn_pdrop=0, embd_pdrop=0,
        resid_pdrop=0)),
    "llama": (torch.bfloat16, tf.LlamaConfig(
        **LLAMA, head_dim=8, rope_parameters=LLAMA3, tie_word_embeddings=True, attention_bias=True,
        mlp_bias=True)),
    "mistral": (torch.bfloat16, tf.MistralConfig(
        **LLAMA, sliding_window=32,
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0})),
    "qwen2": (torch.float16, tf.Qwen2Config(**LLAMA)),
    "qwen3": (torch.bfloat16, tf.Qwen3Config(**LLAMA, head_dim=6)),
}  # fmt: skip


WINDOWS = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
}
ADAPTERS = {"gpt2": "all-linear", "llama": ["q_proj", "v_proj", "down_proj"]}
# The head of the first is tied, and that of the second is not.
TABLE_ADAPTERS = {"gpt2": ["wte", "lm_head"], "qwen3": ["q_proj", "embed_tokens", "lm_head"]}


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def windowed_logits(family, tokens):
    settings = json.loads((DATA / family / "config.json").read_text()) | WINDOWS[family]
    settings.pop("layer_types", None)
    config = type(FAMILIES[family][1])(**settings)
    model = tf.AutoModelForCausalLM.from_pretrained(DATA / family, config=config).double()
    return model(tokens).logits.detach().float().numpy()


def adapted_results(family, targets):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, task_type="CAUSAL_LM")
    model = peft.get_peft_model(load(DATA / family), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(torch.randn(parameter.shape) * 0.3)
    found = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {key: value.float().numpy() for key, value in found.items()} | results(model)


def write_table_adapters():
    for name, targets in TABLE_ADAPTERS.items():
        torch.manual_seed(0)
        np.savez_compressed(DATA / f"{name}-tables.npz", **adapted_results(name, targets))


def results(model):
    tokens, targets = torch.randint(37, (2, 4, 12))
    targets[0, :5] = -100
    found = {"tokens": tokens, "targets": targets, "logits": model(tokens).logits.detach().float()}
    found["greedy"] = model.generate(tokens[:1, :3], max_new_tokens=8, do_sample=False)[0]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
    found["steps"] = []
    for _ in range(3):
        optimizer.zero_grad()
        logits = model(tokens).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        found["steps"].append((loss.item(), norm.item()))
    return {name: np.asarray(value) for name, value in found.items()}


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    for name, (dtype, config) in FAMILIES.items():
        torch.manual_seed(0)
        model = tf.AutoModelForCausalLM.from_config(config)
        for key, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and key.endswith("weight")
            parameter.data.normal_(float(is_scale), 0.3)
        model.to(dtype).save_pretrained(
            DATA / name, max_shard_size="12KB" if name == "llama" else "1GB"
        )
        (DATA / name / "generation_config.json").unlink()
        found = results(load(DATA / name))
        if name in WINDOWS:
            found["windowed"] = windowed_logits(name, torch.from_numpy(found["tokens"]))
        np.savez_compressed(DATA / f"{name}.npz", **found)
        if name in ADAPTERS:
            np.savez_compressed(DATA / f"{name}-lora.npz", **adapted_results(name, ADAPTERS[name]))
    write_table_adapters()

    letters = "abcdefghijklmnopqrstuvwxyz0123456789 "
    tokenizer = Tokenizer(models.WordLevel({letter: n for n, letter in enumerate(letters)}, " "))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    (DATA / "qwen3/tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str())) + "\n")


if __name__ == "__main__":
    main()
