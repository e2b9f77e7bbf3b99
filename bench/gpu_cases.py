"""Runs the cases of bench/gpu.sh, so that one that fails, crashes or hangs costs only itself."""

import fnmatch
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from contender import family_of
from gpu_results import Json, Results, now

HERE = Path(__file__).resolve().parent
# In a bundle, or in a checkout.
PROGRAMS = HERE.parent / "bin" if (HERE.parent / "bin").is_dir() else HERE.parent / "build/bin"
POLL_SECONDS = 0.1
MOST_LOGGED = 40_000  # Characters of one command's output, from its two ends.
A_TIME = re.compile(r"\d[\d.,]* ?[kMG]?(?=\s?(us|ms|s|tokens/s)\b)")

_interrupted = threading.Event()


class CaseError(Exception):
    def __init__(self, why: str, status: str = "failed") -> None:
        super().__init__(why)
        self.status = status


def run_process(
    command: Sequence[object],
    environment: Mapping[str, str],
    seconds: float,
    watch: Callable[[], None] = lambda: None,
) -> tuple[int | None, str]:
    """Its status, or None if it ran out of time, and all that it printed."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            )
        except OSError as error:
            return 127, str(error)
        try:
            while time.monotonic() < deadline and not _interrupted.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                    break
                watch()
        finally:
            # Each by its id, since a descendant may be paused, or in a session of its own.
            if (status := process.poll()) is None:
                for member in family_of(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(member, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return status, log.read().decode(errors="replace")


class Case:
    """A case runs commands within its time, and fills in `figures`, which stay even if it fails."""

    def __init__(self, bench: "Bench", name: str, seconds: float) -> None:
        self.bench = bench
        self.name = name
        self.deadline = min(bench.deadline, time.monotonic() + seconds)
        self.folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        self.figures: Json = {}

    def run(
        self,
        *command: object,
        environment: Mapping[str, str] | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> str:
        """What the command printed. A CaseError unless it succeeds."""
        variables = {"TMPDIR": str(self.folder), **(environment or {})}
        status, output = run_process(command, variables, self.deadline - time.monotonic(), watch)
        self.bench.log(f"=== {self.name}: {' '.join(map(str, command))}\n{output}")
        last_lines = "\n".join(output.splitlines()[-12:])[-1500:]
        if status is None:
            raise CaseError(f"its time ran out, after:\n{last_lines}", "timed out")
        if status != 0:
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            raise CaseError(f"it ended with {ending}, after:\n{last_lines}")
        return output


class Bench:
    """One call of bench/gpu.sh, which runs one part at a time."""

    def __init__(self, results: Results, facts: Mapping[str, str], scratch: Path) -> None:
        self.results = results
        self.facts = facts
        self.scratch = scratch
        self.failures = 0
        self._lock = threading.RLock()
        self.begin("", "*", 0)

    def begin(self, part: str, pattern: str, deadline: float) -> None:
        self.part, self.pattern, self.deadline = part, pattern, deadline
        self.cases_run = 0
        self.results.forget(part, "setting up")

    def _without_fake_times(self, text: str) -> str:
        return A_TIME.sub("(fake) ", text) if self.results.is_fake else text

    def log(self, text: str) -> None:
        if len(text) > MOST_LOGGED:
            text = f"{text[: MOST_LOGGED // 2]}\n[...]\n{text[-MOST_LOGGED // 2 :]}"
        with self._lock, (self.results.path.parent / "gpu.log").open("a") as file:
            print(self._without_fake_times(text), file=file)

    def say(self, text: str) -> None:
        with self._lock:
            print(text, flush=True)
            self.log(text)

    def record(self, name: str, result: Json) -> None:
        if "why" in result:
            result["why"] = self._without_fake_times(result["why"])
        status = result["status"]
        with self._lock:
            self.cases_run += 1
            self.failures += status not in ("passed", "skipped")
            self.results.add(self.part, name, result | {"date": now()})
            took = f" in {result['seconds']:.0f} s" if "seconds" in result else ""
            why = f": {result['why']}".replace("\n", "\n    ") if "why" in result else ""
            self.say(
                f"{self.part} {name} {status if status == 'passed' else status.upper()}{took}{why}"
            )

    def case(self, name: str, work: Callable[[Case], None], seconds: float = float("inf")) -> Json:
        """Runs it, if it is among those asked for, and returns its figures."""
        if not fnmatch.fnmatchcase(name, self.pattern) or _interrupted.is_set():
            return {}
        began = time.monotonic()
        if began >= self.deadline:
            self.record(name, {"status": "not run"})
            return {}
        case = Case(self, name, seconds)
        result: Json = {"status": "passed"}
        try:
            work(case)
        except CaseError as error:
            result = {"status": error.status, "why": str(error)}
        except Exception:
            result = {"status": "failed", "why": traceback.format_exc()}
        finally:
            shutil.rmtree(case.folder, ignore_errors=True)
        if not self.results.is_fake:
            result["seconds"] = round(time.monotonic() - began, 1)
        self.record(name, result | case.figures)
        return case.figures

    def cases(
        self, works: Mapping[str, Callable[[Case], None]], seconds: float, at_once: int
    ) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(lambda name: self.case(name, works[name], seconds), works))
            except KeyboardInterrupt:
                _interrupted.set()
                raise
