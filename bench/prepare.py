"""`prepare` beside the tokenizer's own batches. docs/preparing-data.md has the method."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from runs import PROGRAM, ROOT

MEGABYTES = 20
BATCH = 1024


def paragraphs(megabytes: int) -> list[str]:
    text = "\n\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    return text.split("\n\n") * (megabytes * 10**6 // len(text))


def tokenizer_seconds(file: str, megabytes: int) -> float:
    """With the texts in memory, and nothing done with their tokens."""
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_file(file), paragraphs(megabytes)
    began = time.monotonic()
    for first in range(0, len(texts), BATCH):
        tokenizer.encode_batch(texts[first : first + BATCH])
    return time.monotonic() - began


def prepare(source: Path, tokenizer: Path) -> tuple[float, float]:
    """The whole command's seconds, and its peak in MiB."""
    began = time.monotonic()
    command: list[str | Path] = [
        PROGRAM,
        "prepare",
        source,
        "--tokenizer",
        tokenizer,
        "--out",
        f"{source}.out",
    ]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"prepare failed on {source}")
    return time.monotonic() - began, usage.ru_maxrss / 1024


def main() -> None:
    file = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for megabytes, kind in itertools.product((MEGABYTES, 10 * MEGABYTES), ("jsonl", "txt")):
            source = Path(folder, f"{megabytes}.{kind}")
            with source.open("w") as out:
                for text in paragraphs(megabytes):
                    out.write(
                        json.dumps({"text": text}) + "\n" if kind == "jsonl" else text + "\n\n"
                    )
            results[megabytes, kind] = prepare(source, Path(file).parent)
    # Last, since a child's peak counts what its parent held when it began.
    theirs = {size: tokenizer_seconds(file, size) for size in (MEGABYTES, 10 * MEGABYTES)}
    for (megabytes, kind), (seconds, peak) in results.items():
        print(
            f"{megabytes} MB of .{kind}: {seconds:.1f} s, {theirs[megabytes] / seconds:.0%} of the "
            f"tokenizer's speed, in {peak:.0f} MiB"
        )


if __name__ == "__main__":
    main()
