"""`prepare` beside the tokenizer's own batches. docs/performance.md has the method."""

import csv
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from runs import PROGRAM, ROOT

MEGABYTES = 20
BATCH = 1024
MODEL = "distilbert/distilgpt2"
KINDS = {
    "jsonl": "JSON Lines",
    "json": "a JSON array",
    "csv": "CSV",
    "txt": "text",
    "chat.jsonl": "conversations",
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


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


def records(texts: list[str], kind: str) -> Iterator[dict[str, object]]:
    if kind != "chat.jsonl":
        return ({"text": text} for text in texts)
    roles = ("user", "assistant") * 2
    return (
        {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=True)]}
        for turns in zip(*[iter(texts)] * len(roles), strict=False)
    )


def write(path: Path, texts: list[str], kind: str) -> None:
    with path.open("w", newline="") as out:
        if kind == "txt":
            out.writelines(text + "\n\n" for text in texts)
        elif kind == "csv":
            csv.writer(out).writerows([text] for text in ["text", *texts])
        elif kind == "json":
            for number, record in enumerate(records(texts, kind)):
                out.write((",\n" if number else "[") + json.dumps(record, indent=2))
            out.write("]")
        else:
            out.writelines(json.dumps(record) + "\n" for record in records(texts, kind))


def prepare(source: Path, *flags: str | Path) -> tuple[float, float, float]:
    """The whole command's seconds, its processor seconds, and its peak in MiB."""
    began = time.monotonic()
    command: list[str | Path] = [PROGRAM, "prepare", source, "--out", f"{source}.out", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"prepare failed on {source}")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    hf_hub_download(MODEL, "config.json")
    file = hf_hub_download(MODEL, "tokenizer.json")
    sizes, results = (MEGABYTES, 10 * MEGABYTES), {}
    for megabytes, kind in itertools.product(sizes, KINDS):
        with tempfile.TemporaryDirectory() as folder:
            source, template = Path(folder, f"data.{kind}"), Path(folder, "template.jinja")
            write(source, paragraphs(megabytes), kind)
            template.write_text(TEMPLATE)
            chat = [f"--chat-template={template}"] * (kind == "chat.jsonl")
            results[megabytes, kind] = prepare(source, "--tokenizer", Path(file).parent, *chat)
    # Last, since a child's peak counts what its parent held when it began.
    theirs = {size: tokenizer_seconds(file, size) for size in sizes}
    for (megabytes, kind), (seconds, processor, peak) in results.items():
        print(
            f"{megabytes} MB of {KINDS[kind]}: {seconds:.1f} s ({processor:.1f} s of processor "
            f"time), {theirs[megabytes] / seconds:.0%} of the tokenizer's speed, in {peak:.0f} MiB"
        )


if __name__ == "__main__":
    main()
