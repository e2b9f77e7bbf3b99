"""`shardwright generate`, which the command runs as a program."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import shardwright as sw
from shardwright import _hub, ops
from shardwright._arrays import NDArray
from shardwright._text.chat import Template
from shardwright._text.vocabulary import Vocabulary


def pick(
    logits: NDArray, random: np.random.Generator, temperature: float, top_k: int, top_p: float
) -> int:
    """Picks a token: greedily at temperature 0, and otherwise by top-k and top-p sampling."""
    if temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    odds = np.exp((logits[order].astype(np.float64) - logits[order[0]]) / temperature)
    odds[np.cumsum(odds) - odds >= top_p * odds.sum()] = 0
    return int(random.choice(order, p=odds / odds.sum()))


def continuation(folder: Path, prompt: Sequence[int], flags: argparse.Namespace) -> Iterator[int]:
    """Generates tokens. There is no KV cache, so each one runs the whole sequence."""
    seq = len(prompt) + flags.max_tokens - 1
    model = sw.models.from_pretrained(folder, batch=1, seq=seq, dropout=0)
    last = ops.Gather(axis=1)(model.logits, model.graph.input("last", (), "int32"))
    tokens = np.zeros((1, seq + 1), np.int32)
    tokens[0, : len(prompt)] = prompt
    random = np.random.default_rng(flags.seed)
    with sw.launch(sw.plan([last]), flags.device) as job:
        for at in range(len(prompt), seq + 1):
            (logits,) = job.evaluate(
                {"tokens": tokens[:, :seq], "last": np.array(at - 1, np.int32)}
            )
            tokens[0, at] = pick(logits[0], random, flags.temperature, flags.top_k, flags.top_p)
            yield int(tokens[0, at])


def generate(flags: argparse.Namespace) -> None:
    folder = _hub.locate(flags.model, revision=flags.revision)
    vocabulary = Vocabulary(str(folder))
    tokenizer, text = vocabulary.tokenizer, flags.prompt
    if flags.chat:
        text = Template(vocabulary).prompt([{"role": "user", "content": text}])
    prompt = vocabulary.encode_prompt(text, is_spelt=flags.chat)
    if not prompt:
        raise ValueError("--prompt has no tokens")
    tokens = [] if flags.chat else list(prompt)
    ends, shown = vocabulary.end_tokens(), ""
    for token in continuation(folder, prompt, flags):
        if token in ends:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # A character may take several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(tokenizer.decode(tokens)[len(shown) :])


def main() -> int:
    parser = argparse.ArgumentParser("shardwright generate", description="Continue a text")
    parser.add_argument("model", help="an export, or a Hugging Face folder or name")
    parser.add_argument("--revision", help="a branch, tag or commit of a model on the hub [main]")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--chat", action="store_true", help="answer it as a user's turn")
    parser.add_argument("--max-tokens", type=int, default=50, help="to add [50]")
    parser.add_argument("--temperature", type=float, default=0, help="[0: always the likeliest]")
    parser.add_argument("--top-k", type=int, default=0, help="draw from so many [0: all]")
    parser.add_argument("--top-p", type=float, default=1, help="and from this much of them [1]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    flags = parser.parse_args()
    for is_sound, rule in [
        (1 <= flags.max_tokens <= 1 << 20, "--max-tokens takes 1 to 1048576"),
        (flags.temperature >= 0, "--temperature takes 0 or more"),
        (flags.top_k >= 0, "--top-k takes 0 or more"),
        (0 < flags.top_p <= 1, "--top-p takes more than 0, up to 1"),
        (flags.seed >= 0, "--seed takes 0 or more"),
    ]:
        if not is_sound:
            parser.error(rule)
    try:
        generate(flags)
    except (ValueError, TypeError, sw.Error) as error:
        print(f"shardwright: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | TypeError | sw.PlanError) else 1
    return 0


if __name__ == "__main__":
    # What it prints may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
