"""Writes the token files in data/, each holding the tokens (37 * i + 11) % 251 for i below 24.

Run with NumPy installed: python tests/formats/make_token_files.py
"""

import struct
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
TOKENS = (37 * np.arange(24) + 11) % 251


def write_llmc(name: str, magic: int, version: int, dtype: str) -> None:
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(TOKENS)
    (DATA / name).write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())


def write_megatron(prefix: str, code: int, dtype: str) -> None:
    lengths = np.array([5, 12, 7], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    tables = lengths.tobytes() + offsets.tobytes() + documents.tobytes()
    (DATA / f"{prefix}.idx").write_bytes(header + tables)
    TOKENS.astype(dtype).tofile(DATA / f"{prefix}.bin")


def main() -> None:
    np.save(DATA / "uint8.npy", TOKENS.astype("u1"))
    np.save(DATA / "uint16.npy", TOKENS.astype("<u2"))
    np.save(DATA / "int32-big-endian.npy", TOKENS.astype(">i4"))
    np.save(DATA / "int64-rows.npy", TOKENS.astype("<i8").reshape(4, 6))
    np.save(DATA / "int16-columns.npy", np.asfortranarray(TOKENS.astype("<i2").reshape(4, 6)))
    with (DATA / "uint64-version2.npy").open("wb") as file:
        np.lib.format.write_array(file, TOKENS.astype("<u8"), version=(2, 0))
    np.save(DATA / "float32.npy", TOKENS.astype("<f4"))
    np.save(DATA / "cube.npy", TOKENS.astype("<u2").reshape(2, 3, 4))
    TOKENS.astype("<u2").tofile(DATA / "nanogpt.bin")
    write_llmc("llmc-gpt2.bin", 20240520, 1, "<u2")
    write_llmc("llmc-llama.bin", 20240801, 7, "<u4")
    write_megatron("megatron-uint16", 8, "<u2")
    write_megatron("megatron-int32", 4, "<i4")


if __name__ == "__main__":
    main()
