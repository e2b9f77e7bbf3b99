"""The setting `sanitize_control_tokens`: a control token in a record's own text stays text.

Such tokens are fenced with two noncharacters before the template sees them, and what is between
the fences is then tokenized without the added tokens.
"""

import re
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from shardwright._text import markers
from shardwright._text.chat import Compiled
from shardwright._text.conversations import Conversation
from shardwright._text.errors import BadRecordError
from shardwright._text.vocabulary import Vocabulary

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[markers.Span]

    def token_to_chars(self, token: int) -> markers.Span:
        """It is named as in the library's `Encoding`, for which this class stands in."""
        return self.offsets[token]


class Sanitizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self._plain = Tokenizer(self._tokenizer.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self._tokenizer, step) is not None:
                setattr(self._plain, step, getattr(self._tokenizer, step))
        self._patterns: dict[str, re.Pattern[str]] = {}
        # A template that splits its text can leave a fence without its partner.
        added = markers.any_of(vocabulary.control_tokens()).pattern
        self._fences = re.compile(f"{_OPEN}{added}{_CLOSE}|[{_OPEN}{_CLOSE}]")

    def fence(self, conversation: Conversation, template: Compiled) -> Conversation:
        if template.literals not in self._patterns:
            listed = self._vocabulary.settings.get("chat_control_tokens")
            used = template.literals if listed is None else listed
            added = self._vocabulary.control_tokens()
            control = (token for token, is_special in added.items() if is_special or token in used)
            self._patterns[template.literals] = markers.any_of(control)
        pattern = self._patterns[template.literals]

        def fenced(value: Any) -> Any:
            if isinstance(value, str):
                if _OPEN in value or _CLOSE in value:
                    raise BadRecordError("it holds U+FDD0 or U+FDD1, which are not characters")
                return pattern.sub(rf"{_OPEN}\1{_CLOSE}", value)
            if isinstance(value, dict):
                return {key: fenced(each) for key, each in value.items()}
            return list(map(fenced, value)) if isinstance(value, list) else value

        return Conversation(*map(fenced, conversation))

    def encode(self, text: str) -> Tokens:
        tokens, start = Tokens([], []), 0
        for fence in self._fences.finditer(text):
            self._append(tokens, self._tokenizer, text, start, fence.start())
            if fence[1]:
                self._append(tokens, self._plain, text, *fence.span(1))
            start = fence.end()
        self._append(tokens, self._tokenizer, text, start, len(text))
        return tokens

    def _append(
        self, tokens: Tokens, tokenizer: Tokenizer, text: str, start: int, end: int
    ) -> None:
        # Some tokenizers put a space before a text. A line break in front takes that space away.
        lead = self._tokenizer.encode("\n", add_special_tokens=False).ids if start else []
        encoding = tokenizer.encode("\n" * bool(lead) + text[start:end], add_special_tokens=False)
        if encoding.ids[: len(lead)] != lead:
            lead, encoding = [], tokenizer.encode(text[start:end], add_special_tokens=False)
        shift = start - bool(lead)
        tokens.ids.extend(encoding.ids[len(lead) :])
        tokens.offsets.extend((a + shift, b + shift) for a, b in encoding.offsets[len(lead) :])
