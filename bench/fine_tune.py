"""Published models beside `transformers` and `peft`. docs/performance.md has the method."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from runs import ROOT, metrics_of, shardwright, status_of

import shardwright as sw

BATCH, SEQ, STEPS = 4, 128, 25
OFFLINE = {"HF_HUB_OFFLINE": 1}
PAGES = sorted(ROOT.glob("docs/*.md"))
HELD = ROOT / "README.md"


def peer(name: str | Path) -> Any:
    """In evaluation mode, which leaves dropout off."""
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def peer_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    tokens = tokens[: (len(tokens) - 1) // SEQ * SEQ + 1]
    logits = model(tokens[:-1].reshape(-1, SEQ), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:])


def tokens_in(folder: Path) -> torch.Tensor:
    return torch.from_numpy(np.load(folder / "tokens.npy").astype(np.int64))


def compare(name: str, tokenizer: Any, tokens: torch.Tensor) -> None:
    model = sw.models.from_pretrained(name, batch=1, seq=SEQ)
    (logits,) = sw.forward(
        [model.logits], {"tokens": tokens[None, :SEQ].int().numpy()}, device="cpu"
    )
    theirs = peer(name)
    expected = theirs(tokens[None, :SEQ]).logits.detach().numpy()
    print(f"Logits of up to {abs(expected).max():.0f} differ by {abs(logits - expected).max():.1e}")
    prompt = "Once upon a time"
    greedy = theirs.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=20, do_sample=False
    )
    text = shardwright("generate", name, "--prompt", prompt, "--max-tokens", 20, env=OFFLINE)
    same = text == tokenizer.decode(greedy[0], skip_special_tokens=True) + "\n"
    print(f"The greedy text is {'the same' if same else 'another'}: {text!r}")


def compare_chat(name: str, folder: Path) -> None:
    # This class takes tokenizer.json as it is, where a family's own may rebuild its rules.
    tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    paragraphs = [part for part in HELD.read_text().split("\n\n") if part.strip()]
    roles = ["user", "assistant"] * 2
    chats = [
        [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
        for turns in zip(*(paragraphs[k::4] for k in range(4)), strict=False)
    ]
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    shardwright(
        "prepare", folder / "chat.jsonl", "--tokenizer", name, "--chat", "--out", folder / "chat",
        env=OFFLINE,
    )  # fmt: skip
    expected = [t for chat in chats for t in tokenizer.apply_chat_template(chat)["input_ids"]]
    same = tokens_in(folder / "chat").tolist() == expected
    print(
        f"The {len(expected)} tokens of {len(chats)} chats are {'the same' if same else 'others'}"
    )


def peer_step_ms(name: str, tokens: torch.Tensor, dropout: bool) -> float:
    model = peer(name).train(dropout)
    optimizer = torch.optim.AdamW(
        model.parameters(), 5e-5, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    times = []
    for step in range(STEPS):
        began = time.monotonic()
        optimizer.zero_grad()
        peer_loss(model, tokens[step * SEQ :][: BATCH * SEQ + 1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        times.append(time.monotonic() - began)
    return 1000 * statistics.median(times[5:])


def tune(name: str, folder: Path, *flags: object) -> float:
    out = Path(tempfile.mkdtemp(dir=folder))
    shardwright(
        "train", "--model", name, "--data", folder / "data", "--val-data", folder / "held",
        "--device", "cpu", "--seq", SEQ, "--global-batch", BATCH, "--lr", 5e-5, "--steps", STEPS,
        "--decay-all", "--out", out, *flags, env=OFFLINE,
    )  # fmt: skip
    shardwright("export", out, out / "export", "--dtype", "fp32")
    models = {"before": peer(name), "from the export": peer(out / "export")}
    if "--lora-rank" in flags:
        shardwright("export", out, out / "adapter", "--adapter")
        models["with the adapter"] = peft.PeftModel.from_pretrained(peer(name), out / "adapter")
    held = tokens_in(folder / "held")
    with torch.no_grad():
        losses = [f"{peer_loss(model, held):.5f} {when}" for when, model in models.items()]
    metrics = metrics_of(out)
    step_ms = float(statistics.median(line["step_ms"] for line in metrics[5:]))
    waited = max(worker["data_wait_ms"] for worker in status_of(out)["workers"])
    print(
        *flags,
        f"takes {step_ms:.0f} ms a step, {waited / step_ms:.3%} of it for data. The validation "
        f"loss is {metrics[-1]['val_loss']:.5f}; transformers has {', '.join(losses)}",
    )
    return step_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer(name)  # Fetches it.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for files, out in ((PAGES, "data"), ([HELD], "held")):
            shardwright("prepare", *files, "--tokenizer", name, "--out", folder / out, env=OFFLINE)
        tokens = tokens_in(folder / "data")
        compare(name, tokenizer, tokens)
        if tokenizer.chat_template:
            compare_chat(name, folder)
        tune(name, folder, "--devices", 2, "--lora-rank", 8, "--lr", 1e-3)
        for flags in ([], ["--dropout", "0"]):
            ours = [tune(name, folder, "--devices", devices, *flags) for devices in (1, 2)]
            theirs = peer_step_ms(name, tokens, dropout=not flags)
            ratios = " and ".join(f"{theirs / ms:.2f}" for ms in ours)
            print(f"transformers takes {theirs:.0f} ms, or {ratios} times ours")


if __name__ == "__main__":
    main()
