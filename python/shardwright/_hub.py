"""Fetches a model from the Hugging Face hub. The command runs this as a program."""

import os
import sys
from pathlib import Path

_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_TOKENIZER = ["tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]


def fetch(name: str, *, weights: bool = True, tokenizer: bool = False) -> str:
    """Its folder in the hub's cache. No pickle and no code is fetched."""
    # Importing it takes longer than importing all of this package.
    from huggingface_hub import snapshot_download

    patterns = ["config.json"]
    if weights:
        patterns += ["generation_config.json", *_WEIGHTS]
    if weights or tokenizer:
        patterns += _TOKENIZER
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except Exception as error:  # Its HTTP library's have no common base.
        raise ValueError(f'"{name}" is no file or folder, and the hub says: {error}') from error


if __name__ == "__main__":
    _, model, wanted, answer = sys.argv
    try:
        Path(answer).write_bytes(os.fsencode(fetch(model, weights=wanted == "weights")))
    except ValueError as refusal:
        Path(answer).write_text(str(refusal))
        sys.exit(2)
