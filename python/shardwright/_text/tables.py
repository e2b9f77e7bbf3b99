"""Reads CSV and TSV as a stream of records."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from shardwright._text.errors import BadRecordError, check_text
from shardwright._text.json_records import MOST_RECORD_CHARACTERS

_MOST_TITLE_LINES = 20


class Header(NamedTuple):
    names: list[str]
    options: dict[str, Any]  # They are those of `csv.reader`.
    is_crlf: bool


class TableRecords:
    """The header is the first line that names one of `fields`, which also settles the delimiter."""

    def __init__(self, stream: TextIO, fields: Collection[str], delimiter: str) -> None:
        csv.field_size_limit(MOST_RECORD_CHARACTERS)
        self._stream, self._fields, self._delimiter = stream, fields, delimiter
        self.line = 0  # The line on which the last record began.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        header = self._find_header()
        if header is None:
            return
        if header.options["delimiter"] == "\t" and self._stream.seekable():
            header.options["quoting"] = self._quoting_of_tsv(header)
            self._stream.seek(0)
            self._find_header()
        width, above = len(header.names), self.line
        reader = self._reader(header)
        self.line += 1
        try:
            for cells in reader:
                cells = _without_padding(cells, width)
                # Files that were joined end to end each bring their header.
                if any(map(str.strip, cells)) and _names_of(cells) != header.names:
                    if len(cells) != width:
                        raise BadRecordError(
                            f"it has {len(cells)} cell(s), and the header has {width}. A cell that "
                            f"holds {header.options['delimiter']!r} or a line break needs quotes"
                        )
                    if header.is_crlf:
                        cells = [cell.replace("\r\n", "\n") for cell in cells]
                    yield dict(zip(header.names, cells, strict=True))
                self.line = above + reader.line_num + 1
        except csv.Error as error:
            raise BadRecordError(f"its quotes do not pair up: {error}") from error

    def _reader(self, header: Header) -> Any:
        """A space after the delimiter is skipped if the header and the first row both have one."""
        lines = self._lines()
        first = next(lines, "")
        cells = next(csv.reader([first], delimiter=header.options["delimiter"]), [])
        is_spaced = any(cell.startswith(" ") for cell in cells[1:])
        options = header.options.copy()
        options["skipinitialspace"] &= is_spaced
        return csv.reader(itertools.chain([first], lines), strict=True, **options)

    def _lines(self) -> Iterator[str]:
        while line := self._stream.readline(MOST_RECORD_CHARACTERS + 1):
            if len(line) > MOST_RECORD_CHARACTERS:
                raise BadRecordError(f"it is past the limit of {MOST_RECORD_CHARACTERS} characters")
            yield line

    def _find_header(self) -> Header | None:
        above: list[str] = []
        for line in itertools.islice(self._lines(), _MOST_TITLE_LINES + 1):
            self.line = len(above) + 1
            if "\0" in line:
                raise BadRecordError("it is not UTF-8 text")
            if (header := self._as_header(line)) and all(_is_title(t, header) for t in above):
                return header
            above.append(line)
        first = next(filter(None, map(str.strip, above)), "")
        if not first:
            return None
        self.line = 0
        raise BadRecordError(
            f"it has no header with a column among {sorted(self._fields)}; it begins with "
            f"{check_text(first)[:200]!r}. Name the columns with --field, or with --prompt-field "
            "and --response-field"
        )

    def _as_header(self, line: str) -> Header | None:
        for delimiter in (self._delimiter, *",;\t|"):
            is_spaced = f"{delimiter} " in line
            options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
            names = _names_of(next(csv.reader([line], **options), []))
            wanted = [name.lower() for name in names if name.lower() in self._fields]
            if not wanted:
                continue
            for name in wanted:
                if wanted.count(name) > 1:
                    raise BadRecordError(f'the header has two columns named "{name}"')
            if len(names) == 1:
                # A file of one column does not show its delimiter, so nothing divides its lines.
                options["delimiter"] = "\t" if delimiter == "\t" else "\0"
            return Header(names, options, line.endswith("\r\n"))
        return None

    def _quoting_of_tsv(self, header: Header) -> int:
        """Spreadsheets quote TSV as they do CSV, and other programs write cells as they are.

        Only the second kind can have text after a cell's closing quote, as in `"Hi," he said`.
        """
        try:
            for _ in self._reader(header):
                pass
        except csv.Error as error:
            if "expected after" in str(error):
                return csv.QUOTE_NONE
        return csv.QUOTE_MINIMAL


def _is_title(line: str, header: Header) -> bool:
    """A line as full as the header is a header itself, and then the other is a row below it."""
    cells = next(csv.reader([line], **header.options), [])
    return sum(map(bool, _names_of(cells))) < max(2, sum(map(bool, header.names)))


def _names_of(cells: Iterable[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _without_padding(cells: list[str], width: int) -> list[str]:
    """A spreadsheet may write empty cells past the last column."""
    return cells if any(map(str.strip, cells[width:])) else cells[:width]
