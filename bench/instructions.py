"""Counts the instructions that each large kernel of a step runs for a byte that it moves.

    python bench/instructions.py gpt2-124m

It reads the machine code for an H100, and so needs NVIDIA's nvdisasm but no GPU. A kernel that
needs more than the GPU can issue in a byte's time cannot reach the bandwidth of its memory.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from ours import PROGRAMS

# 132 cores of 128 lanes at 1.7 GHz, beside a copy's 3.0 TB/s.
H100_INSTRUCTIONS_A_BYTE = 132 * 128 * 1.7e9 / 3.0e12
LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*\w+\*/\s+(?:@\S+\s+)?([^;]+);)", re.MULTILINE)
ACCESS = re.compile(r"(?:LDG|STG)\S*")
BYTES_BY_SUFFIX = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def bytes_of(instruction: str) -> int:
    access = ACCESS.match(instruction)
    if not access:
        return 0
    return next((BYTES_BY_SUFFIX[s] for s in access[0].split(".") if s in BYTES_BY_SUFFIX), 4)


def stretches(listing: str) -> list[list[str]]:
    """The loops that move bytes, or all of a kernel that has none. Rare paths follow its end."""
    code: list[str] = []
    labels = {}
    loops = []
    for label, instruction in LINE.findall(listing):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        jump = re.match(r"BRA.*(\.L_x_\d+)", instruction)
        if jump and jump[1] in labels and any(map(bytes_of, code[labels[jump[1]] :])):
            loops.append(code[labels[jump[1]] :])
    end = max(place for place, instruction in enumerate(code) if instruction.startswith("EXIT"))
    return loops or [code[: end + 1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    options = parser.parse_args()

    print(
        f"{'kernel':44}{'launch':20}{'instructions':>13}{'bytes':>7}{'a byte':>8}{'of an H100':>12}"
    )
    with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
        subprocess.check_output([PROGRAMS / "cuda_kernels", options.preset, folder])
        for cubin in sorted(Path(folder).iterdir()):
            listing = subprocess.check_output(["nvdisasm", "-c", cubin], text=True)
            for section in listing.split(".section\t.text.")[1:]:
                entry = section.partition(",")[0]
                # Later launches only sum partial results.
                if not entry.endswith("_0"):
                    continue
                code = [instruction for stretch in stretches(section) for instruction in stretch]
                moved = sum(map(bytes_of, code))
                # A row's second reading is meant to come from the cache.
                if entry.startswith("streaming_row"):
                    moved -= sum(map(bytes_of, stretches(section)[0]))
                each = len(code) / moved
                print(f"{cubin.stem[3:]:44.42}{entry:20}{len(code):13}{moved:7}", end="")
                print(f"{each:8.1f}{each / H100_INSTRUCTIONS_A_BYTE:12.0%}")


if __name__ == "__main__":
    main()
