"""A Hugging Face tokenizer, with the settings in the files beside it."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shardwright import _hub


def read_json(path: Path) -> dict[str, Any]:
    """An object, which is empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f'"{path}" is not a JSON object: {error}') from error


class Vocabulary:
    def __init__(self, name: str) -> None:
        """`name` is a folder, its tokenizer.json, or a name on the hub."""
        place = Path(
            name if Path(name).exists() else _hub.fetch(name, weights=False, tokenizer=True)
        )
        self.path = place / "tokenizer.json" if place.is_dir() else place
        self.folder = self.path.parent
        try:
            self.tokenizer = Tokenizer.from_str(self.path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f'the tokenizer "{self.path}" cannot be read: {error}') from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.settings = read_json(self.folder / "special_tokens_map.json")
        self.settings |= read_json(self.folder / "tokenizer_config.json")

    def size(self) -> int:
        return 1 + int(max(self.tokenizer.get_vocab().values(), default=0))

    def special_tokens(self) -> dict[str, str]:
        """By role, as in "eos_token"."""
        found = {}
        for key, token in self.settings.items():
            text = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
        return found

    def end_tokens(self) -> list[int]:
        """Any of them ends a text. The tokenizer's own comes first."""
        own = self.special_tokens().get("eos_token")
        ids = [] if own is None else [self.tokenizer.token_to_id(own)]
        for name in ("config.json", "generation_config.json"):
            named = read_json(self.folder / name).get("eos_token_id")
            ids += named if isinstance(named, list) else [named]
        size = self.tokenizer.get_vocab_size()
        return [each for each in ids if isinstance(each, int) and 0 <= each < size]

    def frame(self, sample: str) -> tuple[list[int], list[int]]:
        """The tokens before and after a document, such as `sample`, which has some of its own."""
        encoding = self.tokenizer.encode(sample)
        own = [i for i, number in enumerate(encoding.sequence_ids) if number is not None]
        before, after = encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]
        return before, after or self.end_tokens()[:1]
