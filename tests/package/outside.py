"""Runs programs as a user would, away from the checkout."""

import os
import re
import subprocess
from pathlib import Path

import shardwright

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(shardwright.__file__).parents[2]


def run(*command, cwd, status=0, **variables):
    """Gives the output and the errors together. A variable that is None is removed."""
    environment = {**os.environ, **variables}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


def blocks(page, language):
    """Each fenced block of a Markdown file in that language, after the number of lines above it."""
    text = page.read_text()
    found = re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, m.start(2)), m[2]) for m in found if m[1] == language]
