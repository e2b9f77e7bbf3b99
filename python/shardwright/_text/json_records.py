"""Reads JSON Lines and JSON arrays as a stream, with one record in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from shardwright._text.errors import BadRecordError, check_text

MOST_RECORD_CHARACTERS = 64 << 20
_BLOCK = 1 << 16
# A number, a literal or an escape that the end of the buffer truncates is at most this long.
_LONGEST_FRAGMENT = 16
# Files that were joined end to end each bring their byte-order mark.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def decoded(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text, and some were encoded more than once."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except json.JSONDecodeError as error:
        raise BadRecordError(f"the text of {what} is not JSON: {error}") from error
    return value


class JsonRecords:
    """The objects at the top level, or in arrays at the top level, however they are indented.

    Python's own decoder reads each of them, so a record means the same in an array as on a line.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._decode = stream, json.JSONDecoder().raw_decode
        self._buffer, self._at = "", 0
        self._counted = 0  # The lines are counted up to this place in the buffer.
        self.line = 1  # The line on which the last record began.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._record()

    def _array(self) -> Iterator[dict[str, Any]]:
        self._at += 1
        while (first := self._peek()) != "]":
            if not first:
                raise BadRecordError("the file ends inside its JSON array; it may be truncated")
            yield self._record()
            if (after := self._peek()) == ",":
                self._at += 1
            elif after not in ("]", ""):
                raise BadRecordError('it is not JSON: a "," or a "]" must follow a record')
        self._at += 1

    def _peek(self) -> str:
        """Moves to the next character that is not a space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        self._count_lines()
        return found[0]

    def _count_lines(self) -> None:
        self.line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at

    def _read_more(self) -> bool:
        """What is left of the buffer doubles, so a long record is decoded in linear time."""
        self._count_lines()
        held = len(self._buffer) - self._at
        if held >= MOST_RECORD_CHARACTERS:
            raise BadRecordError(f"it is past the limit of {MOST_RECORD_CHARACTERS} characters")
        more = self._stream.read(min(max(_BLOCK, held), MOST_RECORD_CHARACTERS - held))
        self._buffer, self._at, self._counted = self._buffer[self._at :] + more, 0, 0
        return bool(more)

    def _record(self) -> dict[str, Any]:
        while True:
            try:
                record, self._at = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated string")
                is_truncated |= error.pos + _LONGEST_FRAGMENT >= len(self._buffer)
                read = self._buffer[self._at : error.pos + 1]
                if is_truncated and self._read_more():
                    continue
                raise BadRecordError(
                    f"it is not JSON: {error.msg.removesuffix(' at')} near "
                    f"{check_text(read)[-40:]!r}"
                ) from error
            except RecursionError:
                raise BadRecordError("its JSON is nested too deep") from None
            if not isinstance(record, dict):
                raise BadRecordError("it is not a JSON object, which each record must be")
            return record
