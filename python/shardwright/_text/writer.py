"""Tokenizes batches of pieces, and writes them as documents."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding, processors

from shardwright._text import prepared
from shardwright._text.pieces import Piece
from shardwright._text.sanitizing import Sanitizer, Tokens
from shardwright._text.vocabulary import Vocabulary

# A text's own end token may have this many tokens of white space after it.
_MOST_TRAILING = 3


class TextWriter:
    """Frames each document with the tokenizer's special tokens, unless its text has them."""

    def __init__(self, vocabulary: Vocabulary, folder: prepared.Folder) -> None:
        self._vocabulary, self._folder = vocabulary, folder
        self._frame: tuple[list[int], list[int]] | None = None
        self._ends = set(vocabulary.end_tokens())
        self._tail: list[int] = []  # These are the last tokens of a document that is not closed.
        self.empty = 0

    def encode(self, texts: list[str]) -> Sequence[Encoding]:
        return list(self._vocabulary.tokenizer.encode_batch_fast(texts, add_special_tokens=False))

    def write(self, batch: list[Piece], encodings: Sequence[Encoding]) -> None:
        tokens: list[int] = []
        starts = []
        for piece, encoding in zip(batch, encodings, strict=True):
            if piece.is_first:
                tokens += self._close_document()
            ids = encoding.ids[piece.repeated_tokens :]
            if ids and not self._tail:
                starts.append(self._folder.tokens.count + len(tokens))
                tokens += self._open_document(piece, ids)
            self.empty += piece.is_first and not ids
            tokens += ids
            self._tail = ids[-_MOST_TRAILING - 1 :] or self._tail
        self._folder.tokens.extend(tokens)
        self._folder.documents.extend(starts)

    def finish(self) -> None:
        self._folder.tokens.extend(self._close_document())

    def _open_document(self, piece: Piece, ids: list[int]) -> list[int]:
        if self._frame is None:
            self._frame = self._vocabulary.frame(piece.text)
            self._ends.update(self._frame[1][-1:])
        before = self._frame[0]
        return [] if ids[: len(before)] == before else before

    def _close_document(self) -> list[int]:
        tail, self._tail = self._tail, []
        if not tail or self._frame is None:
            return []
        if not self._ends.isdisjoint(tail):
            last = max(at for at, token in enumerate(tail) if token in self._ends)
            if not self._vocabulary.tokenizer.decode(tail[last + 1 :], False).strip():
                return []
        return self._frame[1]


class ChatWriter:
    """A template spells the special tokens itself, so only a missing stop token is added."""

    def __init__(
        self, vocabulary: Vocabulary, folder: prepared.Folder, sanitizer: Sanitizer | None
    ) -> None:
        self._tokenizer, self._folder, self._sanitizer = vocabulary.tokenizer, folder, sanitizer
        self._tokenizer.post_processor = processors.Sequence([])  # It would trim the offsets.
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.trained = self.empty = 0

    def encode(self, texts: list[str]) -> Sequence[Encoding | Tokens]:
        if self._sanitizer is not None:
            return list(map(self._sanitizer.encode, texts))
        return list(self._tokenizer.encode_batch(texts, add_special_tokens=False))

    def write(self, batch: list[Piece], encodings: Sequence[Encoding | Tokens]) -> None:
        tokens: list[int] = []
        starts, targets = [], []
        for piece, encoding in zip(batch, encodings, strict=True):
            ids, at = encoding.ids, len(tokens)
            if not ids:
                self.empty += 1
                continue
            starts.append(self._folder.tokens.count + at)
            for start, end in piece.trained:
                first, last = _tokens_between(encoding, len(ids), start, end)
                # A header's token that swallows the white space after it is still the header.
                if first < last and ids[first] in self._added and not piece.is_tagged:
                    begins, ends = encoding.token_to_chars(first) or (start, start)
                    first += begins < start and piece.text[start:ends].isspace()
                targets.append(slice(at + first, at + last))
            tokens += ids
            if piece.stop is not None:
                token, is_trained = piece.stop
                targets.append(slice(len(tokens), len(tokens) + is_trained))
                tokens.append(token)
        marks = np.zeros(len(tokens), bool)
        for each in targets:
            marks[each] = True
        self.trained += int(np.count_nonzero(marks))
        self._folder.tokens.extend(tokens)
        self._folder.documents.extend(starts)
        assert self._folder.trained is not None
        self._folder.trained.extend(marks)

    def finish(self) -> None:
        """Each conversation is whole once it is written."""


def _tokens_between(encoding: Any, count: int, start: int, end: int) -> tuple[int, int]:
    """The range of the tokens that have any of these characters. It looks at few of the tokens."""
    characters = encoding.token_to_chars
    first = bisect.bisect_right(range(count), start, key=lambda token: characters(token)[1])
    return first, bisect.bisect_left(range(count), end, key=lambda token: characters(token)[0])
