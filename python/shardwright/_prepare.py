"""`shardwright prepare`, which the command runs as a program."""

import argparse
import io
import itertools
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardwright import _core, _fit
from shardwright._text import chat, prepared
from shardwright._text.conversations import Columns
from shardwright._text.errors import BadRecordError, check_text
from shardwright._text.pieces import LENGTH, Piece, pieces
from shardwright._text.records import READ_ERRORS, Record, Source, field_of, has_records
from shardwright._text.show import show
from shardwright._text.targets import Speller
from shardwright._text.vocabulary import Vocabulary
from shardwright._text.writer import ChatWriter, TextWriter

_BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13
_FORMATS = ".jsonl, .json, .csv, .tsv and .parquet"


class Reader:
    def __init__(
        self, vocabulary: Vocabulary, speller: Speller | None, flags: argparse.Namespace
    ) -> None:
        self._tokenizer, self._speller = vocabulary.tokenizer, speller
        self._field = flags.field or "text"
        self._columns = Columns(flags.field, flags.prompt_field, flags.response_field)

    def pieces_of(self, path: Path, advance: Callable[[int], object]) -> Iterator[Piece]:
        with path.open("rb") as file:
            source = Source(path, file, advance)
            try:
                yield from self._read(source, has_records(path))
            except READ_ERRORS as error:
                raise ValueError(f"{source.place}: {error}") from error
            except RecursionError:
                raise ValueError(f"{source.place}: it is nested too deep") from None

    def _read(self, source: Source, has_records: bool) -> Iterator[Piece]:
        if self._speller is not None:
            if not has_records:
                raise ValueError(f"--chat reads {_FORMATS} files")
            for record in source.records(self._columns.names):
                if source.is_all_text and self._columns.is_blank(record):
                    yield Piece("")
                else:
                    conversation = self._columns.conversation_of(record, source.is_all_text)
                    yield self._speller.spell(conversation)
        elif has_records:
            for text in map(self._text_of, source.records([self._field.lower()])):
                if len(text) <= LENGTH:
                    yield Piece(text)
                else:
                    blocks = (text[at : at + LENGTH] for at in range(0, len(text), LENGTH))
                    yield from pieces(self._tokenizer, blocks)
        else:
            yield from pieces(self._tokenizer, source.blocks())

    def _text_of(self, record: Record) -> str:
        text = field_of(record, self._field)
        if isinstance(text, str):
            return check_text(text)
        if text is None and self._field.lower() in map(str.lower, record):
            return ""  # A table's empty cell becomes a null.
        raise BadRecordError(
            f'it has no text in "{self._field}". Its fields are {list(record)[:20]}; name one with '
            "--field, or for conversations give --chat"
        )


def batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def write_all(writer: TextWriter | ChatWriter, stream: Iterable[Piece]) -> None:
    """Writes all the pieces. A batch is tokenized while the last is written and the next read."""

    def encode(batch: list[Piece]) -> Any:
        try:
            return writer.encode([piece.text for piece in batch])
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f"the tokenizer refuses the text: {error}") from error

    with ThreadPoolExecutor(1) as pool:
        last: list[Piece] = []
        encodings = pool.submit(encode, last)
        for batch in batches(stream):
            coming = pool.submit(encode, batch)
            writer.write(last, encodings.result())
            last, encodings = batch, coming
        writer.write(last, encodings.result())
    writer.finish()


