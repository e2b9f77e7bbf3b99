"""Opens a file by its name, as plain text or as a stream of records."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardwright._text.errors import BadRecordError
from shardwright._text.json_records import JsonRecords
from shardwright._text.tables import TableRecords

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Record = dict[str, Any]

READ_ERRORS = (ValueError, OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BLOCK = 1 << 16
_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def _open_zstd(file: BinaryIO) -> Any:
    # Large corpora are often packed with `zstd --long=31`, which the default limit refuses.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def format_of(path: Path) -> str:
    """Returns a file's suffix in lower case, ignoring that of its compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _DECOMPRESSORS else name.suffix


def has_records(path: Path) -> bool:
    return format_of(path) in (*_JSON, *_DELIMITERS, ".parquet")


class Source:
    """One file. `place` names the line or row that was read last."""

    def __init__(self, path: Path, file: BinaryIO, advance: Callable[[int], object]) -> None:
        self._path, self._file, self._advance = path, file, advance
        self._format = format_of(path)
        self._number = self._counted = 0
        self._reader: JsonRecords | TableRecords | None = None
        self.is_all_text = self._format in _DELIMITERS  # A cell can hold a list only as JSON text.

    @property
    def place(self) -> str:
        number = self._number if self._reader is None else self._reader.line
        if number == 0:
            return str(self._path)
        return f"{self._path}{', row ' if self._format == '.parquet' else ':'}{number}"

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

    def records(self, fields: Collection[str]) -> Iterator[Record]:
        """`fields` are those that will be looked at, in lower case. The others may be left out."""
        if self._format == ".parquet":
            yield from self._rows(fields)
            return
        if self._format in _JSON:
            self._reader = JsonRecords(self._text(newline=None))
        else:
            self._reader = TableRecords(self._text(newline=""), fields, _DELIMITERS[self._format])
        for number, record in enumerate(self._reader):
            if number % 64 == 0:
                self._show_progress()
            yield record
        self._show_progress()

    def _text(self, newline: str | None) -> io.TextIOWrapper:
        decompress = _DECOMPRESSORS.get(self._path.suffix.lower())
        stream: Any = decompress(self._file) if decompress else self._file
        return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)

    def _rows(self, fields: Collection[str]) -> Iterator[Record]:
        from pyarrow import parquet  # It is slow to import.

        table = parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False)
        columns = [name for name in table.schema_arrow.names if name.lower() in fields]
        unread = dict.fromkeys(table.schema_arrow.names)  # A refusal lists all the columns.
        size = self._path.stat().st_size
        for batch in table.iter_batches(256, columns=columns or None, use_threads=False):
            for row in batch.to_pylist():
                self._number += 1
                yield unread | {name: _without_nulls(value) for name, value in row.items()}
            self._show_progress(size * self._number // table.metadata.num_rows)

    def _show_progress(self, done: int | None = None) -> None:
        if done is None:
            done = self._file.tell() if self._file.seekable() else 0
        self._advance(done - self._counted)
        self._counted = done


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every field that any in its column has, and a map as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def field_of(record: Record, name: str) -> Any:
    """Returns a record's field, whose name may be in any letter case, or None."""
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if key.lower() == name.lower()), None)
