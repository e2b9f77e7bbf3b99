"""`shardwright prepare`, which the command runs as a program."""

import argparse
import bisect
import operator
import signal
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Encoding, processors
from tqdm import tqdm

from shardwright import _core, _fit
from shardwright._text import chat, prepared
from shardwright._text.pieces import LENGTH, Piece, pieces
from shardwright._text.records import BadRecordError, Record, Source, check_text, field_of
from shardwright._text.vocabulary import Vocabulary

_BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13


class Reader:
    def __init__(self, vocabulary: Vocabulary, flags: argparse.Namespace) -> None:
        self._tokenizer, self._field = vocabulary.tokenizer, flags.field
        self._template = chat.Template(vocabulary, flags.chat_template) if flags.chat else None

    def pieces_of(self, path: Path, advance: Callable[[int], object]) -> Iterator[Piece]:
        with path.open("rb") as file:
            source = Source(path, file, advance)
            try:
                yield from self._read(source)
            except (ValueError, OSError, EOFError, zlib.error) as error:
                raise ValueError(f"{source.place}: {error}") from error

    def _read(self, source: Source) -> Iterator[Piece]:
        usual = ("text",) if self._template is None else chat.FIELDS
        fields = usual if self._field is None else (self._field.lower(), "tools")
        if self._template is not None:
            if not source.has_records:
                raise ValueError("--chat reads .jsonl, .jsonl.gz and .parquet files")
            for record in source.records(fields):
                messages = chat.messages_of(record, self._field)
                text, spans = self._template.spell(messages, field_of(record, "tools"))
                yield Piece(check_text(text), trained=spans)
        elif source.has_records:
            for text in map(self._text_of, source.records(fields)):
                if len(text) <= LENGTH:
                    yield Piece(text)
                else:
                    blocks = (text[at : at + LENGTH] for at in range(0, len(text), LENGTH))
                    yield from pieces(self._tokenizer, blocks)
        else:
            yield from pieces(self._tokenizer, source.blocks())

    def _text_of(self, record: Record) -> str:
        name = self._field or "text"
        text = field_of(record, name)
        if not isinstance(text, str):
            raise BadRecordError(
                f'it has no text in "{name}". Its fields are {list(record)[:20]}; name one with '
                "--field, or for conversations give --chat"
            )
        return check_text(text)


def batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


class Writer:
    def __init__(self, vocabulary: Vocabulary, folder: prepared.Folder) -> None:
        self._vocabulary, self._folder = vocabulary, folder
        self._frame: tuple[list[int], list[int]] | None = None
        self._is_open = False  # Whether a document has tokens, and not yet those that end it.
        self.trained = self.empty = 0
        self.stop_tokens: set[int] = set()
        self._added = vocabulary.tokenizer.get_added_tokens_decoder()
        if folder.trained is not None:
            # It would only trim the tokens' offsets: a template spells its special tokens itself.
            vocabulary.tokenizer.post_processor = processors.Sequence([])

    def encode(self, batch: list[Piece]) -> list[Encoding]:
        tokenizer = self._vocabulary.tokenizer
        encode = tokenizer.encode_batch if self._folder.trained else tokenizer.encode_batch_fast
        try:
            return list(encode([piece.text for piece in batch], add_special_tokens=False))
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f"the tokenizer refuses the text: {error}") from error

    def write(self, batch: list[Piece], encodings: list[Encoding]) -> None:
        tokens: list[int] = []
        starts = []
        for piece, encoding in zip(batch, encodings, strict=True):
            if piece.is_first:
                tokens += self._close_document()
            ids = encoding.ids[piece.repeated_tokens :]
            if ids and not self._is_open:
                starts.append(self._folder.tokens.count + len(tokens))
                tokens += self._open_document(piece)
            self.empty += piece.is_first and not ids
            tokens += ids
            if ids and self._folder.trained is not None:
                self._mark_turns(self._folder.trained, piece, encoding)
        self._folder.tokens.extend(tokens)
        self._folder.documents.extend(starts)

    def finish(self) -> None:
        self._folder.tokens.extend(self._close_document())

    def _open_document(self, piece: Piece) -> list[int]:
        if self._frame is None:
            self._frame = ([], []) if self._folder.trained else self._vocabulary.frame(piece.text)
        self._is_open = True
        return self._frame[0]

    def _close_document(self) -> list[int]:
        was_open, self._is_open = self._is_open, False
        return self._frame[1] if was_open and self._frame else []

    def _mark_turns(self, column: prepared.Column, piece: Piece, encoding: Encoding) -> None:
        """A token is the assistant's if any of its characters is."""
        offsets = encoding.offsets
        marks = np.zeros(len(offsets), bool)
        for start, end in piece.trained:
            first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
            marks[first : bisect.bisect_left(offsets, end, key=operator.itemgetter(0))] = True
        targets = np.array(encoding.ids)[marks].tolist()
        self.stop_tokens.update([token for token in targets if token in self._added][-1:])
        column.extend(marks)
        self.trained += int(np.count_nonzero(marks))


def prepare(flags: argparse.Namespace) -> None:
    prepared.require_free(flags.out)
    total = sum(path.stat().st_size for path in flags.files)
    vocabulary = Vocabulary(flags.tokenizer)
    reader = Reader(vocabulary, flags)
    size = vocabulary.size()
    digest = _core.vocabulary_hash(str(vocabulary.path), size)
    identity = {"name": flags.tokenizer, "size": size, "hash": digest}
    with (
        prepared.draft_of(flags.out) as draft,
        tqdm(total=total, unit="B", unit_scale=True, mininterval=_fit.redraw_seconds()) as bar,
        ThreadPoolExecutor(1) as pool,
    ):
        folder = prepared.Folder(draft, identity, flags.chat)
        writer = Writer(vocabulary, folder)
        stream = (piece for path in flags.files for piece in reader.pieces_of(path, bar.update))
        # One batch is tokenized while the last is written and the next is read.
        last: list[Piece] = []
        encodings = pool.submit(writer.encode, last)
        for batch in batches(stream):
            coming = pool.submit(writer.encode, batch)
            writer.write(last, encodings.result())
            last, encodings = batch, coming
        writer.write(last, encodings.result())
        writer.finish()
        notes = {}
        if reader._template is not None:
            notes = {"chat_templates": reader._template.sources}
            notes |= {"stop_tokens": sorted(writer.stop_tokens)}
        folder.close(notes)
        if folder.tokens.count == 0:
            raise ValueError(
                f'there is no text in "{flags.files[0]}"'
                + " or the other files" * (len(flags.files) > 1)
            )
    print(
        f"Prepared {folder.tokens.count:,} tokens of {folder.documents.count:,} document(s) in "
        f"{flags.out}"
        + f"; {writer.trained:,} are the assistant's" * flags.chat
        + f"; {writer.empty:,} empty document(s) are left out" * (writer.empty > 0)
    )


def main() -> int:
    parser = argparse.ArgumentParser("shardwright prepare", description="Tokenize data for train")
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=".jsonl, .parquet or text; also .gz")
    add("--tokenizer", "--model", required=True, help="a Hugging Face folder or name")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--field", help="the one that holds the text [text], or the turns [messages]")
    add("--chat", action="store_true", help="apply the chat template; train on the assistant only")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the tokenizer's")
    flags = parser.parse_intermixed_args()
    flags.chat |= flags.chat_template is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        prepare(flags)
    except (ValueError, OSError) as error:
        print(f"shardwright: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) or error.filename is not None else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
