"""A `shardwright` command in the background, and the folder of its run."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/bin/shardwright"
TEXT = ROOT / "tests/launcher/data/prose.txt"
SMALL_GPT = ["--model", "gpt2-mini", "--data", str(TEXT), "--device", "cpu"]
SMALL_GPT += ["--global-batch", "12", "--seq", "8"]
ENDLESS = ["--steps", "1000000000"]

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 240) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s in vain for {what}")
        time.sleep(0.01)
    return value


class Command:
    """It is killed at the end of a `with` block, or when this process dies."""

    def __init__(
        self, *words: object, within: Sequence[str] = (), env: Mapping[str, object] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *within, *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        def check() -> T | None:
            ended = self.process.poll() is not None
            if not (value := condition()) and ended:
                raise RuntimeError(f"the command ended before {what}:\n{self.output}")
            return value

        try:
            return wait_until(check, what)
        except TimeoutError as error:
            raise TimeoutError(f"{error}, after:\n{self.output}") from None

    def finish(self, status: int = 0) -> str:
        """All that it printed, once it has exited so."""
        self.wait_for(lambda: self.process.poll() is not None, "its end")
        if self.process.returncode != status:
            raise RuntimeError(f"the command exited with {self.process.returncode}:\n{self.output}")
        return self.output


def shardwright(
    *words: object,
    status: int = 0,
    within: Sequence[str] = (),
    env: Mapping[str, object] | None = None,
) -> str:
    with Command(PROGRAM, *words, within=within, env=env) as command:
        return command.finish(status)


def status_of(out: Path, within: Sequence[str] = ()) -> Any:
    return json.loads(shardwright("status", out, "--json", within=within))


def metrics_of(out: Path) -> list[dict[str, Any]]:
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def steps_of(out: Path) -> int:
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def figures_of(out: Path) -> list[tuple[int, float, float]]:
    return [(line["step"], line["loss"], line["grad_norm"]) for line in metrics_of(out)]


def checkpoints_of(out: Path) -> list[int]:
    return sorted(int(folder.name[5:]) for folder in out.glob("checkpoints/step-*"))


def last_checkpoint_bytes(out: Path) -> dict[str, bytes]:
    folder = max(out.glob("checkpoints/step-*"))
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
