"""Writes the folder that docs/formats.md describes."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1


class Column:
    """A .npy file that grows. NumPy leaves room in a header for the length to."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.dtype, self.count = dtype, 0
        self._file = path.open("wb")
        self._write_header()

    def extend(self, values: Any) -> None:
        self._file.write(np.asarray(values, self.dtype).data)
        self.count += len(values)

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._write_header()

    def _write_header(self) -> None:
        header = {"descr": self.dtype, "fortran_order": False, "shape": (self.count,)}
        np.lib.format.write_array_header_1_0(self._file, header)


class Folder:
    def __init__(self, path: Path, tokenizer: dict[str, Any], chat: bool) -> None:
        self._path, self._tokenizer = path, tokenizer
        self.tokens = Column(path / "tokens.npy", "<u2" if tokenizer["size"] <= 1 << 16 else "<u4")
        self.documents = Column(path / "documents.npy", "<i8")
        self.trained = Column(path / "trained.npy", "|b1") if chat else None

    def close(self, notes: dict[str, Any]) -> None:
        """`notes` are further entries for prepared.json."""
        for column in (self.tokens, self.documents, self.trained):
            if column is not None:
                column.close()
        manifest = {
            "version": VERSION,
            "tokens": self.tokens.count,
            "dtype": self.tokens.dtype,
            "documents": self.documents.count,
            "chat": self.trained is not None,
            "tokenizer": self._tokenizer,
        } | notes
        (self._path / "prepared.json").write_text(json.dumps(manifest, indent=2) + "\n")


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def require_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f'"{out}" is already there. Name a new or empty folder')


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` if all goes well, and is otherwise removed."""
    out = out.resolve()
    draft = out.with_name(f"{out.name}.partial-{secrets.token_hex(8)}")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.iterdir(), draft):
            _sync(path)
        draft.rename(out)
        _sync(out.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
