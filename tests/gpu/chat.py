"""A fine-tuning job as users run it: a published model's folder, and prepared conversations."""

import json

import numpy as np
from fake_gpus import on_fake_gpus
from runs import PROGRAM, Command, figures_of, shardwright
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TEMPLATE = """{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}
{%- if add_generation_prompt %}<s>assistant {% endif %}"""
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def write_conversations(file, count=60):
    """They are short and of uneven lengths, so several are packed in a sequence."""
    random = np.random.default_rng(0)
    with file.open("w") as lines:
        for _ in range(count):
            asked = random.choice(WORDS, random.integers(2, 16))
            turns = {"user": "Reverse " + " ".join(asked), "assistant": " ".join(asked[::-1])}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=lines)


def write_small_llama(folder):
    """Its grouped heads are of a size that cuDNN takes. Its weights are large enough for the loss
    to depend on attention."""
    folder.mkdir()
    vocabulary = ["<s>", "</s>", "user", "assistant", "Reverse", *WORDS, "?"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(vocabulary[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    width, kv_width, ffn, layers = 64, 32, 96, 2
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    shapes = {"embed_tokens": (len(vocabulary), width), "norm": (width,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(1)
    weights = {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


class FineTune:
    def __init__(self, folder, model=None, lr=1e-3, program=PROGRAM):
        self.program = program
        self.folder = folder
        self.model = model or folder / "model"
        if model is None:
            write_small_llama(self.model)
        write_conversations(folder / "chat.jsonl")
        data = folder / "data"
        shardwright(
            "prepare", folder / "chat.jsonl", "--chat", "--tokenizer", self.model, "--out", data
        )
        self.train = ["train", "--model", self.model, "--data", data, "--lr", lr]
        self.train += ["--seq", 128, "--global-batch", 2]
        self.log = folder / "gpu.log"

    def on_cpu(self, steps):
        """The folder of a run on one CPU worker, in the GPU's default precision."""
        out = self.folder / f"cpu-{steps}"
        flags = ["--device", "cpu", "--precision", "bf16-mixed", "--steps", steps, "--out", out]
        shardwright(*self.train, *flags)
        return out

    def start(self, out, *flags, **env):
        words = [*self.train, "--device", "cuda", "--out", out, *flags]
        env["FAKE_GPU_LOG"] = self.log
        return Command(self.program, *words, within=on_fake_gpus(2), env=env)

    def run(self, out, *flags, seconds=240, **env):
        with self.start(out, *flags, **env) as job:
            job.process.wait(seconds)
            printed = job.finish()
        # No stand-in refused a call, and no call fell back from its library.
        for text in (printed, *(log.read_text() for log in out.glob("logs/*"))):
            assert "fake GPU:" not in text and "warning" not in text, text


def expect_like(out, reference):
    """Each step's loss is within 1%, and its gradient norm within 3%."""
    actual, expected = np.array(figures_of(out)), np.array(figures_of(reference))
    np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], rtol=0.01)
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], rtol=0.03)
