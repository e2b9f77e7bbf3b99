"""Reads text, JSON Lines and Parquet as a stream."""

import gzip
import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

MOST_LINE_CHARACTERS = 64 << 20
_BLOCK = 1 << 16

Record = dict[str, Any]


class BadRecordError(ValueError):
    """What is wrong with the record that was read last."""


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError("it is not UTF-8 text") from error
    return text


class Source:
    """One file. `place` names the line or row that was read last."""

    def __init__(self, path: Path, file: BinaryIO, advance: Callable[[int], object]) -> None:
        self._path, self._file, self._advance = path, file, advance
        self._number = self._counted = 0
        name = path.name.lower()
        self._zipped = name.endswith(".gz")
        self._parquet = name.endswith(".parquet")
        lines = name.removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))
        self.has_records = lines or self._parquet

    @property
    def place(self) -> str:
        if self._number == 0:
            return str(self._path)
        return (
            f"{self._path}, row {self._number}" if self._parquet else f"{self._path}:{self._number}"
        )

    def blocks(self) -> Iterator[str]:
        """The file as plain text, with its line endings as they are."""
        stream = self._text(newline="")
        self._number = 1
        while block := stream.read(_BLOCK):
            try:
                clean = block.partition("\0")[0]
                clean.encode()
            except UnicodeEncodeError as error:
                clean = block[: error.start]
            self._number += clean.count("\n")
            if len(clean) < len(block):
                raise BadRecordError("it is not UTF-8 text")
            self._show_progress()
            yield block

    def records(self, fields: Sequence[str]) -> Iterator[Record]:
        """Of a Parquet file, only those `fields` are read, if it has any."""
        return self._rows(fields) if self._parquet else self._lines()

    def _text(self, newline: str | None) -> io.TextIOWrapper:
        stream: Any = gzip.open(self._file) if self._zipped else self._file  # noqa: SIM115
        return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)

    def _lines(self) -> Iterator[Record]:
        stream = self._text(newline=None)
        while line := stream.readline(MOST_LINE_CHARACTERS + 1):
            self._number += 1
            if len(line) > MOST_LINE_CHARACTERS:
                raise BadRecordError(f"it is past the limit of {MOST_LINE_CHARACTERS} characters")
            if self._number % 64 == 0:
                self._show_progress()
            # Files that were joined end to end each bring their byte-order mark.
            if line := line.lstrip("\ufeff").strip():
                yield _parsed(line)
        self._show_progress()

    def _rows(self, fields: Sequence[str]) -> Iterator[Record]:
        from pyarrow import parquet  # It is slow to import.

        table = parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False)
        columns = [name for name in table.schema_arrow.names if name.lower() in fields]
        size = self._path.stat().st_size
        for batch in table.iter_batches(256, columns=columns or None, use_threads=False):
            for row in batch.to_pylist():
                self._number += 1
                yield row
            self._show_progress(size * self._number // table.metadata.num_rows)

    def _show_progress(self, done: int | None = None) -> None:
        if done is None:
            done = self._file.tell() if self._file.seekable() else 0
        self._advance(done - self._counted)
        self._counted = done


def _parsed(line: str) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        check_text(line)
        raise BadRecordError(f"it is not JSON: {error.msg} at column {error.colno}") from error
    except RecursionError:
        raise BadRecordError("its JSON is nested too deep") from None
    if not isinstance(record, dict):
        raise BadRecordError("it is not a JSON object; JSON Lines has one on each line")
    return record


def field_of(record: Record, name: str) -> Any:
    """In any letter case; None if there is none."""
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if key.lower() == name.lower()), None)