def prepare(flags: argparse.Namespace, out: Path) -> None:
    """Without `flags.out`, it reads only the records that it shows."""
    prepared.require_free(out)
    total = sum(path.stat().st_size for path in flags.files)
    if flags.field is not None and not any(map(has_records, flags.files)):
        raise ValueError(
            f'--field is for {_FORMATS} files, and by its name "{flags.files[0]}" is plain text'
        )
    vocabulary = Vocabulary(flags.tokenizer, flags.revision)
    template = chat.Template(vocabulary, flags.chat_template) if flags.chat else None
    speller = Speller(vocabulary, template) if template else None
    reader = Reader(vocabulary, speller, flags)
    size = vocabulary.size()
    digest = _core.vocabulary_hash(str(vocabulary.path), size)
    # An export copies the tokenizer from its folder. JSON text cannot hold every path.
    place = str(vocabulary.folder.absolute()).encode(errors="replace").decode()
    identity = {"name": flags.tokenizer, "folder": place, "size": size, "hash": digest}
    progress: dict[str, Any] = {"mininterval": _fit.redraw_seconds(), "disable": flags.out is None}
    with (
        prepared.draft_of(out) as draft,
        tqdm(total=total, unit="B", unit_scale=True, **progress) as bar,
    ):
        folder = prepared.Folder(draft, identity, flags.chat)
        writer = (
            ChatWriter(vocabulary, folder, speller.sanitizer)
            if speller
            else TextWriter(vocabulary, folder)
        )
        stream: Iterator[Piece] = (
            piece for path in flags.files for piece in reader.pieces_of(path, bar.update)
        )
        if flags.out is None:
            stream = itertools.islice((p for p in stream if p.is_first and p.text), flags.show)
        write_all(writer, stream)
        notes: dict[str, Any] = {}
        if template and speller:
            notes = {"chat_templates": template.sources, "stop_tokens": speller.stop_tokens()}
        folder.close(notes)
        if folder.tokens.count == 0:
            raise ValueError(
                f'there is no text in "{flags.files[0]}"'
                + " or the other files" * (len(flags.files) > 1)
            )
    if flags.show:
        show(out, vocabulary.tokenizer, flags.show)
    if flags.out is None:
        return
    said = [f"Prepared {folder.tokens.count:,} tokens of {folder.documents.count:,} document(s)"]
    said[0] += f" in {out}"
    if isinstance(writer, ChatWriter):
        said.append(f"{writer.trained:,} are the assistant's")
    if speller and speller.removed_reasoning:
        said.append(f"the template removes the reasoning of {speller.removed_reasoning:,} turn(s)")
    if writer.empty:
        said.append(f"{writer.empty:,} empty document(s) are left out")
    print("; ".join(said))


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("shardwright prepare", description="Tokenize data for train")
    add = parser.add_argument
    formats = f"{_FORMATS}, or text; also .gz, .zst, .bz2 or .xz"
    add("files", nargs="+", type=Path, metavar="FILE", help=formats)
    add("--tokenizer", "--model", required=True, help="a Hugging Face folder or name")
    add("--revision", help="a branch, tag or commit of a tokenizer on the hub [main]")
    add("--out", type=Path, metavar="DIR", help="a new or empty folder")
    add("--field", help="the one that holds the text [text], or the turns [messages]")
    add("--prompt-field", metavar="FIELD", help="the one that holds the user's turn; sets --chat")
    add("--response-field", metavar="FIELD", help="the one that holds the answer; sets --chat")
    add("--chat", action="store_true", help="apply the chat template; train on the assistant only")
    add("--chat-template", type=Path, metavar="FILE", help="or the name of one of the tokenizer's")
    add("--show", type=int, metavar="N", help="print N records with their targets; needs no --out")
    flags = parser.parse_intermixed_args()
    is_pair = flags.prompt_field is not None or flags.response_field is not None
    flags.chat |= is_pair or flags.chat_template is not None
    if flags.show is not None and not 0 <= flags.show <= 1 << 20:
        parser.error("--show takes 0 to 1048576")
    if flags.out is None and not flags.show:
        parser.error("give --out, or --show N to look at the first records")
    if is_pair and flags.field is not None:
        parser.error(
            "--field names a list of turns, so it excludes --prompt-field and --response-field"
        )
    if flags.prompt_field is not None and flags.prompt_field == flags.response_field:
        parser.error("--prompt-field and --response-field name the same field")
    return flags


def main() -> int:
    flags = parse_flags()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if flags.out is not None:
            prepare(flags, flags.out)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                prepare(flags, Path(scratch, "shown"))
    except (ValueError, OSError) as error:
        print(f"shardwright: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) or error.filename is not None else 1
    return 0


if __name__ == "__main__":
    # What it prints may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
