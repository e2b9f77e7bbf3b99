"""A Hugging Face tokenizer, with the settings in the files beside it."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from shardwright import _hub
from shardwright._text import tokenizer_classes

# These classes of `transformers` have no special tokens but those that the settings name.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, which is empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f'"{path}" is not a JSON object: {error}') from error


def _added_token(given: Any, **defaults: bool) -> AddedToken:
    fields = given if isinstance(given, dict) else {"content": given}
    options = {key: fields[key] for key in _TOKEN_OPTIONS if key in fields}
    return AddedToken(fields["content"], **(defaults | options))


class Vocabulary:
    def __init__(self, name: str, revision: str | None = None) -> None:
        """`name` is a folder, its tokenizer.json, or a name on the hub, which has revisions."""
        place = _hub.locate(name, revision=revision, weights=False, tokenizer=True)
        self.path = place / "tokenizer.json" if place.is_dir() else place
        self.folder = self.path.parent
        try:
            self.tokenizer = Tokenizer.from_str(self.path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f'the tokenizer "{self.path}" cannot be read: {error}') from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.settings = read_json(self.folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in self.settings:  # It took the place of this older file.
            self.settings |= read_json(self.folder / "special_tokens_map.json")
        self._config = read_json(self.folder / "config.json")
        tokenizer_classes.apply_rules(self.tokenizer, self.settings, self._config)
        try:
            self._add_tokens()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(
                f'the added tokens in the settings of "{self.folder}" cannot be read: {error}'
            ) from error
        self.tokenizer.encode_special_tokens = bool(self.settings.get("split_special_tokens"))

    def _add_tokens(self) -> None:
        """The settings may have tokens that tokenizer.json lacks, or other options for its own."""
        known = {each.content: each for each in self.tokenizer.get_added_tokens_decoder().values()}
        listed = self.settings.get("added_tokens_decoder")
        special = list(self._named_tokens().values())
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(self.settings.get(key), list) and self.settings[key]:
                special += self.settings[key]
                break
        special = [_added_token(each, special=True) for each in special]
        if listed is None:
            names = {each.content for each in special}
            older = read_json(self.folder / "added_tokens.json").items()
            listed = {n: {"content": t, "special": t in names} for t, n in older if t not in known}
        for number in sorted(listed, key=int):
            token = _added_token(listed[number])
            if repr(token) != repr(known.get(token.content)):
                self.tokenizer.add_tokens([token])
                known[token.content] = token
        self.tokenizer.add_tokens([each for each in special if each.content not in known])

    def size(self) -> int:
        return 1 + int(max(self.tokenizer.get_vocab().values(), default=0))

    def _named_tokens(self) -> dict[str, Any]:
        named = {key: token for key, token in self.settings.items() if key.endswith("_token")}
        if isinstance(extra := self.settings.get("extra_special_tokens"), dict):
            named |= extra
        return {
            key: token for key, token in named.items() if token and isinstance(token, str | dict)
        }

    def special_tokens(self) -> dict[str, str]:
        """The special tokens by their roles, such as "eos_token"."""
        found = {key: _added_token(token).content for key, token in self._named_tokens().items()}
        if self.settings.get("tokenizer_class") not in _GENERIC_CLASSES:
            # A family's own class has defaults that its files leave out. Its model names their ids.
            for key in ("bos_token", "eos_token"):
                ids = self._valid_ids(self._config.get(f"{key}_id"))
                text = self.tokenizer.id_to_token(ids[0]) if ids else None
                if text and key not in self.settings:
                    found[key] = text
        return found

    def control_tokens(self) -> dict[str, bool]:
        """The added tokens that a text can spell, and whether each is special."""
        is_split = self.tokenizer.encode_special_tokens
        return {
            token.content: token.special
            for token in self.tokenizer.get_added_tokens_decoder().values()
            if token.content.strip() and not (token.special and is_split)
        }

    def end_tokens(self) -> list[int]:
        """The tokens that end a text. The tokenizer's own comes first."""
        own = self.special_tokens().get("eos_token")
        ids = [] if own is None else self._valid_ids(self.tokenizer.token_to_id(own))
        for config in (self._config, read_json(self.folder / "generation_config.json")):
            ids += self._valid_ids(config.get("eos_token_id"))
        return ids

    def end_texts(self) -> list[str]:
        """The texts of the end tokens that a template can spell."""
        ids = {self.tokenizer.id_to_token(each): each for each in self.end_tokens()}
        encode = self.tokenizer.encode
        return [t for t, n in ids.items() if t and n in encode(t, add_special_tokens=False).ids]

    def _valid_ids(self, named: Any) -> list[int]:
        ids = named if isinstance(named, list) else [named]
        size = self.tokenizer.get_vocab_size()
        return [each for each in ids if isinstance(each, int) and 0 <= each < size]

    def encode_prompt(self, text: str, is_spelt: bool) -> list[int]:
        """A text that a template spelt, or that begins with its BOS, gets no special tokens."""
        own: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        before = self.frame(text)[0] if own else []
        is_framed = is_spelt or (before and own[: len(before)] == before)
        return own if is_framed else self.tokenizer.encode(text).ids

    def frame(self, sample: str) -> tuple[list[int], list[int]]:
        """The tokens before and after a document, such as `sample`, which has some of its own."""
        encoding = self.tokenizer.encode(sample)
        own = [i for i, number in enumerate(encoding.sequence_ids) if number is not None]
        before, after = encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]
        return before, after or self.end_tokens()[:1]
