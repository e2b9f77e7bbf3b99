"""Fetches a model from the Hugging Face hub. The command runs this as a program."""

import os
import sys
from pathlib import Path

_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_TOKENIZER = ["tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "generation_config.json"]
_TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]


def locate(
    name: str, *, revision: str | None = None, weights: bool = True, tokenizer: bool = False
) -> Path:
    """Returns the local file or folder of that name, or else fetches it from the hub."""
    if not Path(name).exists():
        return Path(fetch(name, revision=revision, weights=weights, tokenizer=tokenizer))
    if revision is not None:
        raise ValueError(f'a revision is for a model on the hub, which "{name}" is not')
    return Path(name)


def fetch(
    name: str, *, revision: str | None = None, weights: bool = True, tokenizer: bool = False
) -> str:
    """Downloads a model, without any pickle or code, and returns its folder in the hub's cache.

    `revision` is a branch, a tag or a commit, and by default the main branch.
    """
    # This import is late because it takes longer than importing all of this package.
    from huggingface_hub import snapshot_download

    patterns = ["config.json"]
    if weights:
        patterns += _WEIGHTS
    if weights or tokenizer:
        patterns += _TOKENIZER + _TEMPLATES
    try:
        return snapshot_download(name, revision=revision, allow_patterns=patterns)
    except Exception as error:  # Its HTTP library's errors have no common base.
        which = "" if revision is None else f' of its revision "{revision}"'
        raise ValueError(
            f'"{name}" is no file or folder, and the hub says{which}: {error}'
        ) from error


if __name__ == "__main__":
    _, model, wanted, answer, *named = sys.argv
    try:
        folder = fetch(
            model,
            revision="".join(named) or None,
            weights=wanted == "weights",
            tokenizer=wanted == "tokenizer",
        )
        Path(answer).write_bytes(os.fsencode(folder))
    except ValueError as refusal:
        Path(answer).write_text(str(refusal))
        sys.exit(2)
