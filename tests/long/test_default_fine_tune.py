"""The default optimizer tunes a published model and does not wreck it. It downloads 270 MB, once.

The conversations are made of Python's manual, and the unrelated text is Debian's copy of the GPL.
"""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from runs import PROGRAM, Command, metrics_of, shardwright
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENCE = Path("/usr/share/common-licenses/GPL-3")
# The model's own 8 x 2,048 tokens a step are 32 times the work, and too much for two CPU cores.
SIZES = ["--seq", 128, "--global-batch", 4]


def conversations():
    """Each short paragraph of prose answers a question about its topic. None comes twice."""
    answers = {}
    for topic, text in sorted(topics.items()):
        for paragraph in text.split("\n\n"):
            if re.fullmatch(r"[A-Z][^*=|>]{150,300}\.", paragraph):
                answers[" ".join(paragraph.split())] = topic
    chats = [
        [
            {"role": "user", "content": f'Tell me something about "{topic}" in Python.'},
            {"role": "assistant", "content": answer},
        ]
        for answer, topic in answers.items()
    ]
    return [chats[i] for i in np.random.default_rng(0).permutation(len(chats))]


@torch.no_grad()
def mean_loss(model, samples):
    """Over the tokens of each (ids, first) from its `first` on."""
    losses = []
    for ids, first in samples:
        logits = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0, first - 1 :]
        targets = torch.tensor(ids[first:])
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(losses).mean().item()


def test_fifteen_steps_learn_the_chats_and_forget_little(tmp_path):
    chats = conversations()
    held = chats[:12]
    for name, part in ("held", held), ("data", chats[12:]):
        file = tmp_path / f"{name}.jsonl"
        file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in part))
        shardwright("prepare", file, "--chat", "--tokenizer", MODEL, "--out", tmp_path / name)
    out = tmp_path / "run"
    flags = ["--data", tmp_path / "data", "--val-data", tmp_path / "held", "--steps", 15, *SIZES]
    with Command(PROGRAM, "train", "--model", MODEL, *flags, "--out", out) as job:
        job.process.wait(1800)
        print(job.finish())
    assert metrics_of(out)[-1]["lr"] == 2e-5
    shardwright("export", out, tmp_path / "tuned")
    shardwright("export", out, tmp_path / "rounded", "--dtype", "bf16")

    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)

    def ids_of(chat, **options):
        return tokenizer.apply_chat_template(chat, **options)["input_ids"]

    # The line end that the template puts after the stop token is no target.
    replies = [
        (ids_of(chat)[:-1], len(ids_of(chat[:1], add_generation_prompt=True))) for chat in held
    ]
    licence = tokenizer(LICENCE.read_text())["input_ids"]
    unrelated = [(licence[start : start + 256], 1) for start in range(0, 1024, 256)]
    losses = []
    # The default export is loaded as a user would load it, in the type that its config names.
    types = {MODEL: torch.float32, tmp_path / "tuned": "auto", tmp_path / "rounded": torch.float32}
    for name, dtype in types.items():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        losses.append((mean_loss(model, replies), mean_loss(model, unrelated)))
        print("{}: {:.3f} on held-out chats, {:.3f} on unrelated text".format(name, *losses[-1]))
    (chat_before, text_before), (chat_after, text_after), (chat_rounded, _) = losses
    assert chat_after < chat_rounded < chat_before
    assert abs(text_after / text_before - 1) < 0.05
    assert chat_after == pytest.approx(metrics_of(out)[-1]["val_loss"], 1e-4)
