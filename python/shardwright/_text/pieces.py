"""Splits a long text into pieces whose tokens, end to end, are those of the whole."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

LENGTH = 1 << 15
_CONTEXT = 64
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)\s")


class Piece(NamedTuple):
    text: str
    # It begins with the end of the piece before, lest a tokenizer treat it as the start of a text.
    repeated_tokens: int = 0
    is_first: bool = True
    trained: Sequence[tuple[int, int]] = ()  # The assistant's characters.
    is_tagged: bool = False  # Whether the template's `generation` tags chose those.
    stop: tuple[int, bool] | None = None  # A stop token to add, and whether it is a target.


def _find_boundary(tokenizer: Tokenizer, text: str, start: int) -> tuple[int, int] | None:
    """A place near `start` that no token spans, and the tokens in the context before it."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, start, start + LENGTH // 2))
    for split in itertools.chain(itertools.islice(word_ends, _TRIES), range(start, start + _TRIES)):
        left, both = (
            tokenizer.encode(text[split - _CONTEXT : end], add_special_tokens=False).ids
            for end in (split, split + _CONTEXT)
        )
        if both[: len(left)] == left:
            return split, len(left)
    return None


def pieces(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[Piece]:
    piece, start = Piece(""), LENGTH
    for block in blocks:
        piece = piece._replace(text=piece.text + block)
        while len(piece.text) > start + LENGTH:
            if found := _find_boundary(tokenizer, piece.text, start):
                split, repeated = found
                yield piece._replace(text=piece.text[:split])
                piece, start = Piece(piece.text[split - _CONTEXT :], repeated, False), LENGTH
            else:
                start += LENGTH
    yield piece
