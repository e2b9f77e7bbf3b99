"""Prints the first documents of prepared data as they will be trained."""

import itertools
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

_MOST_TEXT_TOKENS = 2048
_OPEN, _CLOSE = "\u27e6", "\u27e7"
# A record must not move the cursor or change the colours of the user's terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(folder: Path, tokenizer: Tokenizer, count: int) -> None:
    """Prints documents from the written files, so that it shows what `train` will read."""
    tokens = np.load(folder / "tokens.npy", mmap_mode="r")
    starts = [*np.load(folder / "documents.npy", mmap_mode="r")[: count + 1], len(tokens)]
    is_chat = (folder / "trained.npy").exists()
    for number, (start, end) in enumerate(itertools.islice(itertools.pairwise(starts), count), 1):
        if is_chat:
            trained = np.array(np.load(folder / "trained.npy", mmap_mode="r")[start:end])
        else:
            trained = np.ones(min(end - start, _MOST_TEXT_TOKENS), bool)
        trained[0] = False  # Nothing comes before it to predict it from.
        ids = tokens[start : start + len(trained)].tolist()
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        # A decoder may drop the space at the start of a text, so no stretch is decoded alone.
        text = tokenizer.decode(ids, skip_special_tokens=False)
        offsets = [len(tokenizer.decode(ids[:edge], skip_special_tokens=False)) for edge in edges]
        stretches = [text[a:b] for a, b in itertools.pairwise([0, *offsets, len(text)])]
        text = "".join(_OPEN + each + _CLOSE if n % 2 else each for n, each in enumerate(stretches))
        if len(ids) < end - start:
            print(f"--- Record {number}: its first {len(ids):,} tokens")
        else:
            print(
                f"--- Record {number}: {len(ids):,} tokens, {np.count_nonzero(trained):,} targets "
                f"between {_OPEN} and {_CLOSE}"
            )
        print(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text))
